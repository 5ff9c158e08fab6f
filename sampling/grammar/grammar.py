"""Structured outputs through llguidance: compile a grammar once, and follow each row through it."""

import functools
import re
import threading
import time
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer

from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.grammar.answers import AnswerSpec
from samplepool.sampling.grammar.calls import answer_to_lark
from samplepool.sampling.grammar.lark import brief, to_lark
from samplepool.sampling.grammar.reasoning import Phase, ReasoningGate, TokenBytes
from samplepool.sampling.grammar.tokens import find_text_tokens
from samplepool.sampling.primitives import Bitmask
from samplepool.sampling.results import GrammarFailure

if TYPE_CHECKING:
    from samplepool.sampling.structured import StructuredOutputsParams

_KEPT_UNUSED = 32  # The most recent grammars stay compiled even when no row uses them.
# Fuel is llguidance's limit on the lexer's work for one mask. 14,000 units take about 1 ms.
_SHARED_FUEL = 200_000
_OWN_FUEL = 5_000_000
# A mask that takes longer than SLOW_SECONDS of CPU time counts against its row and its request.
# An ambiguous grammar would otherwise hold its rows for hours, and llguidance counts no such work.
SLOW_SECONDS = 0.05
MOST_SLOW_SECONDS = 5
MOST_SLOW_SECONDS_A_REQUEST = 30
# To make masks in parallel takes a copy of the matcher for each, and that grows with the output.
_MOST_PARALLEL_DRAFTS = 16
# llguidance spells a special token as a stray byte and its id in brackets.
_REFUSED = re.compile(r'token (?:"\ufffd\[(\d+)\]"|(".*")) doesn\'t satisfy the grammar', re.DOTALL)


@dataclass
class SlowMasks:
    """The CPU time that slow masks have taken. The rows of a request share one."""

    seconds: float = 0.0


class Grammar:
    """A compiled grammar, which any number of rows can follow.

    With a `gate`, it applies only to what follows the reasoning.

    Raises:
        InvalidParameterError: If it does not compile, or no token can start it.
    """

    def __init__(
        self, tokenizer: LLTokenizer, lark: str, gate: ReasoningGate | None = None
    ) -> None:
        self.mask_bytes = tokenizer.vocab_size // 8
        # If set, reading a token lets go of the GIL, at the price of a trip to another thread.
        self.is_slow = False
        self._tokenizer = tokenizer
        self._lark = lark
        self._gate = gate
        self._by_request: WeakValueDictionary[Hashable, SlowMasks] = WeakValueDictionary()
        self._end_token_ids = frozenset(tokenizer.eos_tokens)
        for fuel in (_SHARED_FUEL, _OWN_FUEL):
            # The first mask shows whether any token can start, and warms the lexer for all rows.
            self._start = self._build(fuel)
            self._start.compute_bitmask()
            if not _ran_out(self._start):
                break
        if self._start.is_error():
            raise InvalidParameterError("structured_outputs", _explain(self._start))

    def shared(self) -> LLMatcher:
        """A cheap new matcher. These share a lexer, and fail together if it runs out of fuel."""
        return self._start.deep_copy()

    def own(self) -> LLMatcher:
        """A new matcher with its own lexer, which no other row, draft or earlier mask has used."""
        return self._build(_OWN_FUEL)

    def feed(self, matcher: LLMatcher, token_ids: Sequence[int]) -> LLMatcher:
        """Advance `matcher` a token at a time, so that a replay ends in the first run's state."""
        for token in token_ids:
            if token in self._end_token_ids and matcher.is_stopped():
                continue
            if self.is_slow:
                # llguidance keeps the GIL unless it is given two matchers.
                pair = [(matcher, token), (self._spare.deep_copy(), token)]
                _own_executor().consume_token_par(pair)
            else:
                matcher.consume_token(token)
        return matcher

    def mask_after(self, token_ids: Sequence[int]) -> Bitmask | GrammarFailure:
        """The mask after replaying `token_ids` from the start, for the reference sampler."""
        gate = self._gate
        if gate is None:
            return self.mask_of(self.feed(self.own(), token_ids))
        phase = gate.advance(gate.start, token_ids)
        answer = token_ids[phase.answer_from :]
        return gate.mask(phase, lambda: self.mask_of(self.feed(self.own(), answer)))

    def mask_of(self, matcher: LLMatcher) -> Bitmask | GrammarFailure:
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint8, self.mask_bytes)
        return _failure(matcher) if matcher.is_error() else mask

    def follow(self, request: Hashable) -> "GrammarState":
        """A new row's state. Rows that give an equal `request` share a budget for slow masks."""
        slow_masks = self._by_request.setdefault(request, SlowMasks())
        if self._gate:
            return GatedState(self, slow_masks, self._gate)
        return GrammarState(self, slow_masks)

    @functools.cached_property
    def _spare(self) -> LLMatcher:
        return LLMatcher(self._tokenizer, 'start: ""', log_level=0)

    def _build(self, fuel: int) -> LLMatcher:
        limits = LLParserLimits(step_lexer_fuel=fuel, verbose_errors=False)
        return LLMatcher(self._tokenizer, self._lark, log_level=0, limits=limits)


class Grammars:
    """Compiles and caches grammars for one tokenizer, on any thread and without the GIL.

    Raises:
        InvalidParameterError: If llguidance cannot use the tokenizer, or cannot compile a grammar.
    """

    def __init__(self, definition: str, mask_bits: int, end_token_ids: list[int]) -> None:
        try:
            self._tokenizer = LLTokenizer(definition, mask_bits, end_token_ids)
            self._text_tokens = find_text_tokens(definition, end_token_ids)
            self._text_tokenizer = self._tokenizer
            if self._text_tokens:
                as_text = self._text_tokens.definition
                self._text_tokenizer = LLTokenizer(as_text, mask_bits, end_token_ids)
        except ValueError as error:
            problem = f"cannot work with this tokenizer: {brief(str(error))}"
            raise InvalidParameterError("structured_outputs", problem) from None
        self._mask_bits = mask_bits
        self._end_token_ids = end_token_ids
        self._in_use: WeakValueDictionary[str, Grammar] = WeakValueDictionary()
        self._recent: deque[Grammar] = deque(maxlen=_KEPT_UNUSED)

    @functools.cached_property
    def _token_bytes(self) -> TokenBytes:
        """It decodes the whole vocabulary, which only a grammar with reasoning needs."""
        tokens = [self._tokenizer.decode_bytes([token]) for token in range(self._mask_bits)]
        return TokenBytes(tokens, self._end_token_ids)

    def compile(self, spec: "StructuredOutputsParams") -> Grammar:
        """The grammar for `spec`, from the cache if it is there."""
        key = spec.model_dump_json()
        grammar = self._in_use.get(key)
        if grammar is None:
            grammar = self._in_use.setdefault(key, self.build(spec))
            self._recent.append(grammar)
        return grammar

    def build(self, spec: "StructuredOutputsParams") -> Grammar:
        """Compile `spec` without the cache."""
        gate = None
        if isinstance(spec, AnswerSpec):
            lark = answer_to_lark(spec)
            may_name_tokens = bool(spec.marker_ids or (spec.content and spec.content.grammar))
            if spec.reasoning:
                gate = ReasoningGate(spec.reasoning, self._token_bytes, spec.constrains_answer)
        else:
            lark = to_lark(spec)
            may_name_tokens = bool(spec.grammar)
        # `start: /.*/ </think> answer` relies on the regex not to match the token that it names.
        if may_name_tokens and self._text_tokens and self._text_tokens.are_named_in(lark):
            return Grammar(self._tokenizer, lark, gate)
        return Grammar(self._text_tokenizer, lark, gate)


class _Drafted(NamedTuple):
    """A matcher that has read `length` tokens of the output, and then `drafts`."""

    matcher: LLMatcher
    length: int
    drafts: Sequence[int]

    def leads_to(self, length: int, drafts: Sequence[int]) -> bool:
        return length == self.length and drafts[: len(self.drafts)] == self.drafts


class GrammarState:
    """One row's place in its grammar. It moves only when asked for a mask.

    The grammar reads the output from the token `start` on.
    """

    def __init__(self, grammar: Grammar, of_request: SlowMasks, start: int = 0) -> None:
        self.start = start
        self.grammar = grammar
        self.timed = False  # Set when its masks may be slow: they are then timed one by one.
        self._matcher: LLMatcher | None = None
        self._consumed = start
        self._drafted: _Drafted | None = None  # The last position that was asked for after drafts.
        self._slow_seconds = 0.0
        self._of_request = of_request

    def at(self, output: Sequence[int], length: int, drafts: Sequence[int]) -> LLMatcher:
        """A matcher that has read `length` tokens of the output, and then the drafts.

        The next call may move it on. So a row's positions, asked in order, read each draft once.
        """
        last = self._drafted
        self._drafted = None
        if not drafts:
            return self._after_output(output, length)
        if last is None or not last.leads_to(length, drafts):
            # Drafts go to a copy, since not every grammar can roll back.
            last = _Drafted(self._after_output(output, length).deep_copy(), length, drafts=())
        matcher = self.grammar.feed(last.matcher, drafts[len(last.drafts) :])
        self._drafted = _Drafted(matcher, length, drafts)
        return matcher

    def _after_output(self, output: Sequence[int], length: int) -> LLMatcher:
        if length < self._consumed:  # A snapshot from before the last mask needs a replay.
            return self.grammar.feed(self.grammar.shared(), output[self.start : length])
        self._matcher = self._matcher or self.grammar.shared()
        matcher = self.grammar.feed(self._matcher, output[self._consumed : length])
        self._consumed = length
        return matcher

    def timed_mask(
        self, output: Sequence[int], length: int, drafts: Sequence[int]
    ) -> Bitmask | GrammarFailure:
        """Make and time one mask. If the shared lexer runs out of fuel, change to an own one."""
        if self._slow_seconds > MOST_SLOW_SECONDS and not drafts:
            return GrammarFailure(f"the grammar is too slow: over {MOST_SLOW_SECONDS} s of delays")
        if self._of_request.seconds > MOST_SLOW_SECONDS_A_REQUEST and not drafts:
            delays = f"over {MOST_SLOW_SECONDS_A_REQUEST} s of delays for the request's choices"
            return GrammarFailure(f"the grammar is too slow: {delays}")
        started = time.thread_time()
        matcher = self.at(output, length, drafts)
        mask = self.grammar.mask_of(matcher)
        if _ran_out(matcher):
            self._matcher = self.grammar.own()
            self._consumed = self.start
            self._drafted = None
            mask = self.grammar.mask_of(self.at(output, length, drafts))
        seconds = time.thread_time() - started
        self.timed = seconds > SLOW_SECONDS
        if self.timed:
            self._slow_seconds += seconds
            self._of_request.seconds += seconds
        return mask


class GatedState(GrammarState):
    """One row's place in its reasoning, and after that in its grammar."""

    def __init__(self, grammar: Grammar, of_request: SlowMasks, gate: ReasoningGate) -> None:
        super().__init__(grammar, of_request)
        self.timed = True  # Its masks are not simply a matcher's, so they are made one by one.
        self._gate = gate
        self._phase = gate.start  # After the output that is confirmed.
        self._drafted_phase: tuple[int, Sequence[int], Phase] | None = None
        self._answer = GrammarState(grammar, of_request)

    def timed_mask(
        self, output: Sequence[int], length: int, drafts: Sequence[int]
    ) -> Bitmask | GrammarFailure:
        phase = self._phase_at(output, length, drafts)
        start = phase.answer_from

        def answer_mask() -> Bitmask | GrammarFailure:
            if self._answer.start != start:
                self._answer = GrammarState(self.grammar, self._of_request, start)
            own_drafts = drafts[max(start - length, 0) :]
            return self._answer.timed_mask(output, max(length, start), own_drafts)

        return self._gate.mask(phase, answer_mask)

    def _phase_at(self, output: Sequence[int], length: int, drafts: Sequence[int]) -> Phase:
        gate = self._gate
        if length < self._phase.length:  # A snapshot from before the last mask needs a replay.
            self._phase = gate.start
        if self._phase.stage != "answer":
            self._phase = gate.advance(self._phase, output[self._phase.length : length])
        phase = self._phase
        unread = drafts
        if self._drafted_phase:
            last_length, last_drafts, last_phase = self._drafted_phase
            if last_length == length and drafts[: len(last_drafts)] == last_drafts:
                phase = last_phase
                unread = drafts[len(last_drafts) :]
        phase = gate.advance(phase, unread)
        self._drafted_phase = (length, drafts, phase)
        return phase


# A row's state, with the output, length and drafts that `GrammarState.at` takes.
GrammarPosition = tuple[GrammarState, Sequence[int], int, Sequence[int]]

_FILLING = threading.Lock()  # A matcher serves one thread at a time.
_THREAD = threading.local()


def fill_masks(positions: Sequence[GrammarPosition]) -> Iterator[Bitmask | GrammarFailure]:
    """The mask at each position, one by one, so that the caller can stop after any.

    A grammar's rows share a lexer, so only one thread at a time may do this for one grammar.
    """
    for state, output, length, drafts in positions:
        yield state.timed_mask(output, length, drafts)


def fill_masks_at_once(positions: Sequence[GrammarPosition]) -> list[Bitmask | GrammarFailure]:
    """The mask at each position, however long that takes.

    One call to llguidance makes most of them in parallel, without the GIL. Those of rows that are
    slow, finished, in error or after many drafts are made one by one.
    """
    states = [position[0] for position in positions]
    words = states[0].grammar.mask_bytes // 4
    masks = np.zeros((len(positions), words), np.uint32).view(np.uint8)
    with _FILLING:
        matchers = []
        for index, (state, output, length, drafts) in enumerate(positions):
            if not state.timed and len(drafts) <= _MOST_PARALLEL_DRAFTS:
                matcher = state.at(output, length, drafts)
                matchers.append((matcher.deep_copy() if drafts else matcher, index))
        # The executor would take a finished matcher for an error.
        live = [(matcher, index) for matcher, index in matchers if not matcher.is_stopped()]
        started = time.perf_counter()
        if live:
            _executor().unsafe_compute_mask_ptr(live, masks.ctypes.data, masks.shape[1], len(masks))
        was_slow = time.perf_counter() - started > SLOW_SECONDS
        done = {index for matcher, index in live if not matcher.is_error()}
        if was_slow:  # Any of them may be the cause.
            for index in done:
                states[index].timed = True
        return [
            masks[index] if index in done else state.timed_mask(output, length, drafts)
            for index, (state, output, length, drafts) in enumerate(positions)
        ]


@functools.cache
def _executor() -> LLExecutor:
    return LLExecutor()


def _own_executor() -> LLExecutor:
    """One for the calling thread, whose priority it inherits."""
    if not hasattr(_THREAD, "executor"):
        _THREAD.executor = LLExecutor(1)
    executor: LLExecutor = _THREAD.executor
    return executor


def _ran_out(matcher: LLMatcher) -> bool:
    return matcher.get_error().startswith("lexer error")


def _failure(matcher: LLMatcher) -> GrammarFailure:
    return GrammarFailure(f"the grammar failed: {_explain(matcher)}")


def _explain(matcher: LLMatcher) -> str:
    error = matcher.get_error()
    if error.startswith("NoExtension"):
        return "no token can satisfy it"
    # Only a token that was not drawn, such as a forced one, can cause these two.
    if error.startswith("parser stopped in consume_token"):
        return "it was complete, and does not allow the token that came next"
    if refused := _REFUSED.search(error):
        return f"it does not allow the earlier token {brief(refused[1] or refused[2])}"
    return brief(error)
