"""A detached pool outlives its maker, its front ends and its own process."""

import os
import random
import subprocess
import sys
import textwrap

import httpx
import psutil
import pytest
import ray
from live_server import COMPLETIONS, Server
from processes import SAMPLEPOOL, alive, reserved, wait_until

from samplepool import InvalidParameterError, Pool, PoolError, SamplingParams
from samplepool.cluster.sharing.listing import published_pools
from samplepool.testing import kill_driver, kill_shard

STYLES = [
    {"n": 2, "top_p": 0.9},
    {"frequency_penalty": 1, "stop": ["abc"]},
    {"structured_outputs": {"regex": "[a-z ]{250}"}},
    {"prompt_logprobs": 0, "temperature": 0},
]
PARAMS = [
    SamplingParams(seed=seed, max_tokens=200, min_tokens=150, logprobs=0, **STYLES[seed % 4])
    for seed in range(12)
]
MAKER = """
    import sys, time
    from samplepool import Pool

    def slowly(logits, rows):
        time.sleep(0.01)

    pool = Pool(
        sys.argv[1], address=sys.argv[2], name="kept", lifetime="detached", data_parallel_size=2,
        max_num_seqs=4, kv_cache_tokens=2048, max_model_len=256, cpus_per_shard=1,
        logits_processors={"slowly": slowly},
    )
    print(flush=True)
    time.sleep(600)
"""


def joined(chunks):
    """By choice its text and logprobs, and the prompt's logprobs."""
    assert [chunk.error for chunk in chunks if chunk.error] == []
    choices = {}
    for output in (output for chunk in chunks for output in chunk.outputs):
        text, logprobs = choices.get(output.index, ("", []))
        choices[output.index] = text + output.text, logprobs + (output.logprobs or [])
    return choices, [chunk.prompt_logprobs for chunk in chunks if chunk.prompt_logprobs]


def pools_process():
    actors = ray._private.state.actors().values()
    [pid] = [
        x["Pid"] for x in actors if (x["ActorClassName"], x["State"]) == ("DetachedPool", "ALIVE")
    ]
    return psutil.Process(pid)


def test_no_stream_is_lost_or_changed_whoever_dies_and_nothing_is_left(cluster, model, tmp_path):
    segments = set(os.listdir("/dev/shm"))
    command = [sys.executable, "-c", textwrap.dedent(MAKER), model.name, cluster.address]
    maker = subprocess.Popen(command, stdout=subprocess.PIPE, cwd=model.parent)
    pids = set()
    with maker, maker.stdout:
        try:
            assert maker.stdout.readline()
            pool = Pool.connect("kept")
        finally:
            maker.kill()
    attach = "--attach=kept", tmp_path, f"--address={cluster.address}", "--api-server-count=2"
    with pool, Server(*attach) as server:
        expected = [joined([result]) for result in pool.generate(["Hi"] * 12, PARAMS)]
        body = {"prompt": "Hi", "seed": 1}
        answer = server.ready().answer(COMPLETIONS, body)["choices"]

        def kill_front_end():
            children = psutil.Process(server.process.pid).children()
            next(child for child in children if "spawn_main" in str(child.cmdline())).kill()

        def kill_node():
            cluster.kill_node(pool.status().replicas[1].shards[0].node_id)
            cluster.add_node()

        faults = [kill_front_end, kill_node, lambda: kill_shard(pool), lambda: kill_driver(pool)]
        faults += [lambda: pools_process().kill()]
        random.Random(0).shuffle(faults)
        for fault in faults:
            wait_until(lambda: [x.state for x in pool.status().replicas] == ["healthy"] * 2, 120)
            for replica in pool.status().replicas:
                pids |= {replica.driver_pid, replica.shards[0].pid, pools_process().pid}
            slow = [one.model_copy(update={"logits_processors": ["slowly"]}) for one in PARAMS]
            first = faults.index(fault) * 4 % 12
            streams = [pool.stream("Hi", params) for params in slow[first : first + 4]]
            begun = [[next(stream) for _ in range(3)] for stream in streams]
            fault()
            found = [joined([*start, *rest]) for start, rest in zip(begun, streams, strict=True)]
            assert found == expected[first : first + 4]

        server.http = httpx.Client(base_url=server.url, headers=server.headers, trust_env=False)
        wait_until(lambda: server.status("/ready") == 200)
        wait_until(lambda: server.metric("connected_front_ends") == 4)  # With their parent, and us.
        assert server.answer(COMPLETIONS, body)["choices"] == answer
        server.wait_until_idle()

        subprocess.run([*SAMPLEPOOL, "stop", "kept", "--address", cluster.address], check=True)
        assert server.process.wait(60) == 1
        with pytest.raises(PoolError, match="closed"):
            pool.generate("Hi")
    wait_until(lambda: reserved() == (0, 0) and not any(map(alive, pids)))
    assert set(os.listdir("/dev/shm")) <= segments


@pytest.mark.usefixtures("cluster")
def test_close_leaves_it_running_and_shutdown_frees_its_name(model, tmp_path):
    with pytest.raises(InvalidParameterError, match=r"model: .*config\.json"):
        Pool(tmp_path, name="twice", lifetime="detached")
    wait_until(lambda: not published_pools())
    Pool(model, name="twice", lifetime="detached").close()
    with pytest.raises(InvalidParameterError, match="a pool named 'twice' is running"):
        Pool(model, name="twice", lifetime="detached")
    pool = Pool.connect("twice")
    assert pool.generate("Hi")[0].error is None
    pool.shutdown()
    assert not published_pools()
    wait_until(lambda: reserved() == (0, 0))


def test_it_needs_a_cluster_that_outlives_the_process(model):
    environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    command = [*SAMPLEPOOL, "generate", model, "Hi", "--lifetime=detached"]
    ran = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert (ran.returncode, "lifetime: needs a Ray cluster" in ran.stderr) == (2, True), ran.stderr
