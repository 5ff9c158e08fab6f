"""How kernels are compiled."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from filelock import FileLock
from numba.core.registry import cpu_target

from samplepool.sampling.cpu.kernel_cache import KernelCache
from samplepool.sampling.disk_cache import cache_root

Function = TypeVar("Function", bound=Callable[..., Any])

# Numba's runtime is off: a kernel cannot allocate, but threads share no reference counts either.
# There is no fastmath: every operation rounds as written, on every instruction set.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_KERNELS: list[Any] = []


def has_avx512() -> bool:
    return "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2]


def inline(function: Function) -> Function:
    """Compile a helper that is inlined into the kernels that call it."""
    compile_ = numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)
    return cast(Function, compile_(function))


def routine(function: Function) -> Function:
    """Compile a larger helper that only kernels call."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def kernel(function: Function) -> Function:
    """Compile a function that Python calls. It releases the GIL and is cached on disk."""
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    if cache_root("kernels") is not None:
        dispatcher._cache = KernelCache(function)
    _KERNELS.append(dispatcher)
    return cast(Function, dispatcher)


def compiled_kernels() -> int:
    """How many kernels this process has compiled, or loaded from disk."""
    return sum(len(dispatcher.overloads) for dispatcher in _KERNELS)


def compiling(name: str) -> contextlib.AbstractContextManager[object]:
    """Of the processes that need the same kernels at once, let one compile and the rest load."""
    root = cache_root("kernels")
    return contextlib.nullcontext() if root is None else FileLock(root / f"{name}.lock")
