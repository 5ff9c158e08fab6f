"""Calls to a replica's actors. This is where a dead or hung one becomes a clear PoolError."""

import pickle
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from samplepool.cluster.errors import PoolError
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.transport.rpc import Raised, RpcClient, transfer

Actor = Any  # A Ray actor's handle.
Reply = Any  # A ray.ObjectRef.

# Time is counted in polls, so that a pause of this process is not taken for another's silence.
POLL_SECONDS = 0.25
_COLOURS = re.compile(r"\x1b\[\d+m")  # Ray colours its tracebacks.


def await_replies(
    replies: Mapping[Reply, str],
    timeout: float | None = None,
    meanwhile: Callable[[], None] = lambda: None,
) -> list[Any]:
    """The values of `replies`, which maps each to its actor's name. `meanwhile` runs at each poll.

    The first failure is raised at once. Waiting in order would hang, since a shard waits for a dead
    neighbour for ever.
    """
    values = {}
    pending = list(replies)
    polls = 0
    while pending:
        ready, pending = ray.wait(pending, timeout=POLL_SECONDS)
        if ready:
            values[ready[0]] = value_of(ready[0], replies[ready[0]])
            continue
        meanwhile()
        polls += 1
        _check_timeout(polls, timeout, [replies[reply] for reply in pending])
    return [values[reply] for reply in replies]


def call_all(clients: Iterable[RpcClient], *arguments: object) -> None:
    """Start the same call over each socket. It does not wait."""
    pickled = pickle.dumps(arguments)
    for client in clients:
        client.call(pickled)


def await_rpc_replies(
    clients: Mapping[str, RpcClient],
    actors: Mapping[str, Actor],
    timeout: float,
    meanwhile: Callable[[], None] = lambda: None,
) -> list[Any]:
    """Like `await_replies`, for the next reply on each socket. Both mappings are by actor name."""
    polls = 0
    while True:
        for name, client in clients.items():
            if client.replies and isinstance(client.replies[0], Raised):
                raise _as_our_error(name, *client.replies[0])
            if client.broken and not client.replies:
                # Ray knows why the process has gone, and a call to it raises that.
                await_replies({actors[name].pid.remote(): name}, timeout, meanwhile)
                raise PoolError(f"{name} has closed its connection")
        silent = [name for name, client in clients.items() if not client.replies]
        if not silent:
            return [client.replies.popleft() for client in clients.values()]
        if not transfer((client for client in clients.values() if not client.broken), POLL_SECONDS):
            meanwhile()
            polls += 1
            _check_timeout(polls, timeout, silent)


def value_of(reply: Reply, name: str) -> Any:
    """The value of a reply that is ready, from the actor `name`."""
    try:
        return ray.get(reply)
    except RayError as error:
        cause = error.cause if isinstance(error, RayTaskError) else None
        if isinstance(cause, InvalidParameterError | PoolError):
            raise cause from None
        if missing := re.search(r"No module named '[\w.]+'", str(error)):
            remedy = "install it there, or give it to every node with ray.init(runtime_env=...)"
            raise PoolError(f"the node of {name} says {missing[0]}: {remedy}") from error
        if isinstance(error, RayTaskError):
            raise _as_our_error(name, error.cause, str(error)) from None
        raise PoolError(f"{name} died: {last_line(error)[:300]}") from error


def last_line(error: RayError) -> str:
    """Ray's errors run to many lines, and end with the cause."""
    return str(error).strip().splitlines()[-1]


def _check_timeout(polls: int, timeout: float | None, silent: Sequence[str]) -> None:
    if timeout is not None and polls * POLL_SECONDS >= timeout:
        raise PoolError(f"no answer from {', '.join(silent)} within step_timeout ({timeout:g} s)")


def _as_our_error(name: str, cause: BaseException, traceback: str) -> Exception:
    """The traceback becomes a note. That survives pickling, and stays out of what clients see."""
    if isinstance(cause, InvalidParameterError | PoolError):
        return cause
    error = PoolError(f"{name} failed: {cause!r}")
    # It may quote a user's text, which must neither steer a terminal nor pass for a log's line.
    lines = _COLOURS.sub("", traceback).strip().splitlines()
    escaped = (f"  {line if line.isprintable() else repr(line)}" for line in lines)
    error.add_note("\n".join([f"In {name}:", *escaped]))
    return error
