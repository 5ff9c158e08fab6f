"""Find out that a text has too many tokens, without tokenizing all of it.

Tokenizing takes about a hundred times a text's size in memory. The number of characters proves
nothing, since one token can hold many, and a normalizer can drop any number. So the tokens are
counted a window at a time, until there are too many.
"""

import functools
from bisect import bisect_right
from typing import Any

_WINDOW = 2**14  # In characters.
_MARGIN = 2**10  # The end of a window may cut a word or an added token, so it is not counted.
_SLACK = 8  # Tokens that a window may gain by starting like a text, with a space for example.


def has_more_tokens(backend: Any, text: str, limit: int) -> bool:
    """False for any text that has up to `limit` tokens, and for some that have a few more."""
    text = _without_absorbed_whitespace(backend, text, limit)
    # The texts with the most characters to a token repeat themselves, and so do their windows.
    count_window = functools.cache(functools.partial(_count_window, backend))
    total = 0
    position = 0
    while total <= limit and position + _WINDOW <= len(text):
        tokens, characters = count_window(text[position : position + _WINDOW])
        total += tokens - _SLACK
        position += characters
    return total > limit


def _count_window(backend: Any, window: str) -> tuple[int, int]:
    """The tokens and characters up to where the next window starts.

    That is at the start of a word, or else of a token, so that what follows splits as it does in
    the whole text. A cut inside "123456" would shift all later groups of three digits.
    """
    [encoding] = backend.encode_batch([window], add_special_tokens=False)

    def start_of(token: int) -> int:
        return int(encoding.token_to_chars(token)[0])

    end = _WINDOW - _MARGIN
    last = bisect_right(range(len(encoding)), end, key=start_of) - 1
    if last < 0:
        return 0, end
    first_of_word, _ = encoding.word_to_tokens(encoding.token_to_word(last))
    for token in (first_of_word, last):
        if start_of(token) > end // 2:
            return token, start_of(token)
    # WordPiece has one token for a huge word, but may have many for the end that this cuts off.
    return last - getattr(backend.model, "max_input_chars_per_word", 0), end


def _without_absorbed_whitespace(backend: Any, text: str, limit: int) -> str:
    """An added token can take in any amount of whitespace beside it, across many windows."""
    for token in backend.get_added_tokens_decoder().values():
        if (token.lstrip or token.rstrip) and token.content.strip():
            parts = text.split(token.content, limit + 1)  # With more of them, it is too long.
            if token.lstrip:
                parts[:-1] = map(str.rstrip, parts[:-1])
            if token.rstrip:
                parts[1:] = map(str.lstrip, parts[1:])
            text = token.content.join(parts)
    return text
