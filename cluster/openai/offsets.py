"""Where each token starts in a completion's text, for `text_offset` in OpenAI's logprobs."""

import codecs
from collections import deque
from collections.abc import Iterable, Sequence

from samplepool.cluster.model.tokenizer import Tokenizer


class TextOffsets:
    """Finds offsets, in characters from `start`, as a stream's text and tokens arrive.

    The text is not simply its tokens' bytes joined: it may lack a special token, or the space at
    the start of the first token.
    """

    def __init__(self, tokenizer: Tokenizer | None, start: int) -> None:
        self._tokenizer = tokenizer
        self._offset = start
        self._decoder = codecs.getincrementaldecoder("utf-8")()
        self._last_token: int | None = None  # The last one that has an offset.
        self._text = bytearray()  # From the start of that token on.
        self._partial_character = b""  # The start of one that a later token may finish.
        self._waiting_tokens: deque[int] = deque()

    def add(self, text: str, token_ids: Iterable[int], is_last: bool) -> list[int]:
        """The offsets that have become certain. A stream's text may lag behind its tokens."""
        self._text += text.encode()
        self._waiting_tokens.extend(token_ids)
        offsets = []
        while self._waiting_tokens:
            if self._last_token is not None and not self._advance_over(self._last_token, is_last):
                break
            self._last_token = self._waiting_tokens.popleft()
            offsets.append(self._offset)
        return offsets

    def _advance_over(self, token_id: int, is_last: bool) -> bool:
        """Move past a token's text. Returns False, and stays, if some of that has yet to come."""
        text = self._text
        tokenizer = self._tokenizer
        raw = self._partial_character + (tokenizer.token_bytes(token_id) if tokenizer else b"")
        # As in the text, bytes that are no character count as the replacement for one.
        characters, used = codecs.utf_8_decode(raw, "replace", False)
        expected = characters.encode()
        if not text.startswith(expected):
            if not is_last and expected.startswith(text):
                return False
            is_special = not (tokenizer and tokenizer.decode([token_id], True))
            expected = b"" if is_special else expected.removeprefix(b" ")
            if not is_last and len(expected) > len(text):
                return False
        self._offset += len(self._decoder.decode(text[: len(expected)]))
        self._partial_character = raw[used:]
        del text[: len(expected)]
        return True


def text_offsets(
    text: str, token_ids: Sequence[int], tokenizer: Tokenizer | None, start: int = 0
) -> list[int]:
    """The offsets in a text that is complete."""
    return TextOffsets(tokenizer, start).add(text, token_ids, is_last=True)
