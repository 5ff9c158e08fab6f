"""Calls to Ray actors, with every way of failing turned into one clear error."""

import pickle
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from samplepool.cluster.errors import PoolError
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.transport.rpc import Raised, Wire, transfer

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
        _check_time(waits := waits + 1, timeout, [replies[reply] for reply in pending])
    return [values[reply] for reply in replies]


def call_wires(wires: Iterable[Wire], *arguments: object) -> None:
    pickled = pickle.dumps(arguments)
    for wire in wires:
        wire.call(pickled)


def await_wires(
    wires: Mapping[str, Wire],
    actors: Mapping[str, Actor],
    timeout: float,
    meanwhile: Callable[[], None] = lambda: None,
) -> list[Any]:
    """The same, for the next reply on each actor's wire."""
    waits = 0
    while True:
        for name, wire in wires.items():
            if wire.replies and isinstance(wire.replies[0], Raised):
                raise _failure(name, wire.replies[0].error)
            if wire.broken and not wire.replies:  # Ray knows why.
                await_replies({actors[name].pid.remote(): name}, timeout, meanwhile)
                raise PoolError(f"{name} has closed its connection")
        if not (pending := [name for name, wire in wires.items() if not wire.replies]):
            return [wire.replies.popleft() for wire in wires.values()]
        if not transfer((wire for wire in wires.values() if not wire.broken), POLL_SECONDS):
            meanwhile()
            _check_time(waits := waits + 1, timeout, pending)


def _check_time(waits: int, timeout: float | None, silent: Sequence[str]) -> None:
    if timeout is not None and waits * POLL_SECONDS >= timeout:
        raise PoolError(f"no answer from {', '.join(silent)} within step_timeout ({timeout:g} s)")


def _failure(name: str, cause: BaseException) -> Exception:
    if isinstance(cause, InvalidParameterError | PoolError):
        return cause
    return PoolError(f"{name} failed: {cause!r}")


def _value(reply: Reply, name: str) -> Any:
    try:
        return ray.get(reply)
    except RayError as error:
        cause = error.cause if isinstance(error, RayTaskError) else None
        missing = re.search(r"No module named '[\w.]+'", str(error))
        if missing and not isinstance(cause, InvalidParameterError | PoolError):
            remedy = "install it there, or give it to every node with ray.init(runtime_env=...)"
            raise PoolError(f"the node of {name} says {missing[0]}: {remedy}") from error
        if cause:  # An unexpected one keeps Ray's error, which holds the worker's traceback.
            failure = _failure(name, cause)
            raise failure from (None if failure is cause else error)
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
