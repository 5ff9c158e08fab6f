"""Batch metadata: each row's parameters, seed and history, in a slot that the row keeps."""

import heapq
import operator
from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.noise import random_seed

if TYPE_CHECKING:
    from samplepool.sampling.params import SamplingParams

GREEDY_BELOW = 1e-5
MAX_VOCAB_SIZE = 2**22  # Keeps a row's fixed-point mass inside 63 bits.
_FLOAT32 = np.finfo(np.float32)

# A row's parameters as kernels want them. A filter that is off, as on greedy rows, is neutral.
SETTINGS = np.dtype(
    [
        ("top_p", np.float64),
        ("temperature", np.float32),
        ("log_min_p", np.float32),
        ("repetition_penalty", np.float32),
        ("presence_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("top_k", np.int32),
        ("seed_low", np.uint32),
        ("seed_high", np.uint32),
        ("choice", np.uint32),
        ("greedy", np.bool_),
        ("penalized", np.bool_),
    ],
    align=True,
)


@dataclass(frozen=True)
class SamplingRequest:
    """One choice of a request, with its history. Without a seed in `params` it is given one."""

    params: "SamplingParams"
    prompt_token_ids: Sequence[int] = ()
    output_token_ids: Sequence[int] = ()
    choice: int = 0
    _fallback_seed: int = field(default_factory=random_seed, repr=False, compare=False)

    @property
    def seed(self) -> int:
        return self._fallback_seed if self.params.seed is None else self.params.seed % 2**64


@dataclass(frozen=True, eq=False)
class History:
    """A row's tokens. `output` only ever grows, so a length pins any earlier state of it."""

    request: SamplingRequest
    prompt: list[int]
    output: list[int]


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A sampler's input: one (slot, position) for each row of logits. Later changes leave it be."""

    batch: "SamplingBatch"
    slots: NDArray[np.int64]
    positions: NDArray[np.int64]
    settings: NDArray[Any]
    histories: Sequence[History]

    def __len__(self) -> int:
        return len(self.slots)


class SamplingBatch:
    """Rows to sample. `merge` and `filter` change the map from rows to slots and move no row."""

    def __init__(
        self, vocab_size: int, eos_token_ids: Iterable[int] = (), token_limit: int | None = None
    ) -> None:
        if not 0 < vocab_size <= MAX_VOCAB_SIZE:
            raise InvalidParameterError("vocab_size", f"should be 1 to {MAX_VOCAB_SIZE}")
        self.vocab_size = vocab_size
        # Ids from here on pad the output layer. The tokenizer lacks them, so they are never drawn.
        self.token_limit = min(token_limit or vocab_size, vocab_size)
        self.eos_token_ids = frozenset(checked_ids("eos_token_ids", eos_token_ids, vocab_size))
        self._slots: list[int] = []  # by row
        self._histories: dict[int, History] = {}  # by slot
        self._settings = np.zeros(0, SETTINGS)  # by slot
        self._free_slots: list[int] = []

    @classmethod
    def from_requests(
        cls,
        requests: Iterable[SamplingRequest],
        vocab_size: int,
        eos_token_ids: Iterable[int] = (),
        tokenizer: Sized | None = None,
    ) -> Self:
        batch = cls(vocab_size, eos_token_ids, None if tokenizer is None else len(tokenizer))
        for request in requests:
            batch.add(request)
        return batch

    def __len__(self) -> int:
        return len(self._slots)

    @property
    def slots(self) -> Sequence[int]:
        """Each row's slot: the lowest that was free when the row joined."""
        return self._slots

    def history(self, row: int) -> History:
        return self._histories[self._slots[row]]

    def add(self, request: SamplingRequest) -> None:
        """Append a row. This is the one way to join a batch, with or without earlier output."""
        if not 0 <= request.choice < 2**32:
            raise InvalidParameterError("choice", "should be 0 to 2**32 - 1")
        checked_ids("stop_token_ids", request.params.stop_token_ids, self.vocab_size)
        history = History(
            request,
            checked_ids("prompt_token_ids", request.prompt_token_ids, self.vocab_size),
            checked_ids("output_token_ids", request.output_token_ids, self.vocab_size),
        )
        slot = heapq.heappop(self._free_slots) if self._free_slots else len(self._slots)
        if slot == len(self._settings):
            self._settings = np.resize(self._settings, 2 * slot + 8)
        self._settings[slot] = _settings_of(request, self.token_limit)
        self._histories[slot] = history
        self._slots.append(slot)

    def merge(self, other: "SamplingBatch") -> None:
        """Append copies of `other`'s rows."""
        for name in ("vocab_size", "token_limit", "eos_token_ids"):
            if getattr(other, name) != getattr(self, name):
                raise InvalidParameterError(name, "differs between the batches to merge")
        for history in [other.history(row) for row in range(len(other))]:
            self.add(
                replace(
                    history.request,
                    prompt_token_ids=history.prompt,
                    output_token_ids=history.output,
                )
            )

    def filter(self, rows: Iterable[SupportsIndex]) -> None:
        """Keep these rows, in this order."""
        kept = self._slots_of(rows)
        for slot in set(self._slots).difference(kept):
            del self._histories[slot]
            heapq.heappush(self._free_slots, slot)
        self._slots = kept

    def append(
        self, token_ids: Iterable[SupportsIndex], rows: Iterable[SupportsIndex] | None = None
    ) -> None:
        """Add one output token to each of `rows`, by default to every row."""
        slots = self._slots_of(rows)
        tokens = checked_ids("token_ids", token_ids, self.vocab_size)
        if len(tokens) != len(slots):
            raise InvalidParameterError("token_ids", f"got {len(tokens)} for {len(slots)} rows")
        for slot, token in zip(slots, tokens, strict=True):
            self._histories[slot].output.append(token)

    def snapshot(self, rows: Iterable[SupportsIndex] | None = None) -> Snapshot:
        """The next position of each of `rows`, by default of every row."""
        slots = self._slots_of(rows)
        histories = [self._histories[slot] for slot in slots]
        positions = np.array([len(history.output) for history in histories], np.int64)
        index = np.array(slots, np.int64)
        return Snapshot(self, index, positions, self._settings.take(index), histories)

    def _slots_of(self, rows: Iterable[SupportsIndex] | None) -> list[int]:
        if rows is None:
            return self._slots
        indices = checked_ids("rows", rows, len(self))
        if len(set(indices)) < len(indices):
            raise InvalidParameterError("rows", "should name no row twice")
        return [self._slots[row] for row in indices]


def checked_ids(name: str, values: Iterable[SupportsIndex], limit: int) -> list[int]:
    """`values` as a new list of integers in [0, limit)."""
    try:
        listed = values.tolist() if hasattr(values, "tolist") else list(values)
        if isinstance(values, bytes) or bool in map(type, listed):
            raise TypeError
        ids = list(map(operator.index, listed))
    except TypeError:
        raise InvalidParameterError(name, "should be a list of integers") from None
    if ids and not 0 <= min(ids) <= max(ids) < limit:
        outside = min(ids) if min(ids) < 0 else max(ids)
        shown = outside if outside.bit_length() <= 256 else "a huge integer"
        raise InvalidParameterError(name, f"{shown} is outside 0 to {limit - 1}")
    return ids


def positive_float32(value: float) -> np.float32:
    """The nearest float32 that is neither 0 nor infinite."""
    return np.float32(min(max(value, float(_FLOAT32.tiny)), float(_FLOAT32.max)))


def _settings_of(request: SamplingRequest, token_limit: int) -> tuple[object, ...]:
    params = request.params
    greedy = params.temperature < GREEDY_BELOW or params.top_k == 1
    penalties = (params.repetition_penalty, params.presence_penalty, params.frequency_penalty)
    return (
        1.0 if greedy else params.top_p,
        1.0 if greedy else positive_float32(params.temperature),
        -np.inf if greedy or params.min_p == 0 else np.log(params.min_p),
        positive_float32(params.repetition_penalty),
        params.presence_penalty,
        params.frequency_penalty,
        params.top_k if not greedy and 0 < params.top_k < token_limit else 0,
        request.seed % 2**32,
        request.seed >> 32,
        request.choice,
        greedy,
        penalties != (1, 0, 0),
    )
