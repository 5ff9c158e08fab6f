"""Users' own logits processors and observers: how they are named, and how they are called."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.results import Logits, PluginFailure

if TYPE_CHECKING:
    from samplepool.sampling.params import PluginCall


class PluginRow:
    """What a processor or an observer is told of one row of logits.

    `args` are those that the row's request gave for this plugin. `output_token_ids` includes any
    draft tokens before this position.
    """

    def __init__(self, args: Mapping[str, Any], prompt: Sequence[int], output: "Output") -> None:
        self.args = MappingProxyType(args)
        self.prompt_token_ids = prompt
        self._output = output

    @cached_property
    def output_token_ids(self) -> Sequence[int]:
        return tuple(self._output())


Output = Callable[[], Sequence[int]]  # Few plugins read a history, so it is copied on demand.
Plugin = Callable[[Logits, Sequence[PluginRow]], Any]


class BoundPlugin(NamedTuple):
    """A request's `PluginCall`, with the function that its name stands for."""

    name: str
    function: Plugin
    args: Mapping[str, Any]


class PluginInput(NamedTuple):
    """The plugins that one row of logits asks for, in order, and the tokens that they may read."""

    calls: Sequence[BoundPlugin]
    prompt: Sequence[int]
    output: Output


@dataclass(frozen=True)
class Plugins:
    """The functions that requests may name. Each takes [rows, vocabulary] logits and `PluginRow`s.

    A logits processor edits the logits in place or returns new ones. An observer returns one JSON
    value for each row.
    """

    logits_processors: Mapping[str, Plugin] = field(default_factory=dict)
    observers: Mapping[str, Plugin] = field(default_factory=dict)

    def bind(self, kind: str, calls: Sequence["PluginCall"]) -> tuple[BoundPlugin, ...]:
        """Look `calls` up in the field that `kind` names. Raises for a name that is not there."""
        registered = getattr(self, kind)
        for call in calls:
            if call.name not in registered:
                known = ", ".join(registered) or "none"
                raise InvalidParameterError(
                    kind, f"{call.name!r} is not registered; known: {known}"
                )
        return tuple(BoundPlugin(call.name, registered[call.name], call.args) for call in calls)


def process(logits: Logits, inputs: Sequence[PluginInput]) -> dict[int, PluginFailure]:
    """Run each row's processors on `logits`, in place."""
    failures: dict[int, PluginFailure] = {}
    for _, row, values in _run(_processed, "logits processor", logits, inputs, failures):
        logits[row] = values
    return failures


def observe(
    logits: Logits, inputs: Sequence[PluginInput]
) -> tuple[list[dict[str, Any]], dict[int, PluginFailure]]:
    """What each row's observers saw, by name."""
    failures: dict[int, PluginFailure] = {}
    seen: list[dict[str, Any]] = [{} for _ in inputs]
    for name, row, value in _run(_observed, "observer", logits, inputs, failures):
        seen[row][name] = value
    return seen, failures


def _run(
    invoke: Callable[[Plugin, Logits, list[PluginRow]], Any],
    kind: str,
    logits: Logits,
    inputs: Sequence[PluginInput],
    failures: dict[int, PluginFailure],
) -> Iterator[tuple[str, int, Any]]:
    """Yield each call's name, row and result. Rows whose call raises are added to `failures`."""
    for group in _groups(inputs):
        live = [(row, call) for row, call in group if row not in failures]
        attempts = [live] if live else []
        for attempt in attempts:  # It grows when an attempt fails.
            rows = [row for row, _ in attempt]
            _, plugin = attempt[0]
            plugin_rows = [
                PluginRow(call.args, inputs[row].prompt, inputs[row].output)
                for row, call in attempt
            ]
            try:
                results = invoke(plugin.function, logits[rows], plugin_rows)
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # sys.exit, a cancelled task or a panic in Rust too.
                if len(attempt) > 1:
                    # One row's arguments must not fail its neighbours, so each is tried alone.
                    attempts += [[one] for one in attempt]
                else:
                    cause = " ".join(f"{type(error).__name__}: {error}".split())[:500]
                    failures[rows[0]] = PluginFailure(f"the {kind} {plugin.name!r} failed: {cause}")
            else:
                for row, result in zip(rows, results, strict=True):
                    yield plugin.name, row, result


def _groups(inputs: Sequence[PluginInput]) -> Iterator[list[tuple[int, BoundPlugin]]]:
    """The (row, call) pairs that one call of a function can serve, keeping each row's order.

    A plugin gets one group unless the rows' orders contradict each other. If one row asks for (a,
    b) and another for (b, a), the groups are a, then b for both rows, then a.
    """
    pending = {row: list(plugin_input.calls) for row, plugin_input in enumerate(inputs)}
    while pending := {row: calls for row, calls in pending.items() if calls}:
        heads = [_identity(calls[0]) for calls in pending.values()]
        later = {_identity(call) for calls in pending.values() for call in calls[1:]}
        chosen = next((head for head in heads if head not in later), heads[0])
        rows = [row for row, head in zip(pending, heads, strict=True) if head == chosen]
        yield [(row, pending[row].pop(0)) for row in rows]


def _identity(call: BoundPlugin) -> tuple[str, int]:
    return call.name, id(call.function)  # Merged batches may give one name to two functions.


def _processed(function: Plugin, logits: Logits, rows: list[PluginRow]) -> Logits:
    returned = function(logits, rows)
    result = np.asarray(logits if returned is None else returned, np.float32)
    if result.shape != logits.shape:
        raise ValueError(f"it should return the shape {logits.shape}, not {result.shape}")
    return result


def _observed(function: Plugin, logits: Logits, rows: list[PluginRow]) -> list[Any]:
    logits.flags.writeable = False
    # Plain data is sure to cross processes, and to fit in a job's output.
    values = json.loads(json.dumps(function(logits, rows), default=_as_list))
    if not isinstance(values, list) or len(values) != len(rows):
        raise ValueError("it should return one value for each row")
    return values


def _as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"it should return JSON data or arrays, not {type(value).__name__}")
    return value.tolist()
