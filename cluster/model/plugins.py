"""Find the processors and observers that a pool was given, and pickle them for its shards."""

import os
import runpy
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from ray import cloudpickle

from samplepool.cluster.config import PoolConfig
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.plugins import Plugin, Plugins

_INSTALLED = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))


def load_plugins(config: PoolConfig) -> tuple[Plugins, bytes | None]:
    """The plugins, and their pickle if there are any. A request only ever names one."""
    kinds = {"logits_processors": config.logits_processors, "observers": config.observers}
    found = {kind: _resolve_all(kind, given or {}) for kind, given in kinds.items()}
    plugins = Plugins(**found)
    functions = [function for named in found.values() for function in named.values()]
    return plugins, _pickle(plugins, functions) if functions else None


def _resolve_all(kind: str, given: Mapping[str, Any]) -> dict[str, Plugin]:
    found = {}
    for name, target in given.items():
        try:
            found[name] = _import(target) if isinstance(target, str) else target
            if isinstance(found[name], type) or not callable(found[name]):
                raise TypeError("it should be a function of (logits, rows), or a callable object")
            _pickle(found[name], [found[name]])  # By itself, so that a failure can name it.
        except Exception as error:  # A user's module may raise anything.
            problem = f"cannot register {name!r}: {' '.join(str(error).split())[:300]}"
            raise InvalidParameterError(kind, problem) from error
    return found


def _import(target: str) -> Any:
    source, _, name = target.rpartition(":")
    if not source:
        raise ValueError("it should be package.module:function or file.py:function")
    # A file finds its neighbours, and a module is found in the working folder, as with `python`.
    is_file = source.endswith(".py")
    usual_path = sys.path
    sys.path = [*usual_path, os.path.dirname(os.path.abspath(source)) if is_file else os.getcwd()]
    try:
        names = runpy.run_path(os.path.abspath(source)) if is_file else vars(import_module(source))
    finally:
        sys.path = usual_path
    if name not in names:
        raise ValueError(f"{source} has no {name}")
    return names[name]


def _pickle(value: object, functions: Iterable[Plugin]) -> bytes:
    """Code from the user's own files travels whole, since other nodes cannot import it."""
    with ExitStack() as registered:
        for module in [module for function in functions for module in _own_modules(function)]:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                registered.callback(cloudpickle.unregister_pickle_by_value, module)
        return bytes(cloudpickle.dumps(value))


def _own_modules(function: Plugin) -> list[ModuleType]:
    """The file that defines it and those beside it, unless they are installed."""
    inner: Any = function.func if isinstance(function, partial) else function
    code = getattr(inner, "__code__", None) or getattr(inner.__call__, "__code__", None)
    folder = os.path.dirname(code.co_filename) if code else ""
    if not folder or folder.startswith(_INSTALLED):
        return []
    modules = [module for module in list(sys.modules.values()) if isinstance(module, ModuleType)]
    return [module for module in modules if _folder_of(module) == folder]


def _folder_of(module: ModuleType) -> str:
    # vars(), since asking a lazy module for an attribute may import it.
    return os.path.dirname(vars(module).get("__file__") or "")
