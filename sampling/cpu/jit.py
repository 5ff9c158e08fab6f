"""How kernels are compiled, and where their machine code is kept."""

import contextlib
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from filelock import FileLock
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target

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
    folder = _cache_folder(*_package_of(function))
    if folder is not None:
        # A cache reads its folder from Numba's global setting, once, when it is made.
        shared = numba.config.CACHE_DIR
        numba.config.CACHE_DIR = str(folder)
        try:
            dispatcher._cache = FunctionCache(function)
        finally:
            numba.config.CACHE_DIR = shared
    _KERNELS.append(dispatcher)
    return cast(Function, dispatcher)


def compiled_kernels() -> int:
    """How many kernels this process has compiled, or loaded from disk."""
    return sum(len(dispatcher.overloads) for dispatcher in _KERNELS)


def compiling(name: str) -> contextlib.AbstractContextManager[object]:
    """Of the processes that need the same kernels at once, let one compile and the rest load."""
    root = cache_root("kernels")
    return contextlib.nullcontext() if root is None else FileLock(root / f"{name}.lock")


def sampling_sources() -> set[Path]:
    """The files outside its own package whose code or constants a kernel may be compiled from."""
    cpu = Path(__file__).parent
    constants = {cpu.parent / "noise.py", cpu.parent / "settings.py"}
    return {*cpu.rglob("*.py"), *constants}


def _package_of(function: Callable[..., Any]) -> tuple[Path, str]:
    """A folder and a glob: the kernel's whole `cpu` package, or else the files beside it."""
    source = Path(function.__code__.co_filename)
    if "cpu" in function.__module__.split(".")[:-1]:
        for folder in source.parents:
            if folder.name == "cpu":
                return folder, "**/*.py"
    return source.parent, "*.py"


@functools.cache
def _cache_folder(package: Path, pattern: str) -> Path | None:
    """A folder named after every source that a kernel may inline and the CPU it is built for.

    Numba alone notices changes to a kernel's own file only, and numbers one kernel's builds in a
    way that is unsafe when different machines share a home folder.
    """
    root = cache_root("kernels")
    if root is None:
        return None
    digest = hashlib.sha256(repr(cpu_target.target_context.codegen().magic_tuple()).encode())
    for source in sorted({*package.glob(pattern), *sampling_sources()}):
        digest.update(source.read_bytes())
    return root / digest.hexdigest()[:16]
