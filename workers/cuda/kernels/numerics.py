"""Device functions that all of the model's kernels share."""

# mypy: disable-error-code="untyped-decorator"
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from samplepool.workers.cuda.target import INTERPRETED


def _compiled_or_emulated(function: Callable[..., Any]) -> Any:
    """Compile it for a GPU. Under the interpreter, use its namesake in emulation.py instead."""
    if not INTERPRETED:
        return triton.jit(function)
    from samplepool.workers.cuda.kernels import emulation

    return getattr(emulation, function.__name__)


@_compiled_or_emulated
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.dot(left, right, total, input_precision="ieee")


@_compiled_or_emulated
def widen(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32)


@_compiled_or_emulated
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return x.to(dtype)


@triton.jit
def arrives_last(counter: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """True in the last of `programs` to call it, which then sees what all of them have stored.

    It resets the counter for the next launch.
    """
    tl.debug_barrier()  # One thread does the atomic, and releases the stores of all.
    last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == programs - 1
    tl.debug_barrier()
    tl.store(counter, 0, mask=last)
    return last
