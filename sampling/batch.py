"""The batch: each row's parameters, seed and history, in a slot that the row keeps."""

import heapq
from array import array
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import replace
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
    """The rows to sample, with their parameters and their tokens so far.

    A row keeps one slot for as long as it is in the batch. `merge` and `filter` change only the map
    from rows to slots, so a sampler's state for a slot stays valid.

    Args:
        vocab_size: The width of the logits.
        eos_token_ids: The model's end tokens, which `min_tokens` holds back.
        token_limit: Ids from here on only pad the output layer. By default there are none.

    Raises:
        InvalidParameterError: From any method, for an id or a row that is out of range, or for
            parameters that this vocabulary cannot serve.
    """

    def __init__(
        self, vocab_size: int, eos_token_ids: Iterable[int] = (), token_limit: int | None = None
    ) -> None:
        if not 0 < vocab_size <= MAX_VOCAB_SIZE:
            raise InvalidParameterError("vocab_size", f"should be 1 to {MAX_VOCAB_SIZE}")
        self.eos_token_ids = frozenset(checked_ids("eos_token_ids", eos_token_ids, vocab_size))
        self._vocabulary = Vocabulary(vocab_size, token_limit or vocab_size, self.eos_token_ids)
        self._plugins = Plugins()
        # The last parameters that `add` saw, and their controls.
        self._prepared: tuple[SamplingParams, Controls] | None = None
        self._slots: list[int] = []  # By row.
        self._histories: dict[int, History] = {}  # By slot.
        self._settings = np.zeros(0, SETTINGS)  # By slot.
        self._free_slots: list[int] = []

    @classmethod
    def over(cls, vocabulary: Vocabulary, plugins: Plugins) -> Self:
        """An empty batch for a vocabulary that has been described already."""
        batch = cls(vocabulary.size, vocabulary.end_token_ids)
        batch._vocabulary = vocabulary
        batch._plugins = plugins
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
        """A batch with a row for each request.

        Bad words and structured outputs need `tokenizer`, one of transformers'. `logits_processors`
        and `observers` map the names that requests may use to functions.
        """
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
        # A pool makes it a part of the grammar, so a shard's own requests need not have the field.
        if getattr(request.params, "thinking_token_budget", None) is not None:
            raise InvalidParameterError("thinking_token_budget", "needs a pool")
        # A request's choices join one after another, and a long allow-list is slow to prepare.
        if self._prepared is None or self._prepared[0] is not request.params:
            controls = Controls(request.params, self._vocabulary, self._plugins)
            self._prepared = request.params, controls
        controls = self._prepared[1]
        prompt = checked_ids("prompt_token_ids", request.prompt_token_ids, self.vocab_size)
        output = checked_ids("output_token_ids", request.output_token_ids, self.vocab_size)
        forced = checked_ids("forced_token_ids", request.forced_token_ids, self.vocab_size)
        spec = request.params.structured_outputs
        grammar = None
        if spec:
            grammar = self._vocabulary.grammars.compile(spec).follow(_identity(request, prompt))
        history = History(
            request=request,
            controls=controls,
            prompt=tuple(prompt),
            output=output,
            forced=tuple(forced),
            grammar=grammar,
        )
        self._add_row(history)

    def merge(self, other: "SamplingBatch") -> None:
        """Append copies of `other`'s rows."""
        for name in ("vocab_size", "token_limit", "eos_token_ids"):
            if getattr(other, name) != getattr(self, name):
                raise InvalidParameterError(name, "differs between the batches to merge")
        histories = [other.history(row) for row in range(len(other))]  # `other` may be `self`.
        for history in histories:
            grammar = None
            if history.grammar:
                grammar = history.grammar.grammar.follow(_identity(history.request, history.prompt))
            self._add_row(replace(history, output=list(history.output), grammar=grammar))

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
        """Freeze the next position of each of `rows`, by default of every row, for a sampler.

        `drafts` has a list of speculated tokens for each of those rows. A row gets one more
        position, and so one more row of logits, after each of its drafts.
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
        return Snapshot(
            batch=self,
            slots=index,
            positions=positions,
            settings=settings,
            histories=histories,
            needs=needs,
            drafts=before,
        )

    def _with_drafts(
        self, slots: list[int], drafts: Sequence[Iterable[SupportsIndex]]
    ) -> tuple[list[int], dict[int, Sequence[int]]]:
        """The slot of each row of logits, and the draft tokens before those that have any."""
        if len(drafts) != len(slots):
            raise InvalidParameterError("drafts", f"got {len(drafts)} lists for {len(slots)} rows")
        repeated: list[int] = []
        before: dict[int, Sequence[int]] = {}
        for slot, proposed in zip(slots, drafts, strict=True):
            # A slice of a view copies nothing, so a long list costs no more than its length.
            tokens = memoryview(array("i", checked_ids("drafts", proposed, self.vocab_size)))
            for depth in range(1, len(tokens) + 1):
                before[len(repeated) + depth] = tokens[:depth]
            repeated += [slot] * (len(tokens) + 1)
        return repeated, before

    def _add_row(self, history: History) -> None:
        """Append a row in the lowest free slot."""
        slot = heapq.heappop(self._free_slots) if self._free_slots else len(self._slots)
        if slot == len(self._settings):
            self._settings = np.resize(self._settings, 2 * slot + 8)
        request = history.request
        self._settings[slot] = settings_of(
            request.params, history.controls, request.seed, request.choice, bool(history.forced)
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


def _identity(request: SamplingRequest, prompt: Sequence[int]) -> tuple[int, int]:
    """What the choices of one request have in common, and other requests do not."""
    return request.seed, hash(tuple(prompt))
