"""Crashes, restarts and scaling, on fake shards."""

import threading
import time

import numpy as np
import pytest
from fake_pool import assert_whole, expected
from fake_shards import POISON
from processes import wait_until

from samplepool import InvalidParameterError, PoolBusyError, PoolError
from samplepool.cluster.errors import NoRoomError
from samplepool.cluster.replicas import supervisor
from samplepool.workers.weights.hub_access import HubDownloadError


@pytest.mark.parametrize("replicas", [1, 3])
def test_random_crashes_lose_and_change_nothing(world, replicas):
    rng = np.random.default_rng(replicas)
    prompts = rng.integers(POISON, size=(100, 6)).tolist()
    pool = world(
        replicas, max_request_retries=6, crash=lambda rows: rows and rng.random() < 0.04 and "shard"
    )
    for result in [pool.send(prompt) for prompt in prompts]:
        assert_whole(result())
    assert pool.total("replica_restarts_total") > 10
    assert pool.total("generation_tokens_total") == 2000
    wait_until(lambda: pool.replicas.status().kv_blocks_in_use == 0)


@pytest.mark.parametrize("replicas", [1, 3])
@pytest.mark.parametrize("at", [0, 9])
def test_a_request_that_keeps_killing_workers_fails_alone(world, replicas, at):
    killers = [[21, 21, 21], [21, 21, 20]]
    pool = world(
        replicas,
        crash=lambda rows: any(x[:3] in killers and len(x) > 3 + at for x in rows) and "shard",
    )
    results = [
        pool.send(prompt)
        for prompt in [[1], [2], killers[0], [3], killers[1], *([n, 4] for n in range(9))]
    ]
    for result in (get() for get in results):
        if result.prompt_token_ids in killers:
            assert (result.error.code, result.error.retryable) == ("worker_died", False)
            assert result.outputs[0].token_ids == expected(result.prompt_token_ids, at)
        else:
            assert_whole(result)
    assert pool.total("replica_restarts_total") <= 2 * (4 + 1)
    assert_whole(pool.send([5])())


def test_lost_nodes_never_count_against_a_request(world):
    losses = iter(["node"] * 30)
    pool = world(crash=lambda rows: rows and next(losses, None))
    assert_whole(pool.send([1])())
    assert pool.total("replica_restarts_total") == pool.total("migrated_requests_total") == 30


def test_requests_wait_at_zero_replicas_for_as_long_as_there_is_no_room(world):
    pool = world(max_restarts=1)
    pool.refusal, pool.crash = NoRoomError("wanted 1"), lambda rows: pool.starts == 1 and "node"
    result = pool.send([1])
    wait_until(lambda: pool.starts > 20)
    status = pool.replicas.status()
    assert (status.ready, status.error, status.waiting) == (False, "wanted 1", 1)
    assert pool.total("healthy_replicas") == 0
    pool.refusal = None
    assert_whole(result())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"refusal": PoolError("no disk")}, "no disk"),
        ({"device_kind": "other"}, "its kernels are other"),
        ({"refusal": InvalidParameterError("device", "is in use")}, "is in use"),
        ({"refusal": HubDownloadError("model", "the hub is down")}, "the hub is down"),
    ],
)
def test_restarts_that_keep_failing_back_off_and_end(world, monkeypatch, change, cause):
    monkeypatch.setattr(supervisor, "_FIRST_BACKOFF_SECONDS", 0.05)
    pool, started = world(max_restarts=3), time.monotonic()
    vars(pool).update(change, crash=lambda rows: rows and "shard")
    error = pool.send([1])().error
    assert (error.code, error.retryable, pool.starts) == ("worker_died", True, 5)
    assert cause in error.message
    assert time.monotonic() - started > 0.05 + 0.1 + 0.2
    with pytest.raises(PoolError, match=cause):
        pool.send([1])


CHANGED = InvalidParameterError("model", "model.safetensors is not the file that it was")


def test_changed_files_end_the_pool_after_one_more_try_and_its_callers_learn_why(world):
    pool = world()
    pool.refusal = CHANGED
    pool.crash = lambda rows: rows and "shard"
    error = pool.send([1])().error
    assert (error.code, pool.starts) == ("worker_died", 3)
    assert str(CHANGED) in error.message
    assert str(CHANGED) in pool.replicas.status().error


def test_changed_files_end_only_the_replica_that_had_to_read_them(world):
    pool = world(2)
    unlucky = pool.replicas._supervisors[1].thread
    pool.refusal = CHANGED
    pool.crash = lambda _: threading.current_thread() is unlucky and "shard"
    wait_until(lambda: pool.states() == ["healthy", "failed"])
    assert_whole(pool.send([1])())
    status = pool.replicas.status()
    assert (status.ready, status.replicas[1].error, pool.starts) == (True, str(CHANGED), 4)

    pool.refusal = None  # The files have been put back.
    pool.replicas.scale(2, wait=True)
    assert pool.states() == ["healthy"] * 2


def test_the_log_of_a_lost_replica_has_its_workers_traceback(world, caplog):
    error = PoolError("shard 0 failed: KeyError(7)")
    error.add_note('In shard 0:\n  File "runner.py", line 9')
    errors = [error]

    def crash(rows):
        if rows and errors:
            raise errors.pop()

    assert_whole(world(crash=crash).send([1])())
    wait_until(lambda: 'KeyError(7)\nIn shard 0:\n  File "runner.py", line 9' in caplog.text, 5)


def test_a_replica_that_crashes_on_all_work_fails_no_request(world):
    pool = world(2)
    bad = pool.replicas._supervisors[1].thread
    pool.crash = lambda rows: rows and threading.current_thread() is bad and "shard"
    for result in [pool.send([n % POISON, n // POISON]) for n in range(40)]:
        assert_whole(result())
    assert pool.total("replica_restarts_total") > 2


def test_idle_deaths_do_not_use_up_a_replicas_restarts(world):
    deaths = iter(["shard"] * 3)
    pool = world(max_restarts=1, crash=lambda _: next(deaths, None))
    wait_until(lambda: pool.starts == 4)
    assert_whole(pool.send([1])())


def test_a_replica_that_is_retired_as_its_node_is_lost_strands_nobody(world):
    losses = iter(["node"])
    pool = world(max_request_retries=0, crash=lambda rows: rows and next(losses, None))
    pool.before_verdict = lambda: [pool.replicas.scale(count, wait=False) for count in (0, 1)]
    assert_whole(pool.send([1])())


def test_scale_succeeds_only_when_the_replicas_serve(world):
    pool = world()
    pool.refusal = NoRoomError("wanted 1")
    for _ in range(2):
        with pytest.raises(PoolError, match="wanted 1"):
            pool.replicas.scale(2, wait=True)
    pool.refusal = None
    wait_until(lambda: pool.states() == ["healthy"] * 2)


def test_scaling_down_drains_and_scaling_up_takes_over(world):
    pool = world(3)
    pool.running.clear()
    results = [pool.send([n], 50) for n in range(9)]
    with pool.engine._lock:  # Every replica's thread may be held in a step already.
        pool.engine._dispatcher.assign()
    assert pool.engine.waiting == 0
    pool.replicas.scale(1, wait=False)
    assert pool.states() == ["healthy", "draining", "draining"]
    pool.running.set()
    pool.replicas.scale(0, wait=True)
    assert pool.states() == []
    for result in results:
        assert_whole(result(), 50)
    assert pool.total("migrated_requests_total") == 0

    held = pool.send([1])
    pool.replicas.scale(2, wait=True)
    assert pool.states() == ["healthy"] * 2
    assert_whole(held())
    for wrong in (-1, 1.0, True, 10**6):
        with pytest.raises(InvalidParameterError, match="replicas"):
            pool.replicas.scale(wrong, wait=True)


def test_a_full_queue_refuses_streams_and_keeps_other_callers_waiting(world):
    pool = world(max_queued=8)
    pool.replicas.scale(0, wait=True)
    results = [pool.send([n]) for n in range(20)] + [
        pool.send([n, n], wait=False) for n in range(4)
    ]
    with pytest.raises(PoolBusyError, match="max_queued_requests is 8"):
        pool.send([9, 9], wait=False)
    assert (pool.total("request_refusals_total"), pool.total("num_requests_waiting")) == (1, 24)
    assert pool.engine.abort("[19]")
    assert results.pop(19)().outputs[0].finish_reason == "abort"
    pool.replicas.scale(1, wait=False)
    for result in results:
        assert_whole(result())
