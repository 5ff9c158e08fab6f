"""Turn tokens into text as they arrive, giving out nothing that might have to be taken back.

A text is its tokens' bytes, read as UTF-8. The tokenizer's own `decode` departs from that in two
ways, and so does this module:

- The first token of a text may lose its leading space.
- With byte fallback, a run of byte tokens is read as a whole. If it is not valid UTF-8 it is
  spoiled: each of its bytes reads as a replacement character, the good ones too.

This runs under the engine's lock, so the work for a token does not grow with the text.
"""

import codecs
from collections.abc import Sequence
from typing import NamedTuple

from samplepool.cluster.model.pieces import REPLACEMENT, Pieces, TokenPiece
from samplepool.sampling.params import SamplingParams

MAX_RUN = 64  # A stream waits for this many good byte tokens at most. Then a new run begins.
_BAD_BYTE = b"\xff"  # It reads as one replacement character, whatever is around it.
_LONGEST_CHARACTER = 4  # In bytes.


class PromptEnd(NamedTuple):
    """All that the text of an output needs to know of what it continues. By default, nothing."""

    last_token: int | None = None  # The last one that is not left out of the text.
    unfinished: bytes = b""  # The start of a character, which the output may finish.
    is_spoiled: bool = False  # It ends in a spoiled run.


def prompt_end(pieces: Pieces, prompt: Sequence[int], params: SamplingParams) -> PromptEnd:
    skip = params.skip_special_tokens
    backwards = (token for token in reversed(prompt) if not is_left_out(pieces[token], skip))
    last_token = None
    parts: list[bytes] = []  # The last run of byte tokens, or else enough for one character.
    for token_id in backwards:
        piece = pieces[token_id]
        if last_token is None:
            last_token = token_id
        is_needed = piece.is_byte if pieces.has_byte_fallback else len(parts) < _LONGEST_CHARACTER
        if not is_needed:
            break
        parts.append(piece.raw)
    if last_token is None and params.structured_outputs:
        last_token = pieces.anchor  # The grammar counts a leading space, so the text keeps it.
    raw = b"".join(reversed(parts))
    try:
        _, used = codecs.utf_8_decode(raw, "strict" if pieces.has_byte_fallback else "replace")
    except UnicodeDecodeError:
        return PromptEnd(last_token=last_token, is_spoiled=True)
    return PromptEnd(last_token=last_token, unfinished=raw[used:])


def is_left_out(piece: TokenPiece, skip_special_tokens: bool) -> bool:
    return not piece.raw or (piece.is_special and skip_special_tokens)


class Detokenizer:
    """Gives the text that each new token adds. `add` is `push` and `take` in one.

    A character that the prompt began is part of the output's text only if the output finishes it.
    """

    def __init__(
        self, pieces: Pieces, skip_special_tokens: bool, after: PromptEnd, max_run: int = MAX_RUN
    ) -> None:
        self._pieces = pieces
        self._skip_special_tokens = skip_special_tokens
        self._max_run = max_run
        self._previous = after.last_token
        self.buffer = bytearray(after.unfinished)  # Bytes that have not been given out as text.
        self.run = 0  # How many of them, at the end, a later byte token could still spoil.
        self._unfinished = b""  # The run's last character, while it is not whole.
        self._is_spoiled = after.is_spoiled
        # If the text starts with this, that is left out: a space, or the prompt's broken end.
        self.to_omit = after.unfinished.decode(errors="replace")
        self.omitted = 0  # In characters.
        if pieces.has_byte_fallback:
            self.run = len(after.unfinished)
            self._unfinished = after.unfinished
            self.to_omit = REPLACEMENT * self.run
        self._is_idle = False  # Whether a plain token would simply add its text.

    def add(self, token_id: int) -> str:
        piece = self._pieces[token_id]
        if self._is_idle and piece.is_plain:
            return piece.text
        self.push(token_id)
        text = self.take()
        is_busy = self.buffer or self.to_omit or self._is_spoiled or self._previous is None
        self._is_idle = not (is_busy or self._pieces.needs_context)
        return text

    def push(self, token_id: int) -> bytes:
        """Put a token's bytes in the buffer, and return them. One that is left out has none."""
        pieces = self._pieces
        piece = pieces[token_id]
        if is_left_out(piece, self._skip_special_tokens):
            return b""
        raw = piece.raw
        if pieces.needs_context:
            raw = pieces.text_after(self._previous, token_id).encode()
        elif self._previous is None:
            as_first = pieces.text_after(None, token_id)
            if piece.text.endswith(as_first):
                self.to_omit = piece.text.removesuffix(as_first)
        self._previous = token_id
        if piece.is_byte:
            self._extend_run(raw)
        else:
            self.end_run()
            self.buffer += raw
        return raw

    def take(self, hold: int = 0, is_last: bool = False) -> str:
        """The buffer's text, as far as it is certain, and less the last `hold` bytes."""
        buffer = self.buffer
        end = len(buffer) - max(hold, self.run)
        if end <= 0:
            return ""
        text, used = codecs.utf_8_decode(buffer[:end], "replace", is_last)
        if self.to_omit and text:
            text = self._omit_from(text)
        del buffer[:used]
        return text

    def flush(self, drop: int = 0) -> str:
        """The rest, less the last `drop` bytes. A character that is cut off is replaced."""
        self.end_run()
        return self.take(drop, is_last=True)

    def end_run(self) -> None:
        if self._unfinished:
            self._spoil_run()
        self.run = 0
        self._is_spoiled = False

    def _extend_run(self, byte: bytes) -> None:
        if self._is_spoiled:
            self.buffer += _BAD_BYTE
            return
        self.buffer += byte
        self.run += 1
        self._unfinished += byte
        try:
            character, _ = codecs.utf_8_decode(self._unfinished)
        except UnicodeDecodeError:
            self._spoil_run()
            return
        if character:
            self._unfinished = b""
            if self.run >= self._max_run:
                self.run = 0

    def _spoil_run(self) -> None:
        self.buffer[-self.run :] = _BAD_BYTE * self.run
        self.run = 0
        self._unfinished = b""
        self._is_spoiled = True

    def _omit_from(self, text: str) -> str:
        # The character that the output has finished may itself be the replacement character.
        is_spelled = self.buffer.startswith(REPLACEMENT.encode())
        expected = self.to_omit[: len(text)]
        count = len(expected) if text.startswith(expected) and not is_spelled else 0
        self.to_omit = self.to_omit[count:] if count else ""
        self.omitted += count
        return text[count:]
