"""What an operator does to a running pool, and is told of it."""

import subprocess
import sys
import time
from pathlib import Path

import ray
from processes import SAMPLEPOOL, wait_until

from samplepool import Pool, SamplingParams

RAY = Path(sys.executable).with_name("ray")
LONG = SamplingParams(seed=1, max_tokens=1500, ignore_eos=True)
OPTIONS = {"resources_per_shard": {"spot": 1}, "kv_cache_tokens": 4096, "cpus_per_shard": 1}


def samplepool(cluster, *arguments):
    command = [*SAMPLEPOOL, *arguments, "--address", cluster.address]
    return subprocess.run(
        command, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ).stdout


def test_a_replica_leaves_a_draining_node_with_its_stream_and_status_tells_the_truth(
    cluster, model
):
    first = cluster.add_node(resources={"spot": 1})
    options = OPTIONS | {"logits_processors": {"slow": lambda *_: time.sleep(0.04)}}
    # With no retries, the stream would fail if the move counted as a crash.
    with Pool(model, name="spot", max_request_retries=0, **options) as pool:
        [expected] = pool.generate("Hi", LONG)
        stream = pool.stream("Hi", LONG.model_copy(update={"logits_processors": ["slow"]}))
        chunks = [next(stream)]
        drain = [RAY, "drain-node", f"--address={cluster.address}", f"--node-id={first}"]
        drain += ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=spot"]
        subprocess.run([*drain, "--deadline-remaining-seconds=600"], check=True)

        # With nowhere to go, it goes on serving.
        wait_until(lambda: [x.state for x in pool.status().replicas] == ["moving", "starting"])
        text = samplepool(cluster, "status")
        assert "degraded (0 of 1 replicas are healthy), 1 running" in text
        assert f"{first[:8]}) is draining" in text
        second = cluster.add_node(resources={"spot": 1})
        wait_until(lambda: [x.state for x in pool.status().replicas] == ["healthy"])
        assert pool.status().shards[0].node_id == second
        while chunks[-1].metrics.replica == 0:
            chunks.append(next(stream))
        chunks += [next(stream) for _ in range(20)]
        stream.close()
        tokens = [token for chunk in chunks for token in chunk.outputs[0].token_ids]
        assert tokens == expected.outputs[0].token_ids[: len(tokens)]
        assert chunks[-1].metrics.migrations == 1
        wait_until(lambda: not next(x["Alive"] for x in ray.nodes() if x["NodeID"] == first))

        cluster.add_node(resources={"spot": 1})
        assert "spot: 2 of 2 replicas are healthy" in samplepool(cluster, "scale", "spot", "2")
        cluster.kill_node(second)
        wait_until(lambda: any(replica.last_loss for replica in pool.status().replicas))
        text = samplepool(cluster, "status")
    hostname = ray.nodes()[0]["NodeManagerHostname"]
    assert "degraded (1 of 2 replicas are healthy)" in text
    assert f"its node {hostname} (127.0.0.1, {second[:8]}) was lost" in text
    assert "rpc" not in text.lower()
    assert "tokens/s, first token after" in text
    assert f"ray {ray.__version__}, samplepool 0." in text
