"""Structured outputs through llguidance: compile a grammar once, and follow each row through it."""

import functools
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer

from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.grammar.lark import brief, to_lark
from samplepool.sampling.primitives import Bitmask
from samplepool.sampling.results import GrammarFailure

if TYPE_CHECKING:
    from samplepool.sampling.structured import StructuredOutputsParams

_KEPT_UNUSED = 32
_SHARED_FUEL, _OWN_FUEL = 200_000, 5_000_000  # The lexer's work for one mask; 14,000 take 1 ms.
# The whole step waits for a mask. A row may cost this many CPU seconds in masks that are slow.
SLOW_SECONDS, MOST_SLOW_SECONDS = 0.05, 5


class Grammar:
    def __init__(self, tokenizer: LLTokenizer, lark: str) -> None:
        self.mask_bytes = tokenizer.vocab_size // 8
        self._tokenizer, self._lark = tokenizer, lark
        self._end_token_ids = frozenset(tokenizer.eos_tokens)
        for fuel in (_SHARED_FUEL, _OWN_FUEL):
            # A first mask finds dead starts, and warms the lexer for all rows.
            self._start = self._build(fuel)
            self._start.compute_bitmask()
            if not _ran_out(self._start):
                break
        if self._start.is_error():
            raise InvalidParameterError("structured_outputs", _explain(self._start))

    def shared(self) -> LLMatcher:
        """It is quick to make. All these have one lexer, and all fail when it runs out of fuel."""
        return self._start.deep_copy()

    def own(self) -> LLMatcher:
        """It owes nothing to other rows, to drafts or to earlier masks."""
        return self._build(_OWN_FUEL)

    def feed(self, matcher: LLMatcher, token_ids: Sequence[int]) -> LLMatcher:
        """One at a time, so that a replay ends in the state that the first run had."""
        for token in token_ids:
            if not (token in self._end_token_ids and matcher.is_stopped()):
                matcher.consume_token(token)
        return matcher

    def mask_after(self, token_ids: Sequence[int]) -> Bitmask | GrammarFailure:
        """Replayed from the start, for the reference sampler."""
        return self.mask_of(self.feed(self.own(), token_ids))

    def mask_of(self, matcher: LLMatcher) -> Bitmask | GrammarFailure:
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint8, self.mask_bytes)
        return _failure(matcher) if matcher.is_error() else mask

    def follow(self) -> "GrammarState":
        return GrammarState(self)

    def _build(self, fuel: int) -> LLMatcher:
        limits = LLParserLimits(step_lexer_fuel=fuel, verbose_errors=False)
        return LLMatcher(self._tokenizer, self._lark, log_level=0, limits=limits)


class Grammars:
    """Compiles for one tokenizer, on any thread and without the GIL."""

    def __init__(self, definition: str, mask_bits: int, end_token_ids: list[int]) -> None:
        try:
            self._tokenizer = LLTokenizer(definition, mask_bits, end_token_ids)
        except ValueError as error:
            problem = f"cannot work with this tokenizer: {brief(str(error))}"
            raise InvalidParameterError("structured_outputs", problem) from None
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
        return Grammar(self._tokenizer, to_lark(spec))


class GrammarState:
    """One row's place in its grammar. It moves only when asked for a mask."""

    def __init__(self, grammar: Grammar) -> None:
        self.grammar = grammar
        self.watched = False  # Its masks may be slow, so they are made and timed one by one.
        self._matcher: LLMatcher | None = None
        self._consumed = 0
        self._slow_seconds = 0.0

    def at(self, output: Sequence[int], length: int, drafts: Sequence[int]) -> LLMatcher:
        """A matcher that has read `length` tokens of the output, and then the drafts."""
        if length < self._consumed:  # An old snapshot.
            return self.grammar.feed(self.grammar.shared(), [*output[:length], *drafts])
        matcher = self._matcher = self._matcher or self.grammar.shared()
        self.grammar.feed(matcher, output[self._consumed : length])
        self._consumed = length
        # Drafts go to a copy, since not every grammar can roll back.
        return self.grammar.feed(matcher.deep_copy(), drafts) if drafts else matcher

    def careful_mask(
        self, output: Sequence[int], length: int, drafts: Sequence[int]
    ) -> Bitmask | GrammarFailure:
        if self._slow_seconds > MOST_SLOW_SECONDS and not drafts:
            return GrammarFailure(f"the grammar is too slow: over {MOST_SLOW_SECONDS} s of delays")
        started = time.thread_time()
        mask = self.grammar.mask_of(matcher := self.at(output, length, drafts))
        if _ran_out(matcher):
            self._matcher, self._consumed = self.grammar.own(), 0
            mask = self.grammar.mask_of(self.at(output, length, drafts))
        seconds = time.thread_time() - started
        self.watched = seconds > SLOW_SECONDS
        self._slow_seconds += seconds * self.watched
        return mask


Place = tuple[GrammarState, Sequence[int], int, Sequence[int]]  # The arguments of `at`.

_FILLING = threading.Lock()  # A matcher serves one thread at a time.


def fill_masks(places: Sequence[Place]) -> list[Bitmask | GrammarFailure]:
    """Every place's mask. All the ordinary ones come from one call, which runs without the GIL."""
    masks = np.zeros((len(places), places[0][0].grammar.mask_bytes // 4), np.uint32).view(np.uint8)
    with _FILLING:
        matchers = [(GrammarState.at(*x), at) for at, x in enumerate(places) if not x[0].watched]
        # The executor would take a finished matcher for an error.
        live = [(matcher, at) for matcher, at in matchers if not matcher.is_stopped()]
        started = time.perf_counter()
        if live:
            _executor().unsafe_compute_mask_ptr(live, masks.ctypes.data, masks.shape[1], len(masks))
        was_slow = time.perf_counter() - started > SLOW_SECONDS
        done = {at for matcher, at in live if not matcher.is_error()}
        for at in done if was_slow else ():
            places[at][0].watched = True
        return [
            masks[at] if at in done else GrammarState.careful_mask(*place)
            for at, place in enumerate(places)
        ]


@functools.cache
def _executor() -> LLExecutor:
    return LLExecutor()


def _ran_out(matcher: LLMatcher) -> bool:
    return matcher.get_error().startswith("lexer error")


def _failure(matcher: LLMatcher) -> GrammarFailure:
    return GrammarFailure(f"the grammar failed: {_explain(matcher)}")


def _explain(matcher: LLMatcher) -> str:
    error = matcher.get_error()
    return "no token can satisfy it" if error.startswith("NoExtension") else brief(error)
