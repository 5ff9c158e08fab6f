"""Import public names on first use, so that kernels load where Ray and pydantic are missing."""

from collections.abc import Callable
from importlib import import_module


def lazy_names(package: str, **homes: str) -> Callable[[str], object]:
    """A module `__getattr__` that finds each name in its submodule of `package`."""

    def find(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{homes[name]}"), name)

    return find
