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
    """What a processor or an observer is told of one row of logits."""

    def __init__(self, args: Mapping[str, Any], prompt: Sequence[int], output: "Output") -> None:
        self.args = MappingProxyType(args)
        self.prompt_token_ids = prompt
        self._output = output

    @cached_property
    def output_token_ids(self) -> Sequence[int]:
        return tuple(self._output())


Output = Callable[[], Sequence[int]]  # Few plugins read a history, so it is copied on demand.
Plugin = Callable[[Logits, Sequence[PluginRow]], Any]


class Call(NamedTuple):
    name: str
    function: Plugin
    args: Mapping[str, Any]


class Subject(NamedTuple):
    """A row, and the calls that it asks for."""

    calls: Sequence[Call]
    prompt: Sequence[int]
    output: Output


@dataclass(frozen=True)
class Plugins:
    logits_processors: Mapping[str, Plugin] = field(default_factory=dict)
    observers: Mapping[str, Plugin] = field(default_factory=dict)

    def bind(self, kind: str, calls: Sequence["PluginCall"]) -> tuple[Call, ...]:
        registered = getattr(self, kind)
        for call in calls:
            if call.name not in registered:
                known = ", ".join(registered) or "none"
                raise InvalidParameterError(
                    kind, f"{call.name!r} is not registered; known: {known}"
                )
        return tuple(Call(call.name, registered[call.name], call.args) for call in calls)


def process(logits: Logits, subjects: Sequence[Subject]) -> dict[int, PluginFailure]:
    """Run each row's processors on `logits`, in place."""
    failures: dict[int, PluginFailure] = {}
    for _, row, values in _run(_processed, "logits processor", logits, subjects, failures):
        logits[row] = values
    return failures


def observe(
    logits: Logits, subjects: Sequence[Subject]
) -> tuple[list[dict[str, Any]], dict[int, PluginFailure]]:
    """What each row's observers saw, by name."""
    failures: dict[int, PluginFailure] = {}
    seen: list[dict[str, Any]] = [{} for _ in subjects]
    for name, row, value in _run(_observed, "observer", logits, subjects, failures):
        seen[row][name] = value
    return seen, failures


def _run(
    invoke: Callable[[Plugin, Logits, list[PluginRow]], Any],
    kind: str,
    logits: Logits,
    subjects: Sequence[Subject],
    failures: dict[int, PluginFailure],
) -> Iterator[tuple[str, int, Any]]:
    """Each call's name, row and result."""
    for group in _groups(subjects):
        attempts = [[(row, call) for row, call in group if row not in failures]]
        for attempt in filter(None, attempts):
            rows, (name, function, _) = [row for row, _ in attempt], attempt[0][1]
            told = [PluginRow(call.args, *subjects[row][1:]) for row, call in attempt]
            try:
                results = invoke(function, logits[rows], told)
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # sys.exit, a cancelled task or a panic in Rust too.
                if len(attempt) > 1:  # One row's arguments must not fail its neighbours.
                    attempts += [[one] for one in attempt]
                else:
                    cause = " ".join(f"{type(error).__name__}: {error}".split())[:500]
                    failures[rows[0]] = PluginFailure(f"the {kind} {name!r} failed: {cause}")
            else:
                yield from ((name, *pair) for pair in zip(rows, results, strict=True))


def _groups(subjects: Sequence[Subject]) -> Iterator[list[tuple[int, Call]]]:
    """The calls to make together, keeping each row's order.

    A plugin gets one group, unless the rows' orders contradict each other.
    """
    pending = {row: list(subject.calls) for row, subject in enumerate(subjects)}
    while pending := {row: calls for row, calls in pending.items() if calls}:
        heads = [_identity(calls[0]) for calls in pending.values()]
        later = {_identity(call) for calls in pending.values() for call in calls[1:]}
        chosen = next((head for head in heads if head not in later), heads[0])
        rows = [row for row, head in zip(pending, heads, strict=True) if head == chosen]
        yield [(row, pending[row].pop(0)) for row in rows]


def _identity(call: Call) -> tuple[str, int]:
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
