"""Calls to Ray actors, with every way of failing turned into one clear error."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from samplepool.cluster.errors import PoolError
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.messages import Step, StepResult, agreed

Actor = Any
Reply = Any  # A ray.ObjectRef.


def await_replies(replies: Mapping[Reply, str], timeout: float | None = None) -> list[Any]:
    """The replies, each keyed to its actor's name. The first failure is raised at once.

    Waiting in order would hang, since a shard waits for a dead neighbour for ever.
    """
    deadline = None if timeout is None else time.monotonic() + timeout
    values, pending = {}, list(replies)
    while pending:
        left = None if deadline is None else max(deadline - time.monotonic(), 0)
        ready, pending = ray.wait(pending, timeout=left)
        if not ready:
            silent = ", ".join(replies[reply] for reply in pending)
            raise PoolError(f"no answer from {silent} within step_timeout ({timeout:g} s)")
        try:
            values[ready[0]] = ray.get(ready[0])
        except RayTaskError as error:
            if isinstance(error.cause, InvalidParameterError | PoolError):
                raise error.cause from None
            raise PoolError(f"{replies[ready[0]]} failed: {error.cause!r}") from error
        except RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise PoolError(f"{replies[ready[0]]} died: {cause[:300]}") from error
    return [values[reply] for reply in replies]


def by_shard(replies: Sequence[Reply]) -> dict[Reply, str]:
    return {reply: f"shard {rank}" for rank, reply in enumerate(replies)}


class RemoteShards:
    """See `driver.Shards`."""

    def __init__(self, actors: Sequence[Actor], timeout: float) -> None:
        self._actors = actors
        self._timeout = timeout
        self._in_flight: deque[list[Reply]] = deque()

    def submit(self, step: Step) -> None:
        self._in_flight.append([actor.step.remote(step) for actor in self._actors])

    def collect(self) -> StepResult:
        results: list[StepResult] = await_replies(
            by_shard(self._in_flight.popleft()), self._timeout
        )
        if any(result.tokens != results[0].tokens for result in results[1:]):
            raise PoolError("the shards drew different tokens")
        return agreed(results)

    def check(self) -> None:
        await_replies(by_shard([actor.pid.remote() for actor in self._actors]), self._timeout)
