"""A start may take any time while it moves on, and ends once it does not."""

from types import SimpleNamespace

import pytest

from samplepool import PoolError
from samplepool.cluster.replicas import load_progress
from samplepool.cluster.replicas.load_progress import LoadProgress, ShardActivity
from samplepool.cluster.runtime.calls import POLL_SECONDS

TIMEOUT = 10
POLLS = int(TIMEOUT / POLL_SECONDS)


@pytest.fixture(autouse=True)
def replies_are_values(monkeypatch):
    fake = SimpleNamespace(wait=lambda replies, **_: (replies, []), get=lambda reply: reply())
    monkeypatch.setattr(load_progress, "ray", fake)


def shard(activity_at):
    """`activity_at` gives its answer to the question of that number."""
    numbers = iter(range(10**6))
    return SimpleNamespace(
        activity=SimpleNamespace(remote=lambda: lambda: activity_at(next(numbers)))
    )


@pytest.mark.parametrize(
    "slow",
    [
        lambda n: ShardActivity("", n << 20),
        lambda n: ShardActivity(f"compiling graph {n // (POLLS - 2)}", 0),
    ],
    ids=["download", "warm-up"],
)
def test_one_slow_shard_keeps_the_start_alive_while_the_others_wait(slow):
    progress = LoadProgress({"0": shard(lambda _: ShardActivity()), "1": shard(slow)}, TIMEOUT)
    for _ in range(20 * POLLS):
        progress.poll()


def test_a_shard_that_only_writes_logs_has_hung_and_is_named():
    stuck = shard(lambda n: ShardActivity("loading the weights", n * 1000))
    progress = LoadProgress({"shard 0": stuck}, TIMEOUT)
    for _ in range(POLLS):
        progress.poll()
    with pytest.raises(PoolError, match=r"load_timeout \(10 s\); shard 0 was loading the weights"):
        progress.poll()
