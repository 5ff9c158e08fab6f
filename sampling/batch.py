"""Batch metadata: each row's parameters, seed and history, in a slot that the row keeps."""

import heapq
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Self, SupportsIndex

import numpy as np

from samplepool.sampling.controls import Controls
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.history import History, SamplingRequest
from samplepool.sampling.plugins import Plugin, Plugins
from samplepool.sampling.settings import SETTINGS, settings_of
from samplepool.sampling.snapshot import Snapshot
from samplepool.sampling.vocabulary import Vocabulary, checked_ids

if TYPE_CHECKING:
    from samplepool.sampling.params import SamplingParams

__all__ = ["MAX_VOCAB_SIZE", "SamplingBatch", "SamplingRequest"]

MAX_VOCAB_SIZE = 2**22  # Keeps a row's fixed-point mass inside 63 bits.


class SamplingBatch:
    """Rows to sample. `merge` and `filter` change the map from rows to slots and move no row."""

    def __init__(
        self, vocab_size: int, eos_token_ids: Iterable[int] = (), token_limit: int | None = None
    ) -> None:
        if not 0 < vocab_size <= MAX_VOCAB_SIZE:
            raise InvalidParameterError("vocab_size", f"should be 1 to {MAX_VOCAB_SIZE}")
        self.eos_token_ids = frozenset(checked_ids("eos_token_ids", eos_token_ids, vocab_size))
        self._vocabulary = Vocabulary(vocab_size, token_limit or vocab_size, self.eos_token_ids)
        self._plugins = Plugins()
        self._prepared: tuple[SamplingParams, Controls] | None = None
        self._slots: list[int] = []  # by row
        self._histories: dict[int, History] = {}  # by slot
        self._settings = np.zeros(0, SETTINGS)  # by slot
        self._free_slots: list[int] = []

    @classmethod
    def over(cls, vocabulary: Vocabulary, plugins: Plugins) -> Self:
        batch = cls(vocabulary.size, vocabulary.end_token_ids)
        batch._vocabulary, batch._plugins = vocabulary, plugins
        return batch

    @classmethod
    def from_requests(
        cls,
        requests: Iterable[SamplingRequest],
        vocab_size: int,
        eos_token_ids: Iterable[int] = (),
        tokenizer: Sized | None = None,
        *,
        logits_processors: Mapping[str, Plugin] | None = None,
        observers: Mapping[str, Plugin] | None = None,
    ) -> Self:
        batch = cls(vocab_size, eos_token_ids)
        batch._vocabulary = Vocabulary.of(vocab_size, batch.eos_token_ids, tokenizer)
        batch._plugins = Plugins(logits_processors or {}, observers or {})
        for request in requests:
            batch.add(request)
        return batch

    def __len__(self) -> int:
        return len(self._slots)

    @property
    def vocab_size(self) -> int:
        return self._vocabulary.size

    @property
    def token_limit(self) -> int:
        """Ids from here on pad the output layer, and are never drawn."""
        return self._vocabulary.drawable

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
        # A request's choices join one after another, and a long allow-list is slow to prepare.
        if self._prepared is None or self._prepared[0] is not request.params:
            controls = Controls(request.params, self._vocabulary, self._plugins)
            self._prepared = request.params, controls
        controls = self._prepared[1]
        prompt = checked_ids("prompt_token_ids", request.prompt_token_ids, self.vocab_size)
        output = checked_ids("output_token_ids", request.output_token_ids, self.vocab_size)
        spec = request.params.structured_outputs
        grammar = self._vocabulary.grammars.compile(spec).follow() if spec else None
        self._seat(History(request, controls, tuple(prompt), output, grammar))

    def merge(self, other: "SamplingBatch") -> None:
        """Append copies of `other`'s rows."""
        for name in ("vocab_size", "token_limit", "eos_token_ids"):
            if getattr(other, name) != getattr(self, name):
                raise InvalidParameterError(name, "differs between the batches to merge")
        for row in [other.history(row) for row in range(len(other))]:
            grammar = row.grammar.grammar.follow() if row.grammar else None
            self._seat(History(row.request, row.controls, row.prompt, list(row.output), grammar))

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

    def snapshot(
        self,
        rows: Iterable[SupportsIndex] | None = None,
        drafts: Sequence[Iterable[SupportsIndex]] | None = None,
    ) -> Snapshot:
        """The next position of each of `rows`, by default of every row.

        A row with `drafts` gets one more position after each of them.
        """
        slots = self._slots_of(rows)
        before: dict[int, Sequence[int]] = {}
        if drafts is not None:
            slots, before = self._with_drafts(slots, drafts)
        histories = [self._histories[slot] for slot in slots]
        positions = np.array([len(history.output) for history in histories], np.int64)
        for row, tokens in before.items():
            positions[row] += len(tokens)
        index = np.array(slots, np.int64)
        settings = self._settings.take(index)
        needs = int(np.bitwise_or.reduce(settings["needs"]))
        return Snapshot(self, index, positions, settings, histories, needs, before)

    def _with_drafts(
        self, slots: list[int], drafts: Sequence[Iterable[SupportsIndex]]
    ) -> tuple[list[int], dict[int, Sequence[int]]]:
        if len(drafts) != len(slots):
            raise InvalidParameterError("drafts", f"got {len(drafts)} lists for {len(slots)} rows")
        repeated: list[int] = []
        before: dict[int, Sequence[int]] = {}
        for slot, proposed in zip(slots, drafts, strict=True):
            tokens = checked_ids("drafts", proposed, self.vocab_size)
            for depth in range(1, len(tokens) + 1):
                before[len(repeated) + depth] = tokens[:depth]
            repeated += [slot] * (len(tokens) + 1)
        return repeated, before

    def _seat(self, history: History) -> None:
        slot = heapq.heappop(self._free_slots) if self._free_slots else len(self._slots)
        if slot == len(self._settings):
            self._settings = np.resize(self._settings, 2 * slot + 8)
        request = history.request
        self._settings[slot] = settings_of(
            request.params, history.controls, request.seed, request.choice
        )
        self._histories[slot] = history
        self._slots.append(slot)

    def _slots_of(self, rows: Iterable[SupportsIndex] | None) -> list[int]:
        if rows is None:
            return self._slots
        indices = checked_ids("rows", rows, len(self))
        if len(set(indices)) < len(indices):
            raise InvalidParameterError("rows", "should name no row twice")
        return [self._slots[row] for row in indices]
