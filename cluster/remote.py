"""Calls to Ray actors, with every way of failing turned into one clear error."""

import re
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from samplepool.cluster.errors import PoolError
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.messages import Step, StepResult, agreed

Actor = Any
Reply = Any  # A ray.ObjectRef.

# Time is counted in waits, so that a pause of this process is not taken for another's silence.
POLL_SECONDS = 0.25


def await_replies(
    replies: Mapping[Reply, str],
    timeout: float | None = None,
    meanwhile: Callable[[], None] = lambda: None,
) -> list[Any]:
    """The replies, each keyed to its actor's name. The first failure is raised at once.

    Waiting in order would hang, since a shard waits for a dead neighbour for ever.
    """
    values, pending, waits = {}, list(replies), 0
    while pending:
        ready, pending = ray.wait(pending, timeout=POLL_SECONDS)
        if ready:
            values[ready[0]] = _value(ready[0], replies[ready[0]])
            continue
        meanwhile()
        waits += 1
        if timeout is not None and waits * POLL_SECONDS >= timeout:
            silent = ", ".join(replies[reply] for reply in pending)
            raise PoolError(f"no answer from {silent} within step_timeout ({timeout:g} s)")
    return [values[reply] for reply in replies]


def _value(reply: Reply, name: str) -> Any:
    try:
        return ray.get(reply)
    except RayError as error:
        cause = error.cause if isinstance(error, RayTaskError) else None
        if isinstance(cause, InvalidParameterError | PoolError):
            raise cause from None
        if missing := re.search(r"No module named '[\w.]+'", str(error)):
            remedy = "install it there, or give it to every node with ray.init(runtime_env=...)"
            raise PoolError(f"the node of {name} says {missing[0]}: {remedy}") from error
        if cause:
            raise PoolError(f"{name} failed: {cause!r}") from error
        raise PoolError(f"{name} died: {str(error).strip().splitlines()[-1][:300]}") from error


class Heartbeat:
    """Tells a slow step from a frozen or unreachable worker, which cannot even answer a ping."""

    def __init__(self, actors: Mapping[str, Actor], seconds: float) -> None:
        self._actors, self._seconds = actors, seconds
        self._pings: dict[Reply, str] = {}
        self._waits = 0

    def __call__(self) -> None:
        """Call it after every fruitless wait."""
        self._waits += 1
        if not self._pings and self._waits * POLL_SECONDS >= 1:
            self._pings = {actor.pid.remote(): name for name, actor in self._actors.items()}
            self._waits = 0
        elif self._pings:
            for ping in ray.wait(list(self._pings), num_returns=len(self._pings), timeout=0)[0]:
                _value(ping, self._pings.pop(ping))
            if self._pings and self._waits * POLL_SECONDS >= self._seconds:
                silent = ", ".join(self._pings.values())
                raise PoolError(f"no answer from {silent} within {self._seconds:g} s of a ping")


def named(stages: Sequence[Sequence[Actor]]) -> dict[str, Actor]:
    """Shards are numbered through the stages."""
    return {f"shard {n}": actor for n, actor in enumerate(x for stage in stages for x in stage)}


class RemoteShards:
    """See `driver.Shards`. Each stage's activations go to the next as Ray objects."""

    def __init__(self, stages: Sequence[Sequence[Actor]], timeout: float) -> None:
        self._stages, self._named = stages, named(stages)
        self._timeout = timeout
        self._in_flight: deque[list[Reply]] = deque()

    def submit(self, step: Step) -> None:
        replies: list[Reply] = []
        hidden: Sequence[Reply] = [None] * len(self._stages[0])
        for stage in self._stages[:-1]:
            pairs = zip(stage, hidden, strict=True)
            calls = (actor.step.options(num_returns=2).remote(step, x) for actor, x in pairs)
            hidden, seconds = zip(*calls, strict=True)
            replies += seconds
        replies += [a.step.remote(step, x) for a, x in zip(self._stages[-1], hidden, strict=True)]
        self._in_flight.append(replies)

    def collect(self) -> StepResult:
        replies, width = self._in_flight.popleft(), len(self._stages[0])
        values = await_replies(dict(zip(replies, self._named, strict=True)), self._timeout)
        first, *others = values[-width:]
        if any(other.tokens != first.tokens for other in others):
            raise PoolError("the shards drew different tokens")
        result = agreed(values[-width:])
        earlier = values[:-width:width]
        seconds = {x: own + sum(y.get(x, 0) for y in earlier) for x, own in result.seconds.items()}
        return replace(result, seconds=seconds) if earlier else result

    def check(self) -> None:
        await_replies({a.pid.remote(): name for name, a in self._named.items()}, self._timeout)
