"""The control path, from the engine through real drivers to the runners of fake shards."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np
import pytest
from fake_pool import assert_whole, make_request
from fake_shards import POISON
from processes import wait_until

from samplepool import PoolError


def steps_run(pool):
    return sum(len(shards.steps) for shards in pool.shards)


def start_long_requests(pool, count):
    """They are under way when this returns, and far from their ends."""
    pool.crash = lambda _: time.sleep(0.01)
    results = [pool.send([number + 1, 2], 90) for number in range(count)]
    wait_until(lambda: pool.total("generation_tokens_total") > 0)
    return results


def await_idle_checks(pool, replicas):
    """Wait until every replica's thread has been to its driver again."""
    visitors = set()
    pool.crash = lambda _: visitors.add(threading.current_thread())
    wait_until(lambda: len(visitors) == replicas)


@pytest.mark.parametrize("replicas", [1, 3])
def test_no_step_runs_while_paused_and_every_request_then_ends_whole(world, replicas):
    pool = world(replicas)
    running = start_long_requests(pool, 4 * replicas)
    pool.engine.set_paused(True)
    assert [shards.controls[-1].paused for shards in pool.shards] == [True] * replicas
    before = steps_run(pool), pool.total("generation_tokens_total")
    assert before[1] < 90 * len(running)

    late = pool.send([7, 7], 90)
    await_idle_checks(pool, replicas)
    assert (steps_run(pool), pool.total("generation_tokens_total")) == before
    assert pool.replicas.status().paused

    pool.engine.set_paused(False)
    for result in [*running, late]:
        assert_whole(result(), 90)
    assert not pool.replicas.status().paused


def test_a_replica_that_starts_or_restarts_during_a_pause_is_paused_too(world):
    pool = world()
    running = start_long_requests(pool, 3)
    pool.engine.reset_prefix_cache()
    pool.engine.set_paused(True)
    [wanted] = pool.shards[0].controls[-1:]

    deaths = iter(["shard"])
    pool.crash = lambda _: next(deaths, None)
    wait_until(lambda: len(pool.shards) == 2)
    pool.replicas.scale(2, wait=True)
    wait_until(lambda: len(pool.shards) == 3)
    await_idle_checks(pool, 2)
    assert [(shards.controls, shards.steps) for shards in pool.shards[1:]] == [([wanted], [])] * 2

    pool.engine.set_paused(False)
    for result in running:
        assert_whole(result(), 90)


@pytest.mark.parametrize("outcome", ["answers", "dies", "closes"])
def test_a_pause_waits_for_a_slow_replica_and_no_longer(world, outcome):
    pool = world()
    start_long_requests(pool, 1)
    pool.running.clear()
    with ThreadPoolExecutor(2) as threads:
        pausing = threads.submit(pool.engine.set_paused, True)
        with pytest.raises(TimeoutError):
            pausing.result(0.2)
        if outcome == "closes":
            threads.submit(pool.replicas.close)
            with pytest.raises(PoolError, match="closed"):
                pausing.result(60)
        deaths = iter(["shard"] if outcome == "dies" else [])
        pool.crash = lambda _: next(deaths, None)
        pool.running.set()
        assert outcome == "closes" or pausing.result(60) is None


def test_a_request_can_be_aborted_during_a_pause(world):
    pool, delivered = world(crash=lambda _: time.sleep(0.01)), SimpleQueue()
    request = make_request([1, 2], 90)
    request.streaming, request.listener = True, delivered.put
    pool.engine.submit([request])
    delivered.get(timeout=60)
    pool.engine.set_paused(True)
    assert pool.engine.abort(request.request_id)
    wait_until(lambda: pool.replicas.status().kv_blocks_in_use == 0)
    pool.engine.set_paused(False)
    assert_whole(pool.send([3])())


def test_a_reset_makes_the_next_request_compute_its_prompt_again(world):
    pool, prompt = world(), [5] * 17
    hits = []
    for reset in (False, False, True, False):
        if reset:
            pool.engine.reset_prefix_cache()
        assert_whole(pool.send(prompt)())
        hits.append(pool.total("prefix_cache_hits_total"))
    assert hits == [0, 16, 16, 32]


@pytest.mark.parametrize("seed", range(3))
def test_random_pauses_resets_and_crashes_change_no_token(world, seed):
    rng, crashes = np.random.default_rng(seed), np.random.default_rng(seed)
    pool = world(2, max_request_retries=20)
    pool.crash = lambda rows: rows and crashes.random() < 0.02 and "shard"
    stem, results = rng.integers(POISON, size=12).tolist(), []
    for number in range(40):
        results.append(pool.send([*stem[: rng.integers(13)], number % POISON]))
        if rng.random() < 0.4:
            pool.engine.reset_prefix_cache()
        pool.engine.set_paused(rng.random() < 0.4)
    pool.engine.set_paused(False)
    for result in results:
        assert_whole(result())
    wait_until(lambda: pool.replicas.status().kv_blocks_in_use == 0)
