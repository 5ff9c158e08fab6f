"""Find the processors and observers that a pool was given, and pack them for its shards."""

import importlib
import runpy
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any

from ray import cloudpickle

from samplepool.cluster.config import PoolConfig
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.plugins import Plugin, Plugins

_INSTALLED = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))


def load_plugins(config: PoolConfig) -> tuple[Plugins, bytes | None]:
    """The plugins, and their pickle. Requests only ever name them."""
    kinds = {"logits_processors": config.logits_processors, "observers": config.observers}
    found = {kind: _resolve_all(kind, given or {}) for kind, given in kinds.items()}
    plugins = Plugins(**found)
    functions = [function for named in found.values() for function in named.values()]
    return plugins, _pack(plugins, functions) if functions else None


def _resolve_all(kind: str, given: Mapping[str, Any]) -> dict[str, Plugin]:
    found = {}
    for name, target in given.items():
        try:
            found[name] = _import(target) if isinstance(target, str) else target
            if isinstance(found[name], type) or not callable(found[name]):
                raise TypeError("it should be a function of (logits, rows), or a callable object")
            _pack(found[name], [found[name]])
        except Exception as error:  # A user's module may raise anything.
            problem = f"cannot register {name!r}: {' '.join(str(error).split())[:300]}"
            raise InvalidParameterError(kind, problem) from error
    return found


def _import(target: str) -> Any:
    source, _, name = target.rpartition(":")
    if not source:
        raise ValueError("it should be package.module:function or file.py:function")
    if source.endswith(".py"):
        names = runpy.run_path(source)
    else:
        names = vars(importlib.import_module(source))
    if name not in names:
        raise ValueError(f"{source} has no {name}")
    return names[name]


def _pack(value: object, functions: Iterable[Plugin]) -> bytes:
    """Code from the user's own files travels whole, since other nodes cannot import it."""
    with ExitStack() as registered:
        for module in {_own_module(function) for function in functions} - {None}:
            if module and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                registered.callback(cloudpickle.unregister_pickle_by_value, module)
        return bytes(cloudpickle.dumps(value))


def _own_module(function: Plugin) -> ModuleType | None:
    inner = function.func if isinstance(function, partial) else function
    module = sys.modules.get(getattr(inner, "__module__", None) or "")
    path = getattr(module, "__file__", None)
    return module if path and not path.startswith(_INSTALLED) else None
