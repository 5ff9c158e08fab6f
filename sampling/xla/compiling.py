"""A graph with the shapes that it runs on, and a count of this process's XLA compilations."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

# JAX reports this for every executable that it asks for, even one that its disk cache supplies.
_COMPILED = "/jax/core/compile/backend_compile_duration"
_compiled = 0


class Graph(NamedTuple):
    """`function` is jitted, and `arguments` are abstract, with their shardings."""

    name: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


def paced(compiled: Callable[..., Any], mesh: Mesh) -> Callable[..., Any]:
    """`compiled`, made to wait for its result if the mesh is of several CPU devices.

    There, with more than 32 calls in flight, XLA parks threads that a collective needs, and
    deadlocks.
    """
    if mesh.local_devices[0].platform != "cpu" or len(mesh.local_devices) == 1:
        return compiled
    return lambda *arguments: jax.block_until_ready(compiled(*arguments))


def compilations() -> int:
    """How many executables JAX has compiled or loaded since this module was imported."""
    return _compiled


def _listen(event: str, duration_secs: float, **details: str | int) -> None:
    global _compiled
    if event == _COMPILED:
        _compiled += 1


jax.monitoring.register_event_duration_secs_listener(_listen)
