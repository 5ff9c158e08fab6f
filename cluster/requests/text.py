"""Turn tokens into text as they arrive, giving out nothing that might have to be taken back."""

from collections.abc import Callable, Sequence

_REPLACEMENT = "\ufffd"
_CONTEXT = 8  # Tokens decoded before the new ones, since a leading space depends on them.
_MOST_PENDING = 64  # Bounds the cost of a token in a long run of invalid bytes.


class Detokenizer:
    """Gives the text that each new token adds after `prompt`.

    A token's text depends on its neighbours: it may hold part of a character, or lose its leading
    space at the start. So new tokens are decoded after a few earlier ones, the context. As a
    shortcut, `text_alone` gives the text of a token that reads the same anywhere, or else None.
    """

    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        prompt: Sequence[int],
        text_alone: Callable[[int], str | None] = lambda _: None,
    ) -> None:
        self._decode = decode
        self._text_alone = text_alone
        start, stop = _clean_window(decode, prompt)
        self._set_context(list(prompt[start:stop]))
        self._pending = list(prompt[stop:])  # Tokens whose text may end inside a character.
        self._given = 0  # Characters of their text that have been returned.
        self._from_prompt = self._decode_pending()  # The text of a prompt's unfinished end.

    def add(self, token_id: int) -> str:
        if not self._pending and (text := self._text_alone(token_id)):
            self._context_text = ""
            self._context.clear()
            return text
        self._pending.append(token_id)
        text = self._decode_pending()
        if not text.endswith(_REPLACEMENT) or len(self._pending) >= _MOST_PENDING:
            return self._settle(text)
        whole = self._past_prompt(text).rstrip(_REPLACEMENT)
        new = whole[self._given :]
        self._given = max(self._given, len(whole))
        return new

    def flush(self) -> str:
        """The rest, with a replacement character for one that was cut off."""
        return self._settle(self._decode_pending()) if self._pending else ""

    def _settle(self, text: str) -> str:
        """The pending tokens come to `text`, and become the context. Returns its new part."""
        new = self._past_prompt(text)[self._given :]
        if text:
            self._set_context(self._pending)
        elif not self._context_text:
            self._set_context((self._context + self._pending)[-_CONTEXT:])
        self._pending = []
        self._given = 0
        self._from_prompt = ""
        return new

    def _set_context(self, token_ids: list[int]) -> None:
        self._context = token_ids
        self._context_text = self._decode(token_ids)

    def _past_prompt(self, text: str) -> str:
        if text.startswith(self._from_prompt):
            return text[len(self._from_prompt) :]
        return text.removeprefix(self._from_prompt.rstrip(_REPLACEMENT))

    def _decode_pending(self) -> str:
        text = self._decode(self._context + self._pending)
        # With byte fallback, one bad byte spoils its whole run, across the context's end too.
        is_spoiled = self._context_text.endswith(_REPLACEMENT) and text.endswith(_REPLACEMENT)
        if is_spoiled or not text.startswith(self._context_text):
            return self._decode(self._pending)
        return text[len(self._context_text) :]


def _clean_window(decode: Callable[[Sequence[int]], str], prompt: Sequence[int]) -> tuple[int, int]:
    """Bounds near the prompt's end that cut no character. One has at most four bytes."""
    for stop in range(len(prompt), max(len(prompt) - 4, -1), -1):
        for start in (max(stop - _CONTEXT - extra, 0) for extra in range(4)):
            if not decode(prompt[start:stop]).endswith(_REPLACEMENT):
                return start, stop
    return max(len(prompt) - _CONTEXT, 0), len(prompt)


class StopMatcher:
    """Holds back just the text that could be the start of a stop string."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self.matched: str | None = None
        self._stops = stops
        self._include_stop = include_stop
        self._tail = ""  # The longest end of the text that starts a stop string.

    def add(self, new: str, may_stop: bool = True) -> str:
        """The text that is now safe to give out. After a match, that is all up to the stop."""
        if not self._stops:
            return new
        text = self._tail + new
        # When the stop string is part of the output, nothing is held back.
        given = len(self._tail) if self._include_stop else 0
        # A stop that lies wholly in the tail was let pass when it came.
        starts = {
            stop: text.find(stop, max(len(self._tail) - len(stop) + 1, 0)) for stop in self._stops
        }
        ends = {stop: start + len(stop) for stop, start in starts.items() if start >= 0}
        if ends and may_stop:
            self.matched = min(ends, key=ends.__getitem__)
            self._tail = ""
            end = ends[self.matched]
            return text[given : end if self._include_stop else end - len(self.matched)]
        start = min(_start_of_prefix(text, stop) for stop in self._stops)
        self._tail = text[start:]
        return new if self._include_stop else text[:start]

    def flush(self) -> str:
        return "" if self._include_stop else self._tail


def _start_of_prefix(text: str, stop: str) -> int:
    """Where the longest end of `text` starts that `stop` could grow from, or else its length."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
