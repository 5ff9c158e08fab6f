"""Where kernels' machine code is kept: under a digest of their sources and of the CPU.

Numba's own cache notices changes to a kernel's own file only. It goes by that file's path, so each
installation would compile again. And it numbers one kernel's builds in a way that is unsafe when
different machines share a home folder.
"""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from numba.core import caching
from numba.core.registry import cpu_target

from samplepool.sampling.disk_cache import cache_root


class _Locator(caching._CacheLocator):  # type: ignore[misc]
    """Tells Numba which folder holds a kernel."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._py_file = function.__code__.co_filename  # Numba names it in its warnings.
        self._digest = _digest_of_sources(*_package_of(function))

    @classmethod
    def from_function(cls, function: Callable[..., Any], source_file: str) -> Self:
        return cls(function)

    def get_cache_path(self) -> str:
        return f"{cache_root('kernels')}/{self._digest}/{self._function.__module__}"

    def get_source_stamp(self) -> str:
        return self._digest

    def get_disambiguator(self) -> str:
        return str(self._function.__code__.co_firstlineno)


class _Files(caching.CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = (_Locator,)


class KernelCache(caching.FunctionCache):  # type: ignore[misc]
    """The builds of one kernel on disk."""

    _impl_class = _Files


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
def _digest_of_sources(package: Path, pattern: str) -> str:
    """Covers every source that a kernel may inline, and the CPU that it is built for."""
    digest = hashlib.sha256(repr(cpu_target.target_context.codegen().magic_tuple()).encode())
    sources = {*package.glob(pattern), *sampling_sources()}
    for contents in sorted(source.read_bytes() for source in sources):
        digest.update(contents)
    return digest.hexdigest()[:16]
