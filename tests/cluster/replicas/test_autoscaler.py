"""The policy against loads that are played second by second, and its thread on fake shards."""

import time
from contextlib import closing
from itertools import groupby

import pytest
from fake_pool import assert_whole
from processes import wait_until

from samplepool import InvalidParameterError
from samplepool.cluster.config import PoolConfig
from samplepool.cluster.replicas import autoscaler
from samplepool.cluster.replicas.autoscaler import Autoscaler, ScalingPolicy
from samplepool.cluster.routing.demand import Demand


def play(load, seconds, capacity=100, start_seconds=20, **options):
    """`load` gives the choices at each second. Returns the number of replicas at each."""
    config = PoolConfig(max_num_seqs=100, **{"max_replicas": 16} | options)
    policy = ScalingPolicy(config, now=0)
    ready_at = [0] * config.data_parallel_size
    waiting_since = 0
    counts = []
    for now in range(seconds):
        ready = sum(moment <= now for moment in ready_at)
        running = min(load(now), ready * capacity)
        waiting_since = waiting_since if load(now) > running else now
        demand = Demand(running, load(now) - running, now - waiting_since, running / 1000)
        wanted = policy.decide(now, len(ready_at), len(ready_at) - ready, demand)
        ready_at = (ready_at + [now + start_seconds] * wanted)[:wanted]
        counts.append(wanted)
    return counts


def changes(counts):
    return [count for count, _ in groupby(counts)]


def test_it_grows_to_the_load_and_shrinks_to_the_least_afterwards():
    counts = play(lambda now: 700 if now < 600 else 0, 3000, min_replicas=2)
    assert changes(counts) == [2, 4, 7, 4, 2]
    assert counts.index(4) == 5
    assert counts[600 + 299] == 7


def test_it_never_passes_the_most_and_asks_for_no_more_while_some_have_no_room():
    assert max(play(lambda _: 10**5, 600, max_replicas=5)) == 5
    assert changes(play(lambda _: 10**5, 600, start_seconds=10**6)) == [1, 2]


def test_replicas_that_were_asked_for_stay_for_the_whole_delay():
    policy = ScalingPolicy(PoolConfig(max_replicas=4), now=0)
    idle = Demand(0, 0, 0, 0)
    assert [policy.decide(now, 4, 0, idle) for now in (1000, 1299, 1301)] == [4, 4, 2]


def test_the_choices_that_wait_count_though_their_request_has_begun(world):
    pool = world()
    pool.crash = lambda _: time.sleep(0.01)
    result = pool.send([1], 30, n=12)
    wait_until(lambda: pool.total("generation_tokens_total"))
    assert pool.engine.demand().longest_wait > 0
    pool.crash = lambda _: None
    assert_whole(result(), 30)


def test_a_burst_that_is_shorter_than_the_delay_changes_nothing():
    assert changes(play(lambda now: 900 if now % 10 < 4 else 0, 1000)) == [1]


@pytest.mark.parametrize("period", [20, 100, 280])
def test_a_load_that_comes_and_goes_does_not_make_it_flap(period):
    counts = play(lambda now: 400 if now % period < period // 2 else 0, 5000)
    assert changes(counts) == sorted(changes(counts))


def test_few_slow_rows_that_need_two_replicas_make_it_ever_slower_to_shrink():
    """By its rows, this load would fit on one."""
    counts = play(lambda _: 15, 24 * 3600, capacity=10)
    assert counts.count(1) < 0.002 * len(counts)
    assert len(changes(counts[3 * 3600 :])) <= 2 * 16 + 1


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"min_replicas": 3, "max_replicas": 2}, "max_replicas: is less than min_replicas"),
        ({"data_parallel_size": 3, "max_replicas": 2}, "is less than data_parallel_size"),
        ({"replica_groups": [{}], "max_replicas": 2}, "cannot go with replica_groups"),
        ({"lifetime": "forever"}, "lifetime: 'forever' is unknown; choose detached"),
    ],
)
def test_bounds_that_cannot_hold_are_refused(options, problem):
    with pytest.raises(InvalidParameterError, match=problem):
        PoolConfig(**options)


def test_a_pool_follows_its_queue_and_loses_no_request(world, monkeypatch):
    monkeypatch.setattr(autoscaler, "_CHECK_SECONDS", 0.01)
    pool = world(max_replicas=3, scale_up_delay=0.05, scale_down_delay=0.2)
    with closing(Autoscaler(pool.groups[0].config, pool.replicas)):
        pool.engine.set_paused(True)
        results = [pool.send([number % 20, 1], 50) for number in range(40)]
        time.sleep(0.2)
        assert pool.states() == ["healthy"]
        pool.crash = lambda _: time.sleep(0.01)
        pool.engine.set_paused(False)
        wait_until(lambda: pool.states() == ["healthy"] * 3)
        with pytest.raises(InvalidParameterError, match="should be from 1 to 3"):
            pool.replicas.scale(4, wait=False)
        pool.crash = lambda _: None
        for result in results:
            assert_whole(result(), 50)
        wait_until(lambda: pool.states() == ["healthy"])
    assert (pool.total("autoscaling_events_total"), pool.total("migrated_requests_total")) == (4, 0)
