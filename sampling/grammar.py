"""Structured outputs through llguidance: compile a grammar once, and follow each row through it."""

import functools
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer

from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.lark import brief, to_lark
from samplepool.sampling.results import GrammarFailure
from samplepool.sampling.vocabulary import Bitmask

if TYPE_CHECKING:
    from samplepool.sampling.structured import StructuredOutputsParams

_KEPT_UNUSED = 32


@dataclass(frozen=True, eq=False)
class Grammar:
    start: LLMatcher  # Only ever copied.
    mask_bytes: int
    end_token_ids: frozenset[int]

    def after(self, token_ids: Sequence[int]) -> LLMatcher:
        return self.feed(self.start.deep_copy(), token_ids)

    def feed(self, matcher: LLMatcher, token_ids: Sequence[int]) -> LLMatcher:
        """One at a time, so that a replay ends in the state that the first run had."""
        for token in token_ids:
            if not (token in self.end_token_ids and matcher.is_stopped()):
                matcher.consume_token(token)
        return matcher

    def follow(self) -> "GrammarState":
        return GrammarState(self)


class Grammars:
    """Compiles for one tokenizer, on any thread and without the GIL."""

    def __init__(self, definition: str, mask_bits: int, end_token_ids: list[int]) -> None:
        try:
            self._tokenizer = LLTokenizer(definition, mask_bits, end_token_ids)
        except ValueError as error:
            problem = f"cannot work with this tokenizer: {brief(str(error))}"
            raise InvalidParameterError("structured_outputs", problem) from None
        self._end_token_ids = frozenset(end_token_ids)
        self._in_use: WeakValueDictionary[str, Grammar] = WeakValueDictionary()
        self._recent: deque[Grammar] = deque(maxlen=_KEPT_UNUSED)

    def compile(self, spec: "StructuredOutputsParams") -> Grammar:
        key = spec.model_dump_json()
        grammar = self._in_use.get(key)
        if grammar is None:
            grammar = self._in_use.setdefault(key, self.build(spec))
            self._recent.append(grammar)
        return grammar

    def build(self, spec: "StructuredOutputsParams") -> Grammar:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, to_lark(spec), log_level=0, limits=limits)
        matcher.compute_bitmask()  # It finds dead starts, and warms the lexer for all rows.
        if matcher.is_error():
            raise InvalidParameterError("structured_outputs", _explain(matcher))
        return Grammar(matcher, self._tokenizer.vocab_size // 8, self._end_token_ids)


class GrammarState:
    """One row's place in its grammar. It moves only when asked for a mask."""

    def __init__(self, grammar: Grammar) -> None:
        self.grammar = grammar
        self._matcher: LLMatcher | None = None
        self._consumed = 0

    def at(self, output: Sequence[int], length: int, drafts: Sequence[int]) -> LLMatcher:
        """A matcher that has read `length` tokens of the output, and then the drafts."""
        if length < self._consumed:  # An old snapshot.
            return self.grammar.after([*output[:length], *drafts])
        matcher = self._matcher = self._matcher or self.grammar.after(())
        self.grammar.feed(matcher, output[self._consumed : length])
        self._consumed = length
        # Drafts go to a copy, since not every grammar can roll back.
        return self.grammar.feed(matcher.deep_copy(), drafts) if drafts else matcher

    @staticmethod
    def failure_of(matcher: LLMatcher) -> GrammarFailure | None:
        if not matcher.is_error():
            return None
        return GrammarFailure(f"the grammar failed: {_explain(matcher)}")


Place = tuple[GrammarState, Sequence[int], int, Sequence[int]]  # The arguments of `at`.

_FILLING = threading.Lock()  # A matcher serves one thread at a time.


def fill_masks(places: Sequence[Place]) -> list[Bitmask | GrammarFailure]:
    """Every place's mask, from one call that runs without the GIL."""
    masks = np.zeros((len(places), places[0][0].grammar.mask_bytes // 4), np.uint32).view(np.uint8)
    with _FILLING:
        matchers = [GrammarState.at(*place) for place in places]
        live = []
        for index, matcher in enumerate(matchers):
            if matcher.is_stopped():  # The executor would take that for an error.
                masks[index] = np.frombuffer(matcher.compute_bitmask(), np.uint8, masks.shape[1])
            else:
                live.append((matcher, index))
        if live:
            _executor().unsafe_compute_mask_ptr(live, masks.ctypes.data, masks.shape[1], len(masks))
        return [
            GrammarState.failure_of(matcher) or mask
            for matcher, mask in zip(matchers, masks, strict=True)
        ]


@functools.cache
def _executor() -> LLExecutor:
    return LLExecutor()


def _explain(matcher: LLMatcher) -> str:
    error = matcher.get_error()
    return "no token can satisfy it" if error.startswith("NoExtension") else brief(error)
