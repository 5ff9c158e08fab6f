"""Let a model reason freely before its grammar applies, and end the reasoning at its budget.

Where a row stands is a function of its output alone. So the batch, drafts and a move to another
replica change nothing. Markers are sought in the tokens' bytes, as the pool seeks them in the text.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.grammar.answers import ReasoningRules
from samplepool.sampling.primitives import Bitmask
from samplepool.sampling.results import GrammarFailure

_LINE_BREAKS = b"\r\n"
_MOST_GAP_BYTES = 2  # Templates put up to a blank line between the reasoning and the answer.


class Phase(NamedTuple):
    """Where an output of `length` tokens stands. "undecided" may yet turn into either other."""

    stage: Literal["undecided", "reasoning", "answer"]
    length: int = 0
    partial: bytes = b""  # The start of the marker that would end this stage.
    used: int = 0  # Of the budget.
    answer_from: int = 0  # The first token that the answer's grammar reads.
    gap: int | None = None  # The line breaks since the reasoning was closed, once it has been.


class TokenBytes:
    """A vocabulary's tokens as bytes, where a special token has those of its name."""

    def __init__(self, tokens: Sequence[bytes], end_token_ids: Collection[int]) -> None:
        self.tokens = tokens
        self.end_token_ids = list(end_token_ids)
        self.overshooting = functools.cache(self._find_overshooting)
        self.spelling = functools.cache(self._spell)
        self.continuations = functools.cache(self._find_continuations)
        self.line_breaks = [i for i, raw in enumerate(tokens) if raw and not raw.strip(b"\r\n")]

    def _spell(self, marker: bytes) -> dict[bytes, int]:
        """The marker in its longest tokens, each under the part of the marker before it."""
        # Of two tokens with the same bytes the later wins: byte fallback's come first.
        parts = {raw: token for token, raw in enumerate(self.tokens) if raw and raw in marker}
        spelling = {}
        done = b""
        while done != marker:
            fitting = [raw for raw in parts if marker.startswith(done + raw)]
            if not fitting:
                problem = f"the tokenizer cannot spell {marker.decode()!r}"
                raise InvalidParameterError("structured_outputs", problem)
            longest = max(fitting, key=len)
            spelling[done] = parts[longest]
            done += longest
        return spelling

    def _find_continuations(self, marker: bytes) -> dict[bytes, list[int]]:
        """Under each start of the marker, the tokens that go on with it.

        The one that finishes it may bring line breaks along. A marker with a token of its own has
        no other spelling.
        """
        spelling = self.spelling(marker)
        if len(spelling) == 1:
            return {b"": [spelling[b""]]}
        found: dict[bytes, list[int]] = {marker[:end]: [] for end in range(len(marker))}
        for token, raw in enumerate(self.tokens):
            if (part := raw.rstrip(_LINE_BREAKS)) and part in marker:
                for done, tokens in found.items():
                    if marker.startswith(done + raw) or done + part == marker:
                        tokens.append(token)
        return found

    def _find_overshooting(self, marker: bytes, partial: bytes) -> list[int]:
        """The tokens that would finish the marker and go on, past the grammar, into the answer."""
        last = marker[-1]
        return [
            token
            for token, raw in enumerate(self.tokens)
            if last in raw and (partial + raw).partition(marker)[2].strip(_LINE_BREAKS)
        ]


class ReasoningGate:
    """It holds no state of a row, so a grammar's rows share it."""

    def __init__(self, rules: ReasoningRules, vocabulary: TokenBytes, has_grammar: bool) -> None:
        self.start = Phase("reasoning" if rules.is_open else "undecided")
        self._vocabulary = vocabulary
        self._opening = rules.opening.encode()
        self._closing = rules.closing.encode()
        self._budget = rules.budget
        self._line_break_at = None  # The budget's last token is a line break, even if it is 0.
        if rules.closes_on_new_line and rules.budget is not None:
            self._budget = max(rules.budget, 1)
            self._line_break_at = self._budget - 1
            self._line_break = vocabulary.spelling(b"\n")[b""]
        self._has_grammar = has_grammar
        self._opening_tokens = vocabulary.continuations(self._opening)
        self._closing_tokens = vocabulary.spelling(self._closing)
        self._anything = ~self._only(())
        self._while_reasoning: dict[bytes, Bitmask] = {}
        self._free_mask(b"")  # It reads the whole vocabulary, which no step should wait for.

    def advance(self, phase: Phase, token_ids: Iterable[int]) -> Phase:
        for token in token_ids:
            if phase.stage == "answer":
                break
            step = self._reason if phase.stage == "reasoning" else self._decide
            phase = step(phase._replace(length=phase.length + 1), self._vocabulary.tokens[token])
        return phase

    def mask(
        self, phase: Phase, answer_mask: Callable[[], Bitmask | GrammarFailure]
    ) -> Bitmask | GrammarFailure:
        """`answer_mask` is the grammar's, after the tokens from `phase.answer_from` on."""
        if phase.stage == "reasoning":
            if phase.used == self._line_break_at:
                return self._only([self._line_break])
            if self._budget is None or phase.used < self._budget:
                return self._free_mask(phase.partial)
            closing = self._closing_tokens
            return self._only([closing.get(phase.partial, closing[b""])])
        if not self._has_grammar:
            return self._anything
        mask = answer_mask()
        others = self._beside_the_answer(phase) if phase.stage == "undecided" else []
        if not others:
            return mask
        return self._only(others) if isinstance(mask, GrammarFailure) else mask | self._only(others)

    def _reason(self, phase: Phase, raw: bytes) -> Phase:
        _, closing, rest = (phase.partial + raw).partition(self._closing)
        if not closing:
            partial = _start_of(self._closing, phase.partial + raw)
            return phase._replace(partial=partial, used=phase.used + 1)
        closed = phase._replace(stage="undecided", partial=b"", gap=0, answer_from=phase.length)
        return self._decide(closed, rest)

    def _decide(self, phase: Phase, raw: bytes) -> Phase:
        text = (phase.partial + raw).lstrip(_LINE_BREAKS)
        if text.startswith(self._opening):
            rest = text.removeprefix(self._opening)
            return phase._replace(stage="reasoning", partial=_start_of(self._closing, rest))
        if not self._opening.startswith(text):
            return phase._replace(stage="answer")
        if not text and phase.gap is not None:
            return phase._replace(gap=phase.gap + len(raw), answer_from=phase.length)
        return phase._replace(partial=text)

    def _beside_the_answer(self, phase: Phase) -> list[int]:
        """The tokens that may come instead of the answer's first ones."""
        if phase.gap is None:
            return self._opening_tokens.get(phase.partial, [])
        room = 0 if phase.partial else _MOST_GAP_BYTES - phase.gap
        tokens = self._vocabulary.tokens
        return [token for token in self._vocabulary.line_breaks if len(tokens[token]) <= room]

    def _free_mask(self, partial: bytes) -> Bitmask:
        """Before a grammar, reasoning may not end the output or run into the answer."""
        if not self._has_grammar:
            return self._anything
        if partial not in self._while_reasoning:
            overshooting = self._vocabulary.overshooting(self._closing, partial)
            banned = [*self._vocabulary.end_token_ids, *overshooting]
            self._while_reasoning[partial] = ~self._only(banned)
        return self._while_reasoning[partial]

    def _only(self, token_ids: Sequence[int]) -> Bitmask:
        mask = np.zeros(len(self._vocabulary.tokens) // 8, np.uint8)
        for token in token_ids:
            mask[token >> 3] |= 1 << (token & 7)
        return mask


def _start_of(marker: bytes, text: bytes) -> bytes:
    """The longest end of `text` that `marker` begins with."""
    start = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return text[start:] if start >= 0 else b""
