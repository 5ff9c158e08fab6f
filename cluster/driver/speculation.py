"""Prompt lookup: guess that what followed a row's last few tokens before will follow again.

A guess never changes an output. The noise depends only on the position, so a draft is kept exactly
when it is the token that would have been drawn anyway.
"""

import sys
from collections.abc import Sequence
from typing import NamedTuple


class PromptLookup(NamedTuple):
    max_drafts: int
    shortest_match: int  # In tokens, as is the longest.
    longest_match: int


class Drafter:
    """Proposes drafts for one row."""

    def __init__(self, lookup: PromptLookup) -> None:
        self._lookup = lookup
        self._num_drafts = min(2, lookup.max_drafts)
        self._text = ""  # A character for each token, since str.rfind is a fast search.
        self._proposal: list[int] = []

    def propose(self, tokens: Sequence[int]) -> list[int]:
        if len(tokens) > len(self._text):
            new_tokens = tokens[len(self._text) :]
            self._text += "".join(chr(token % sys.maxunicode) for token in new_tokens)
            self._proposal = self._continuation(tokens)
        return self._proposal

    def learn(self, drafted: int, accepted: int) -> None:
        """A refused draft is wasted work, so guess further only while guesses hold."""
        num_drafts = 2 * self._num_drafts if accepted == drafted else accepted + 1
        self._num_drafts = min(num_drafts, self._lookup.max_drafts)

    def _continuation(self, tokens: Sequence[int]) -> list[int]:
        """What followed the latest earlier copy of the longest ending that has one."""
        text = self._text
        start = None
        for length in range(self._lookup.shortest_match, self._lookup.longest_match + 1):
            found = text.rfind(text[-length:], 0, len(text) - 1)
            if found < 0:
                break
            start = found + length
        if start is None:
            return []
        # A match close to the end is a cycle, which is expected to go round again.
        return [tokens[start + step % (len(tokens) - start)] for step in range(self._num_drafts)]
