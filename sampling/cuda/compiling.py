"""Counts what Triton compiles, so that a shard can tell when a step had to wait for it."""

from typing import Any

import triton

_compiled = 0
_earlier_hook = triton.knobs.runtime.jit_post_compile_hook


def compilations() -> int:
    """Kernels compiled, or loaded from Triton's cache, since this module was imported."""
    return _compiled


def _count(**details: Any) -> None:
    global _compiled
    _compiled += 1
    if _earlier_hook:
        _earlier_hook(**details)


triton.knobs.runtime.jit_post_compile_hook = _count
