"""Pools on a cluster that has too little, that changes, and that others use too."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
from processes import SAMPLEPOOL, reserved, wait_until

from samplepool import InvalidParameterError, Pool, PoolBusyError, PoolError, SamplingParams
from samplepool.cluster.sharing import connection
from samplepool.cluster.sharing.listing import NAMESPACE, published_pools
from samplepool.testing import kill_shard, make_tiny_model

PARAMS = SamplingParams(seed=1, max_tokens=40, ignore_eos=True, logprobs=0)


@pytest.fixture(autouse=True)
def nothing_stays_reserved(cluster):
    yield
    wait_until(lambda: reserved() == (0, 0), 30)


def test_two_gpus_asked_of_a_cluster_with_one(cluster, model):
    node, gpus = cluster.add_node(resources={"GPU": 1}), {"resources_per_shard": {"GPU": 1}}
    with pytest.raises(PoolError, match=r"wanted 2 CPUs and 2 GPUs .* available 2 CPUs and 1 GPUs"):
        Pool(model, tensor_parallel_size=2, placement_timeout=1, **gpus)
    with Pool(model, **gpus) as pool:
        assert pool.status().shards[0].node_id == node


def test_each_shard_sees_its_own_gpu_though_ray_shows_it_all(cluster, model, monkeypatch):
    monkeypatch.setenv("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES", "1")
    node = cluster.add_node(resources={"GPU": 2, "unhidden": 2})
    options = {"resources_per_shard": {"GPU": 1, "unhidden": 1}, "data_parallel_size": 2}
    observers = {"gpus": lambda logits, *_: [os.environ.get("CUDA_VISIBLE_DEVICES")] * len(logits)}
    with Pool(model, observers=observers, **options) as pool:
        params = SamplingParams(max_tokens=1, observers=["gpus"])
        results = pool.generate([f"{number}" * 70 for number in range(8)], params)
    cluster.kill_node(node)
    assert {result.outputs[0].observations["gpus"][0] for result in results} == {"0", "1"}


def test_a_pool_starts_on_part_of_its_nodes_and_waits_out_the_loss_of_all(cluster, model):
    def spot_node():
        return cluster.add_node(resources={"spot": 1})

    first, options = spot_node(), {"resources_per_shard": {"spot": 1}, "placement_timeout": 2}
    with Pool(
        model, data_parallel_size=2, min_replicas=1, max_request_retries=0, **options
    ) as pool:
        assert sorted(replica.state for replica in pool.status().replicas) == [
            "healthy",
            "starting",
        ]
        long = PARAMS.model_copy(update={"max_tokens": 400})
        [expected], stream = pool.generate("Hi", long), pool.stream("Hi", long)
        chunks = [next(stream)]
        cluster.kill_node(first)
        wait_until(lambda: "wanted 1 CPUs and 1 spots" in (pool.status().error or ""))
        assert (pool.status().ready, pool.status().waiting) == (False, 1)
        spot_node()
        chunks += stream
        assert [x for chunk in chunks for x in chunk.outputs[0].logprobs] == expected.outputs[
            0
        ].logprobs

        pool.scale(1)
        assert [replica.state for replica in pool.status().replicas] == ["healthy"]
        with pytest.raises(PoolError, match="no node had room"):
            pool.scale(2)


def test_requests_that_crash_or_hang_their_workers_fail_alone(model):
    def harm(logits, rows):
        if len(rows[0].output_token_ids) == 5:
            os._exit(1) if rows[0].args["how"] == "crash" else time.sleep(600)

    options = {"logits_processors": {"harm": harm}, "max_request_retries": 1, "step_timeout": 3}
    with Pool(model, data_parallel_size=2, **options) as pool:
        [expected] = pool.generate("Hi", PARAMS)
        for how, cause in (("crash", "shard 0 died"), ("hang", "step_timeout")):
            harmful = {"logits_processors": [{"name": "harm", "args": {"how": how}}]}
            failed, *others = pool.generate(
                ["Hi"] * 6, [PARAMS.model_copy(update=harmful)] + [PARAMS] * 5
            )
            assert (failed.error.code, failed.error.retryable) == ("worker_died", False)
            assert cause in failed.error.message
            assert [result.outputs for result in others] == [expected.outputs] * 5


def test_a_restart_refuses_weights_that_have_changed(tmp_path):
    folder, other = make_tiny_model(tmp_path / "a"), make_tiny_model(tmp_path / "b", seed=1)
    with Pool(folder) as pool, ThreadPoolExecutor(1) as thread:
        [expected] = pool.generate("Hi", PARAMS)
        original = (folder / "model.safetensors").read_bytes()
        os.replace(other / "model.safetensors", folder / "model.safetensors")
        kill_shard(pool)
        waiting = thread.submit(pool.generate, "Hi", PARAMS)
        wait_until(lambda: "not the file that the pool started with" in (pool.status().error or ""))
        (other / "again").write_bytes(original)
        os.replace(other / "again", folder / "model.safetensors")
        assert waiting.result()[0].outputs == expected.outputs


def test_a_node_without_the_package_is_named_with_the_remedy(cluster, model, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        textwrap.dedent("""
            import sys
            class Hide:
                def find_spec(self, name, *_):
                    if name == "samplepool":
                        raise ModuleNotFoundError("No module named 'samplepool'")
            sys.meta_path.insert(0, Hide())
        """)
    )
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(tmp_path))
        node = cluster.add_node(resources={"bare": 1})
    with pytest.raises(PoolError, match=r"No module named 'samplepool': install it there, or"):
        Pool(model, resources_per_shard={"bare": 1})
    cluster.kill_node(node)


def test_another_process_uses_a_named_pool_and_sees_its_status(cluster, model):
    def use_it():
        with Pool.connect("shared") as pool:
            with pytest.raises(InvalidParameterError, match="prompt: is empty"):
                pool.generate("")
            endless = pool.stream("Hi", SamplingParams(max_tokens=None, ignore_eos=True, n=50))
            next(endless)
            endless.close()
            pool.scale(2)
            streamed = "".join(chunk.outputs[0].text for chunk in pool.stream("Hi", PARAMS))
            return streamed, [x.outputs for x in pool.generate_iter(["Hi"] * 3, PARAMS)]

    with Pool(model, name="shared", max_queued_requests=2) as pool:
        [own] = pool.generate("Hi", PARAMS)
        assert ray.get(ray.remote(num_cpus=0)(use_it).remote()) == (
            own.outputs[0].text,
            [own.outputs] * 3,
        )
        wait_until(lambda: pool.status().running == pool.status().kv_blocks_in_use == 0, 10)

        command = [*SAMPLEPOOL, "status", "--address", cluster.address]
        text = subprocess.check_output(command, text=True)
        assert text.startswith(
            f"shared: {model}, ready, 0 running, 0 waiting\n  replica 0: healthy"
        )
        shown = json.loads(subprocess.check_output([*command, "shared", "--json"]))
        pids = [replica.shards[0].pid for replica in pool.status().replicas]
        assert [replica["shards"][0]["pid"] for replica in shown["replicas"]] == pids
        assert len(pids) == 2
        with pytest.raises(
            InvalidParameterError, match="no pool has the name 'x'; running: 'shared'"
        ):
            Pool.connect("x")

        [listing] = published_pools()
        ray.kill(ray.get_actor(listing, NAMESPACE), no_restart=False)
        pool.scale(0)
        with Pool.connect("shared") as client, ThreadPoolExecutor(1) as thread:
            held = thread.submit(list, client.stream("Hi", SamplingParams(n=2), request_id="held"))
            wait_until(lambda: client.status().waiting == 2)
            with pytest.raises(PoolBusyError):
                list(client.stream("Hi"))
            assert client.abort("held")
            assert held.result()[-1].outputs[0].finish_reason == "abort"


def test_when_the_pools_own_process_dies_its_workers_go_and_its_clients_hear_of_it(
    cluster, model, monkeypatch
):
    script = f"""
        import time
        from samplepool import Pool
        pool = Pool({str(model)!r}, name="doomed", address={cluster.address!r})
        print(flush=True)
        time.sleep(600)
    """
    with subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(script)], stdout=subprocess.PIPE
    ) as owner:
        try:
            owner.stdout.readline()
            with Pool.connect("doomed") as pool:
                stream = pool.stream("Hi", SamplingParams(max_tokens=None, ignore_eos=True))
                next(stream)
                owner.send_signal(signal.SIGSTOP)
                monkeypatch.setattr(connection, "QUICK_CALL_SECONDS", 1)
                with pytest.raises(PoolError, match="not answered"):
                    Pool.connect("doomed")
                owner.kill()
                assert list(stream)[-1].error.code == "pool_closed"
                with pytest.raises(PoolError, match="closed"):
                    pool.generate("Hi")
        finally:
            owner.kill()
