"""A trainer beside a pool on several nodes. SAMPLEPOOL_CHAOS=long makes the chaos run longer."""

import itertools
import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import ray
from processes import wait_until
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from safetensors.numpy import load_file
from threaded_pool import ThreadedPool

from samplepool import InvalidParameterError, Pool, PoolError, SamplingParams
from samplepool.testing import kill_driver, kill_shard

ROUNDS = 5 if os.environ.get("SAMPLEPOOL_CHAOS") == "long" else 1
# It connects, and sends the folder's tensors times a factor. It may die as the pool reads them.
SENDER = """
import os, sys
from safetensors.numpy import load_file
from samplepool import Pool
from samplepool.cluster.weights.spool import Spool

address, path, version, fate = sys.argv[1:]
answers = iter(range(5))
answer = Spool._answer
if fate == "dies":
    Spool._answer = lambda *call: answer(*call) if next(answers, None) is not None else os._exit(9)
tensors = {name: x * (1 + int(version) / 16) for name, x in load_file(path).items()}
with Pool.connect("trained", address=address) as pool:
    pool.update_weights(tensors, version=version, in_flight="continue")
"""


def weights_of(model, version):
    tensors = load_file(model / "model.safetensors")
    return {name: x * (1 + int(version or 0) / 16) for name, x in tensors.items()}


@pytest.mark.timeout(1800)
def test_no_answer_mixes_versions_unsaid_while_shards_nodes_and_senders_die(cluster, model):
    rng, results, is_over = random.Random(0), [], threading.Event()
    params = SamplingParams(max_tokens=60, logprobs=0, ignore_eos=True)
    options = {"data_parallel_size": 2, "tensor_parallel_size": 2, "heartbeat_timeout": 4}
    versions = map(str, itertools.count(1))

    def ask(first_seed):
        for seed in itertools.takewhile(
            lambda _: not is_over.is_set(), itertools.count(first_seed)
        ):
            prompt = f"{'a shared stem ' * 5}{seed % 3}"
            results.extend(pool.generate(prompt, params.model_copy(update={"seed": seed})))

    def send(version, fate):
        arguments = [cluster.address, model / "model.safetensors", version, fate]
        return subprocess.run([sys.executable, "-c", SENDER, *arguments], check=False).returncode

    def kill_node(pool, number):
        cluster.kill_node(pool.status().replicas[number].shards[0].node_id)
        cluster.add_node()

    def update_until(condition):
        while not (condition() or is_over.is_set()):
            version = next(versions)
            mode = rng.choice(["finish", "continue", "continue"])
            pool.update_weights(weights_of(model, version), version=version, in_flight=mode)
            time.sleep(0.1)

    with Pool(model, name="trained", max_model_len=256, **options) as pool:
        with ThreadPoolExecutor(4) as threads:
            askers = [threads.submit(ask, first_seed) for first_seed in (0, 10**6, 2 * 10**6)]
            try:
                for fault in [kill_shard, kill_node, kill_driver][: 1 + ROUNDS] * ROUNDS:
                    victim = rng.choice([x for x in pool.status().replicas if x.shards])
                    updating = threads.submit(update_until, partial(is_back, pool, victim))
                    time.sleep(0.3 + rng.random() / 5)
                    fault(pool, victim.number)
                    updating.result()
                assert send(version := next(versions), "lives") == 0
                assert send(next(versions), "dies") == 9
                count = len(results)
                wait_until(lambda: len(results) > count + 3)
                assert results[-1].weight_version == pool.status().weight_version == version
            finally:
                is_over.set()
        assert [asker.result() for asker in askers] == [None] * 3
        for replica in pool.status().replicas:  # Each has them, and not just one.
            assert replica.state == "healthy"
        results += pool.generate(["last"] * 8, params)

    assert not any(result.error or len(result.outputs[0].token_ids) < 60 for result in results)
    mixed = [result for result in results if len(result.outputs[0].weight_versions) > 1]
    assert mixed
    assert all(result.system_fingerprint.endswith("-mixed") for result in mixed)
    sample = results if ROUNDS > 1 else results[:: len(results) // 150 + 1] + results[-8:]
    checked = count_verified_tokens(model, sample)
    assert checked == 60 * len(sample)
    print(f"{len(results)} answers, {len(mixed)} of several versions, {next(versions)} updates")


def is_back(pool, victim):
    now = pool.status().replicas[victim.number]
    return now.restarts > victim.restarts and now.state == "healthy"


def count_verified_tokens(model, results):
    """A pool with one shard checks each stretch of tokens under the version that it names."""
    by_version = {}
    for result in results:
        for _, version in result.outputs[0].weight_versions:
            by_version.setdefault(version, []).append(result)
    checked = 0
    with ThreadedPool(model, max_model_len=256) as judge:
        for version, own in by_version.items():
            judge.update_weights(weights_of(model, version))
            reports = judge.verify(own, version=version)
            assert all(reports), [report for report in reports if not report]
            checked += sum(report.checked_tokens for report in reports)
    return checked


def test_a_pool_shares_a_trainers_bundles_and_gpus(cluster, model):
    node = cluster.add_node(cpus=2, resources={"GPU": 2})
    group = placement_group([{"CPU": 1, "GPU": 1}] * 2, name="trainer")

    @ray.remote(num_cpus=1, num_gpus=0.6)
    class Trainer:
        def gpus(self):
            return os.environ["CUDA_VISIBLE_DEVICES"]

    inside = [PlacementGroupSchedulingStrategy(group, bundle) for bundle in range(2)]
    trainers = [Trainer.options(scheduling_strategy=one).remote() for one in inside]
    gpus = ray.get([trainer.gpus.remote() for trainer in trainers])
    observers = {"gpus": lambda logits, *_: [os.environ["CUDA_VISIBLE_DEVICES"]] * len(logits)}
    options = {"device": "cpu", "placement_group": group, "observers": observers}
    params = SamplingParams(seed=1, max_tokens=4, observers=["gpus"])

    with Pool(model, gpus_per_shard=0.4, placement_group_bundles=[1], **options) as pool:
        [before] = pool.generate("a", params)
        assert before.outputs[0].observations["gpus"][0] == gpus[1]
        assert pool.status().shards[0].node_id == node
        kill_shard(pool)
        assert pool.generate("a", params)[0].outputs == before.outputs
        with pytest.raises(PoolError, match="no bundle left"):
            pool.scale(3)
    with pytest.raises(PoolError, match=r"no room within placement_timeout .*'GPU': 0\.5"):
        Pool(
            model,
            gpus_per_shard=0.5,
            placement_timeout=1,
            **options | {"placement_group": "trainer"},
        )
    with pytest.raises(InvalidParameterError, match="only 2 bundles"):
        Pool(model, placement_group_bundles=[2], **options)
    assert ray.get([trainer.gpus.remote() for trainer in trainers]) == gpus
    remove_placement_group(group)
    cluster.kill_node(node)
