"""Pools of several groups, on fake shards."""

import itertools
from collections import Counter

import numpy as np
import pytest
from fake_pool import assert_whole, make_request
from fake_shards import POISON
from processes import wait_until

from samplepool import InvalidParameterError, PoolBusyError, PoolError
from samplepool.cluster.config import PoolConfig
from samplepool.cluster.errors import NoRoomError
from samplepool.cluster.model.fingerprints import Fingerprints
from samplepool.cluster.routing.dispatcher import Dispatcher, DispatchPolicy
from samplepool.cluster.routing.groups import Group
from samplepool.cluster.routing.step_times import StepTimes
from samplepool.workers.messages import Control

TWO = [{"name": "a"}, {"name": "b"}]
PROMPTS = [[n % POISON, n // POISON] for n in range(120)]


def kinds(results):
    return Counter(result.params.device_kind for result in results)


@pytest.mark.parametrize("fast", ["a", "b"])
def test_light_traffic_all_goes_to_the_faster_group(world, fast):
    seconds = {name: (lambda _: 0.01) if name == fast else (lambda _: 0.1) for name in "ab"}
    pool = world(replica_groups=TWO, seconds=seconds)
    assert kinds([pool.send(prompt, 3)() for prompt in PROMPTS[:10]]) == {fast: 10}


def test_a_group_gets_its_traffic_back_after_a_slow_spell(world):
    seconds = {"a": 0.001, "b": 0.01}
    pool = world(replica_groups=TWO, seconds={x: lambda _, x=x: seconds[x] for x in seconds})
    seconds["a"] = 1
    for prompt in PROMPTS[:3]:
        pool.send(prompt, kind="a")()
    wait_until(lambda: not pool.replicas.status().running)  # The pool has its last step's time.
    seconds["a"] = 0.001
    landed = [pool.send(prompt, 3)().params.device_kind for prompt in PROMPTS[:30]]
    assert landed == ["b"] * 20 + ["a"] * 10


@pytest.mark.parametrize("slowdown", [1, 3, 10, 1000])
def test_a_burst_is_shared_by_speed_and_ends_nearly_as_soon_as_it_could(slowdown):
    dispatcher, seconds = Dispatcher(DispatchPolicy(10_000, 3, 3)), {"a": 1, "b": slowdown}
    for name, step in seconds.items():
        group = Group(name, PoolConfig(max_num_seqs=4), name)
        group.step_times.observe(4, step)
        dispatcher.open_channel(0, group, 400, Control())
    requests = [make_request([n], 1, fingerprints=dict.fromkeys(seconds, "")) for n in range(880)]
    dispatcher.enqueue(requests, wait=False)
    for now in itertools.count(1):  # Each step finishes a full batch.
        dispatcher.assign()
        for channel in dispatcher.channels:
            for choice in [*channel.assigned.values()][
                : 0 if now % seconds[channel.group.name] else 4
            ]:
                dispatcher.remove(choice)
        if not dispatcher.queued and not any(channel.assigned for channel in dispatcher.channels):
            break
    assert kinds(requests)["b"] == pytest.approx(880 / (1 + slowdown), abs=8)
    assert now <= 1.05 * 880 / (4 + 4 / slowdown)


def test_a_request_stays_on_the_kind_where_it_began(world):
    rng = np.random.default_rng(0)
    pool = world(2, replica_groups=TWO, max_request_retries=9)
    pool.crash = lambda rows: rows and rng.random() < 0.04 and "shard"
    results = [pool.send(prompt, n=1 + index % 2) for index, prompt in enumerate(PROMPTS[:60])]
    results = [result() for result in results]
    for result in results:
        assert_whole(result)
        kind, prompt = result.params.device_kind, tuple(result.prompt_token_ids)
        assert pool.ran_on[prompt] == {kind}
        assert result.system_fingerprint == f"fake-{kind}"
    assert kinds(results).keys() == {"a", "b"}
    assert pool.total("migrated_requests_total") > 30


def test_a_tied_request_runs_on_its_kind_however_slow(world):
    pool = world(replica_groups=TWO, seconds={"a": lambda _: 0.001, "b": lambda _: 10})
    assert kinds([pool.send(prompt, kind="b")() for prompt in PROMPTS[:3]]) == {"b": 3}
    with pytest.raises(InvalidParameterError, match=r"device_kind: no replica is 'c'.* a or b"):
        pool.send([1], kind="c")


def test_a_results_fingerprint_ties_a_request_to_its_kind():
    groups = [(kind, PoolConfig()) for kind in ("a", "b")]
    fingerprints = Fingerprints(groups, "12ab-{}-noise1".format)
    for word in ("12ab-b-noise1", "12ab-b-noise1-llguidance1.0"):
        assert fingerprints.matching(word) == {"b": "12ab-b-noise1"}
    for word in ("12ab-b-noise12", "34cd-b-noise1", ""):
        with pytest.raises(InvalidParameterError, match="no replica is"):
            fingerprints.matching(word)


def test_a_failed_start_names_its_group(world):
    pool = world(replica_groups=TWO)
    pool.refusals["b"] = NoRoomError("wanted a TPU")
    with pytest.raises(NoRoomError, match=r"wanted a TPU \(in the group 'b'\)"):
        pool.replicas.scale(2, True, "b")


def test_a_kind_that_is_down_holds_up_only_its_own_requests(world):
    pool = world(max_queued=4, replica_groups=TWO)
    pool.refusals["b"] = NoRoomError("wanted a TPU")
    deaths = iter(["node"])
    pool.crash = lambda rows: any(len(row) > 8 for row in rows) and next(deaths, None)
    begun = pool.send([3], kind="b")
    wait_until(lambda: pool.states() == ["healthy", "restarting"])
    tied = [pool.send([n, n], wait=False, kind="b") for n in range(3)]
    with pytest.raises(PoolBusyError):
        pool.send([9, 9], wait=False, kind="b")
    assert kinds([pool.send([n, 1, 1], wait=False)() for n in range(9)]) == {"a": 9}

    pool.refusals.clear()
    for result in (get() for get in [begun, *tied]):
        assert_whole(result)
        assert pool.ran_on[tuple(result.prompt_token_ids)] == {"b"}


def test_requests_fail_once_their_kind_has_given_up_and_the_pool_goes_on(world):
    pool = world(replica_groups=TWO, max_restarts=1)
    pool.refusals["b"] = PoolError("no disk")
    deaths = iter(["shard"])
    pool.crash = lambda rows: any(len(row) > 8 for row in rows) and next(deaths, None)
    for result in (pool.send([3], kind="b")(), pool.send([4], kind="b")()):
        assert (result.error.code, result.error.retryable) == ("no_replica", True)
    assert_whole(pool.send([5])())

    pool.refusals.clear()
    pool.replicas.scale(1, True, "b")
    assert_whole(pool.send([3], kind="b")())


def test_a_group_that_is_scaled_away_first_finishes_all_choices_that_it_began(world):
    pool = world(replica_groups=TWO)
    pool.running.clear()
    result = pool.send([1], kind="b", n=12)  # More than one replica takes at a time.
    wait_until(lambda: pool.engine.waiting < 12)
    pool.replicas.scale(0, False, "b")
    pool.running.set()
    result = result()
    assert (result.error, [len(x.token_ids) for x in result.outputs]) == (None, [20] * 12)
    wait_until(lambda: pool.states() == ["healthy"])
    assert pool.send([2], kind="b")().error.code == "no_replica"


@pytest.mark.parametrize("name", [None, "c", 0])
def test_scaling_needs_the_name_of_a_group(world, name):
    with pytest.raises(InvalidParameterError, match="group: should be 'a' or 'b'"):
        world(replica_groups=TWO).replicas.scale(2, True, name)


@pytest.mark.parametrize("checked", [False, True])
def test_a_compilation_after_warm_up_is_counted_or_fails_the_pool(world, checked):
    pool = world(check_recompilation=checked)
    assert_whole(pool.send([1])())
    pool.running.clear()
    result = pool.send([2])
    pool.compilations = 2
    pool.running.set()
    error = result().error
    assert "check_recompilation" in error.message if checked else error is None
    assert pool.total("compilations_after_warmup_total") == 2


def test_predictions_follow_flat_and_rising_step_times_and_ignore_a_hiccup():
    flat, rising = StepTimes(), StepTimes()
    for tokens in (1, 64):
        flat.observe(tokens, 0.01)
        rising.observe(tokens, 0.002 * tokens)
    assert rising.predict(2) < flat.predict(2) == flat.predict(32) < rising.predict(32)
    assert rising.predict(128) == pytest.approx(0.256)
    flat.observe(1, 5.0)
    assert flat.predict(1) < 0.012
    for _ in range(80):
        flat.observe(1, 5.0)
    assert flat.predict(1) == 5.0
