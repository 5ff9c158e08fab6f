"""A JAX replica on a node that claims a TPU, beside a native replica on a CPU node."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from logging.handlers import BufferingHandler

import pytest
import ray
from disturbance import all_healthy
from processes import wait_until

from samplepool import InvalidParameterError, Pool, PoolError, SamplingParams
from samplepool.cluster.config import PoolConfig
from samplepool.cluster.jobs.inputs.input_file import InputSpec
from samplepool.cluster.jobs.job import Job
from samplepool.cluster.pool import client_of
from samplepool.cluster.replicas.hardware import resolve_hardware
from samplepool.cluster.replicas.placement import Placer, Reservations
from samplepool.testing import kill_shard

GROUPS = [{"name": "chips", "device": "tpu"}, {"name": "cores", "device": "cpu"}]
LIMITS = {"max_model_len": 256, "max_num_seqs": 8, "max_num_batched_tokens": 16}
COMMON = {"max_tokens": 200, "ignore_eos": True, "top_p": 0.9, "repetition_penalty": 1.1}


@pytest.fixture(scope="module")
def tpu_node(cluster):
    return cluster.add_node(resources={"TPU": 4})


@pytest.fixture(scope="module")
def logged():
    handler = BufferingHandler(capacity=10_000)
    logging.getLogger("samplepool").addHandler(handler)
    yield handler.buffer
    logging.getLogger("samplepool").removeHandler(handler)


@pytest.fixture(scope="module")
def pool(cluster, tpu_node, model, logged):
    options = {"replica_groups": GROUPS, "check_recompilation": True, **LIMITS}
    with Pool(model, address=cluster.address, **options) as pool:
        yield pool


def replica_of(pool, group):
    [replica] = [x for x in pool.status().replicas if x.group == group]
    return replica


def test_each_group_runs_on_its_own_kind_of_node(pool, tpu_node):
    chips, cores = replica_of(pool, "chips"), replica_of(pool, "cores")
    assert chips.shards[0].node_id == tpu_node != cores.shards[0].node_id
    assert ("jax" in chips.device_kind, "jax" in cores.device_kind) == (True, False)
    wait_until(lambda: ray.available_resources()["TPU"] == 3)


def test_a_shards_warning_reaches_the_pools_own_log(pool, logged):
    assert any("A TPU shard runs on the CPU" in record.getMessage() for record in logged)


def test_a_request_may_name_a_device_a_back_end_or_a_kind(pool):
    chips, cores = (replica_of(pool, group["name"]).device_kind for group in GROUPS)
    asked = {
        "tpu": chips,
        "jax": chips,
        chips: chips,
        "cpu": cores,
        "native": cores,
        "torch": cores,
    }
    for word, kind in asked.items():
        [result] = pool.generate("Hi", SamplingParams(max_tokens=2, device_kind=word))
        assert result.params.device_kind == kind
        assert f"-{kind}-" in result.system_fingerprint
    with pytest.raises(InvalidParameterError, match="no replica is 'cuda'"):
        pool.generate("Hi", SamplingParams(device_kind="cuda"))


def test_a_jobs_lines_may_be_tied_and_each_names_the_kind_that_it_ran_on(pool, tmp_path):
    lines = [json.dumps({"prompt": "Hi", "device_kind": word}) for word in ("tpu", "cpu", "cuda")]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    with Job(InputSpec(str(tmp_path / "in.jsonl")), tmp_path / "out", {"max_tokens": 4}) as job:
        job.run(client_of(pool), lambda _: None)
    *served, refused = map(json.loads, (tmp_path / "out").read_text().splitlines())
    for entry, group in zip(served, GROUPS, strict=True):
        kind = replica_of(pool, group["name"]).device_kind
        assert f"-{kind}-" in entry["response"]["body"]["system_fingerprint"]
    assert "no replica is 'cuda'" in refused["error"]["message"]


@pytest.mark.parametrize("group", ["cores", "chips"])
def test_every_request_finishes_unchanged_when_a_groups_actor_is_killed(pool, group):
    wait_until(lambda: all_healthy(pool), 120)
    kinds = ["tpu", "cpu", None] * 4
    requests = [SamplingParams(**COMMON, seed=n, device_kind=x) for n, x in enumerate(kinds)]
    victim, received = replica_of(pool, group), [[] for _ in requests]
    with ThreadPoolExecutor(len(requests)) as threads:
        streams = [
            threads.submit(chunks.extend, pool.stream("The river", params))
            for chunks, params in zip(received, requests, strict=True)
        ]
        wait_until(lambda: received[group == "cores"], 60)
        kill_shard(pool, victim.number)
        for stream in streams:
            stream.result()
    assert replica_of(pool, group).restarts == victim.restarts + 1

    # A result's params name the kind that it ran on, and so repeat it.
    again = pool.generate(["The river"] * len(requests), [x[-1].params for x in received])
    for chunks, result in zip(received, again, strict=True):
        tokens = [token for chunk in chunks for token in chunk.outputs[0].token_ids]
        assert (len(tokens), tokens) == (200, result.outputs[0].token_ids)
        assert {chunk.system_fingerprint for chunk in chunks} == {result.system_fingerprint}


def test_a_replica_takes_all_hosts_of_one_slice_in_their_order(cluster, tpu_node):
    def add_host(name, worker):
        labels = {"ray.io/tpu-slice-name": name, "ray.io/tpu-worker-id": str(worker)}
        return cluster.add_node(resources={"TPU": 4}, labels=labels)

    _, second, first = add_host("partial", 1), add_host("whole", 1), add_host("whole", 0)
    config = resolve_hardware(
        PoolConfig(device="tpu", tensor_parallel_size=8, placement_timeout=1), False
    )
    placer = Placer(config, False, Reservations([config]))
    with ExitStack() as cleanup:
        wait_until(lambda: ray.available_resources()["TPU"] >= 12)
        assert placer.reserve(lambda: None, cleanup).node_ids == [first, second]
        with pytest.raises(PoolError, match="no TPU slice of exactly 2 hosts with 4 chips each"):
            placer.reserve(lambda: None, cleanup)
