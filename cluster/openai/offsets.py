"""Where each token starts in a completion's text, for `text_offset` in OpenAI's logprobs."""

import sys
from collections import deque
from collections.abc import Sequence

from samplepool.cluster.model.pieces import Pieces
from samplepool.cluster.requests.text import Detokenizer, PromptEnd


class TextOffsets:
    """Finds offsets, in characters from `start`, as a stream's text and tokens arrive.

    A token's offset is that of the character which holds its first byte. It is the end of the
    text for a token that comes after a stop. `detokenizer` has to be a new one, set up like the
    one that made the text.
    """

    def __init__(self, detokenizer: Detokenizer, start: int) -> None:
        self._detokenizer = detokenizer
        self._start = start
        self._bytes = 0  # Of all tokens so far.
        self._decoded = 0  # Characters that the detokenizer has given.
        self._received = 0  # Characters of the stream's text, which may lag behind its tokens.
        self._unplaced: deque[tuple[int, int]] = deque()  # Each token's first byte and its size.
        self._placed: deque[int] = deque()  # Offsets, until the text has reached them.

    @property
    def end(self) -> int:
        """The offset just past the text so far."""
        return self._start + self._received

    def add(self, text: str, token_ids: Sequence[int], is_last: bool) -> list[int]:
        """The offsets that have become certain."""
        self._received += len(text)
        for token_id in token_ids:
            size = len(self._detokenizer.push(token_id))
            self._unplaced.append((self._bytes, size))
            self._bytes += size
            self._place_tokens()
        if is_last:
            self._detokenizer.end_run()
            self._place_tokens()
            self._placed += [self._received] * len(self._unplaced)
        offsets = []
        while self._placed and (is_last or self._placed[0] <= self._received):
            offsets.append(self._start + min(self._placed.popleft(), self._received))
        return offsets

    def _place_tokens(self) -> None:
        certain = self._bytes - self._detokenizer.run
        while self._unplaced:
            first, size = self._unplaced[0]
            if not size and first <= certain and self._decode_up_to(first):
                self._placed.append(self._decoded)
            elif first < certain:  # A token with no bytes, inside a character, goes by the next.
                ends_character = self._decode_up_to(first + 1)
                self._placed.append(max(self._decoded - ends_character, 0))
            else:
                return
            self._unplaced.popleft()

    def _decode_up_to(self, end: int) -> bool:
        """Returns whether a character ends exactly at that byte."""
        hold = self._bytes - end
        self._decoded += len(self._detokenizer.take(hold))
        return len(self._detokenizer.buffer) == hold


def decoded_offsets(pieces: Pieces, text: str, token_ids: Sequence[int]) -> list[int]:
    """The offsets in `text`, which is the tokenizer's decode of the ids with special tokens."""
    detokenizer = Detokenizer(
        pieces, skip_special_tokens=False, after=PromptEnd(), max_run=sys.maxsize
    )
    return TextOffsets(detokenizer, start=0).add(text, token_ids, is_last=True)
