"""Find stop strings in a choice's tokens as they arrive, and end its text there.

As in transformers, a stop is sought in the tokens' bytes, so it may be or contain a special token
that the text leaves out. It also counts where only the text has it: around such a token, or with
a replacement character that stands for bad bytes.
"""

from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from samplepool.cluster.model.pieces import REPLACEMENT, Pieces
from samplepool.cluster.requests.text import Detokenizer, PromptEnd
from samplepool.sampling.params import SamplingParams


class StopStrings:
    """A request's stops, prepared once for all its choices."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.listed = tuple(stop.encode() for stop in stops)
        self.ordered = sorted(self.listed)
        self.first_bytes = frozenset(stop[0] for stop in self.listed)

    @cached_property
    def with_replacement(self) -> "StopStrings | None":
        """Those that have a replacement character, if there are any."""
        stops = [stop.decode() for stop in self.listed if REPLACEMENT.encode() in stop]
        return StopStrings(stops) if stops else None


class StopMatch(NamedTuple):
    stop: bytes
    from_start: int  # These two count the bytes from there to the end of all that has come.
    from_end: int


class StopMatcher:
    """Finds the stop that ends first in a stream of bytes, and then the first in the list."""

    def __init__(self, stops: StopStrings, tail: bytes = b"") -> None:
        self._stops = stops
        self.tail = tail  # The longest end of the stream that a stop could grow from.

    def add(self, new: bytes, may_stop: bool) -> StopMatch | None:
        stops = self._stops
        if not self.tail and stops.first_bytes.isdisjoint(new):
            return None
        text = self.tail + new
        # A stop that lies wholly in the tail was let pass when it came.
        for end in range(len(self.tail) + 1, len(text) + 1) if may_stop else ():
            if text.endswith(stops.listed, 0, end):
                stop = next(stop for stop in stops.listed if text.endswith(stop, 0, end))
                rest = len(text) - end
                return StopMatch(stop=stop, from_start=rest + len(stop), from_end=rest)
        self.tail = self._start_of_stop(text)
        return None

    def _start_of_stop(self, text: bytes) -> bytes:
        """A byte that this passes over is never looked at again, however long the stops are."""
        ordered = self._stops.ordered
        first_bytes = self._stops.first_bytes
        for start, byte in enumerate(text):
            if byte in first_bytes:
                end = text[start:]
                following = bisect_right(ordered, end)
                if following < len(ordered) and ordered[following].startswith(end):
                    return end
        return b""


class StoppingDetokenizer:
    """A detokenizer that holds back just the text that could be the start of a stop string."""

    def __init__(
        self, pieces: Pieces, params: SamplingParams, stops: StopStrings, after: PromptEnd
    ) -> None:
        self.matched: str | None = None
        self._pieces = pieces
        self._stops = stops
        self._include_stop = params.include_stop_str_in_output
        self._detokenizer = Detokenizer(pieces, params.skip_special_tokens, after)
        self._in_tokens = StopMatcher(stops)
        self._in_tokens.add(after.unfinished, may_stop=False)
        # Once a token has been left out, the bytes that are shown need a search of their own.
        self._in_shown: StopMatcher | None = None
        self._left_out = b""  # A flag for each of the tokens' last bytes: 1 if it is left out.
        self._in_text = StopMatcher(stops.with_replacement) if stops.with_replacement else None

    def add(self, token_id: int, may_stop: bool) -> str:
        """The text that is now safe to give out. After a match, that is all up to the stop."""
        shown = self._detokenizer.push(token_id)
        if shown and not self._in_shown:
            match = self._in_tokens.add(shown, may_stop)
            hold = len(self._in_tokens.tail)
        else:
            match, hold = self._match_both(shown, self._pieces[token_id].raw, may_stop)
        if match:
            self.matched = match.stop.decode()
            text = self._detokenizer.flush(self._bytes_to_drop(match))
        else:
            text = self._detokenizer.take(0 if self._include_stop else hold)
        return self._before_stop_in_text(text, may_stop, is_last=bool(match))

    def flush(self, may_stop: bool) -> str:
        if self.matched:
            return ""
        return self._before_stop_in_text(self._detokenizer.flush(), may_stop, is_last=True)

    def _match_both(self, shown: bytes, raw: bytes, may_stop: bool) -> tuple[StopMatch | None, int]:
        """The first match, and how much to hold back if there is none, both in shown bytes."""
        in_tokens = self._in_tokens
        self._in_shown = self._in_shown or StopMatcher(self._stops, in_tokens.tail)
        kept = self._left_out[max(len(self._left_out) - len(in_tokens.tail), 0) :]
        self._left_out = kept + (b"\0" * len(shown) if shown else b"\1" * len(raw))
        matches = []
        if match := in_tokens.add(shown or raw, may_stop):
            from_start = self._count_shown(match.from_start)
            from_end = self._count_shown(match.from_end)
            matches.append(match._replace(from_start=from_start, from_end=from_end))
        if match := self._in_shown.add(shown, may_stop):
            matches.append(match)
        place = self._stops.listed.index
        first = min(matches, key=lambda match: (-match.from_end, place(match.stop)), default=None)
        return first, max(self._count_shown(len(in_tokens.tail)), len(self._in_shown.tail))

    def _count_shown(self, last_bytes: int) -> int:
        flags = self._left_out
        return last_bytes - flags.count(1, max(len(flags) - last_bytes, 0))

    def _bytes_to_drop(self, match: StopMatch) -> int:
        return match.from_end if self._include_stop else match.from_start

    def _before_stop_in_text(self, new: str, may_stop: bool, is_last: bool) -> str:
        """Only decoding shows which bytes are bad, so their stops are sought in the text."""
        matcher = self._in_text
        if matcher is None:
            return new
        text = (b"" if self._include_stop else matcher.tail) + new.encode()
        drop = 0
        if match := matcher.add(new.encode(), may_stop):
            self.matched = match.stop.decode()
            drop = self._bytes_to_drop(match)
        elif not (is_last or self._include_stop):
            drop = len(matcher.tail)
        return text[: len(text) - drop].decode()
