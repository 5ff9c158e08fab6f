"""Everything that a user's program may depend on by name, as a set of lines of text."""

import dataclasses
import importlib
import inspect
import typing

import typer
from pydantic import BaseModel

PUBLIC_MODULES = [
    "samplepool",
    "samplepool.ray_serve",
    "samplepool.trl",
    "samplepool.sampling",
    "samplepool.testing",
]
# Docs name these, or a pickled result holds them, though no `__all__` has them.
OTHER_NAMES = [
    "samplepool.cli:main",
    "samplepool.cluster.config:PoolConfig",
    "samplepool.cluster.outputs:Logprob",
    "samplepool.cluster.outputs:PoolStatus",
    "samplepool.cluster.outputs:ReplicaStatus",
    "samplepool.cluster.outputs:RequestError",
    "samplepool.cluster.outputs:RequestMetrics",
    "samplepool.cluster.outputs:SamplingMask",
    "samplepool.cluster.outputs:ShardStatus",
    "samplepool.sampling.conformance.golden:as_text",
    "samplepool.sampling.params:PluginCall",
    "samplepool.sampling.results:Logprobs",
    "samplepool.sampling.results:SampleResult",
    "samplepool.sampling.sampler:Sampler",
]


def python_names():
    """Each public name, with its members, fields, arguments and their defaults."""
    names = list(OTHER_NAMES)
    for module in PUBLIC_MODULES:
        names += [f"{module}:{name}" for name in importlib.import_module(module).__all__]
    lines = set(names)
    for name in names:
        module, _, attribute = name.partition(":")
        value = getattr(importlib.import_module(module), attribute)
        lines.update(_members(name, value) if inspect.isclass(value) else _arguments(name, value))
    return lines


def command_line_flags():
    from samplepool.cli import app

    return set(_flags("samplepool", typer.main.get_command(app)))


def _members(name, kind):
    if issubclass(kind, BaseModel):
        for field, about in kind.model_fields.items():
            yield f"{name}.{field} = {about.get_default(call_default_factory=True)!r}"
        return
    if dataclasses.is_dataclass(kind):
        for position, field in enumerate(dataclasses.fields(kind)):
            yield f"{name}.{field.name} at {position}"
    elif "__init__" in vars(kind) and typing.Protocol not in kind.__bases__:
        yield from _arguments(name, kind)
    for member in vars(kind):
        if not member.startswith("_"):
            yield f"{name}.{member}"
            if inspect.isroutine(getattr(kind, member)):
                yield from _arguments(f"{name}.{member}", getattr(kind, member))


def _arguments(name, function):
    for position, argument in enumerate(inspect.signature(function).parameters.values()):
        if argument.name == "self":
            continue
        is_positional = argument.kind <= argument.POSITIONAL_OR_KEYWORD
        place = f" at {position}" if is_positional else ""
        default = "" if argument.default is argument.empty else f" = {argument.default!r}"
        yield f"{name}({argument.name}{default}){place}"


def _flags(name, command):
    yield name
    for parameter in command.params:
        for flag in [*parameter.opts, *parameter.secondary_opts]:
            yield f"{name} {flag}"
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from _flags(f"{name} {word}", subcommand)
