"""A graph with the shapes that it runs on, and a count of this process's XLA compilations."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

# JAX reports this for every executable that it asks for, even one that its disk cache supplies.
_COMPILED = "/jax/core/compile/backend_compile_duration"
_compiled: list[str] = []


class Graph(NamedTuple):
    """`function` is jitted, and `arguments` are abstract, with their shardings."""

    name: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


def compilations() -> int:
    """The running total since this module was imported."""
    return len(_compiled)


def _listen(event: str, duration_secs: float, **details: str | int) -> None:
    if event == _COMPILED:
        _compiled.append(str(details.get("fun_name")))


jax.monitoring.register_event_duration_secs_listener(_listen)
