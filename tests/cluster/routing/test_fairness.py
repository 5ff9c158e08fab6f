"""Fair turns, priorities, salts and moving work, through real drivers over fake shards."""

import threading
import time

import pytest
from fake_pool import assert_whole, expected
from processes import wait_until

from samplepool import PoolBusyError
from samplepool.cluster.errors import TenantBusyError
from samplepool.cluster.requests.state import Tenant
from samplepool.cluster.routing import dispatcher

SMALL = [9, 9, 9]


def steps_until_it_joins(pool, send):
    """Counted from the step during which the pool got it."""
    in_step = threading.Event()
    may_go_on = threading.Event()

    def hold(_):
        in_step.set()
        may_go_on.wait()

    pool.crash = hold
    in_step.wait()
    [shards] = pool.shards
    before = len(shards.steps)
    result = send()
    may_go_on.set()
    assert_whole(result(), 3)
    joins = [[join.request.prompt_token_ids for join in step.joined] for step in shards.steps]
    return next(number for number, prompts in enumerate(joins[before:]) if SMALL in prompts)


@pytest.mark.parametrize(
    ("flood", "small"),
    [
        pytest.param([{"n": 40}], {"caller": "other"}, id="another caller, many choices"),
        pytest.param([{}] * 40, {"caller": "other"}, id="another caller, many calls"),
        pytest.param(
            [{"caller": str(number), "tenant": Tenant("a")} for number in range(40)],
            {"tenant": Tenant("b")},
            id="another tenant, many callers",
        ),
        pytest.param(
            [{"priority": 40 - number} for number in range(40)],
            {"caller": "other"},
            id="another caller, rising priorities",
        ),
        pytest.param([{"n": 40}], {}, id="another call"),
        pytest.param([{}] * 40, {"priority": -1}, id="a priority"),
    ],
)
def test_a_small_request_passes_a_flood_at_once_and_changes_none_of_its_tokens(world, flood, small):
    pool = world()
    pool.crash = lambda _: time.sleep(0.005)
    results = [pool.send([number % 20, 1], 60, **fields) for number, fields in enumerate(flood)]
    wait_until(lambda: pool.total("num_requests_running") == 4)
    assert steps_until_it_joins(pool, lambda: pool.send(SMALL, 3, **small)) <= 1
    for result in (get() for get in results):
        wanted = expected(result.prompt_token_ids, 60)
        assert [output.token_ids for output in result.outputs] == [wanted] * result.params.n


def test_a_small_request_gets_blocks_from_a_flood_that_fills_the_cache(world):
    pool = world()
    pool.crash = lambda _: time.sleep(0.002)
    results = [pool.send([number] * 132, 200) for number in range(8)]
    wait_until(lambda: pool.total("generation_tokens_total"))
    small = pool.send([20] * 150, 3, caller="other")()
    assert_whole(small, 3)
    assert pool.total("request_success_total") == 1
    pool.crash = lambda _: None
    for result in results:
        assert_whole(result(), 200)


def test_a_call_passes_a_flood_of_its_caller_of_which_the_cache_holds_one_row(world):
    pool = world()
    pool.crash = lambda _: time.sleep(0.002)
    flood = pool.send([1] * 390, 9, n=100)
    wait_until(lambda: pool.total("request_success_total") >= 4)
    done = pool.total("request_success_total")
    assert_whole(pool.send(SMALL, 3)(), 3)
    assert pool.total("request_success_total") - done < 20
    pool.crash = lambda _: None
    assert flood().error is None


def test_priorities_decide_the_order_and_equals_keep_theirs(world):
    pool = world()
    pool.engine.set_paused(True)
    priorities = [5, 0, -3, 5, 0, -3, 7, -(2**63), 0, 1, 2, 0]
    results = [pool.send([number], priority=one) for number, one in enumerate(priorities)]
    pool.engine.set_paused(False)
    for result in results:
        assert_whole(result())
    joins = [join for step in pool.shards[0].steps for join in step.joined]
    order = [join.request.prompt_token_ids[0] for join in joins]
    assert order == sorted(range(12), key=priorities.__getitem__)


def test_only_requests_with_the_same_salt_share_a_prefix(world):
    pool = world()
    prompt = list(range(17))
    salts = [None, "a", "b", "a", None, "a ", "b"]
    results = [pool.send(prompt, cache_salt=salt)() for salt in salts]
    assert [result.num_cached_tokens for result in results] == [0, 0, 0, 16, 16, 0, 16]
    for result in results:
        assert_whole(result)


def test_waiting_rows_move_to_a_replica_that_has_nothing_to_do(world, monkeypatch):
    monkeypatch.setattr(dispatcher, "_MOVE_AFTER_SECONDS", 0.02)
    pool = world()
    pool.crash = lambda _: time.sleep(0.02)
    results = [pool.send([number, 1], 90) for number in range(7)]  # Its driver takes them all.
    wait_until(lambda: pool.replicas.status().replicas[0].waiting == 3)
    pool.replicas.scale(2, wait=True)
    wait_until(lambda: [one.running for one in pool.replicas.status().replicas] == [4, 3])
    pool.crash = lambda _: None
    for result in results:
        assert_whole(result(), 90)
    assert (pool.total("rebalanced_requests_total"), pool.total("migrated_requests_total")) == (
        3,
        0,
    )
    assert pool.total("generation_tokens_total") == 7 * 90


def test_a_tenant_has_its_own_limit_and_its_share_of_a_full_queue(world):
    pool = world(max_queued=8)
    pool.engine.set_paused(True)
    limited = {"tenant": Tenant("limited", max_calls=2), "wait": False}
    flooding = {"tenant": Tenant("flooding"), "wait": False}
    results = [pool.send([1], **flooding) for _ in range(8)]
    with pytest.raises(PoolBusyError, match="max_queued_requests"):
        pool.send([1], **flooding)
    results += [pool.send([2], **limited) for _ in range(2)]
    with pytest.raises(TenantBusyError, match="'limited' has too many requests under way"):
        pool.send([2], **limited)
    pool.engine.set_paused(False)
    for result in results:
        assert_whole(result())
    assert_whole(pool.send([2], **limited)())
    assert (
        pool.total("tenant_generation_tokens_total") == pool.total("generation_tokens_total") == 220
    )
