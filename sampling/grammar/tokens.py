"""Tell llguidance which of a tokenizer's added tokens are text.

It takes every added token of the form `<...>` for a special one, which no regex or string matches.
But a token such as Qwen3's `<think>` is not special: it stays in the output's text like any other.
"""

import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from tokenizers.pre_tokenizers import ByteLevel

# What a Lark grammar can hold a `<` in, other than the name of a token.
_LARK_TEXT = re.compile(r'"(?:\\.|[^"\\\n])*"|(?://|#)[^\n]*|/(?:\\.|[^/\\])+/')
_LARK_TOKEN = re.compile(r"<[^<>\s]+>")


class TextTokens(NamedTuple):
    names: frozenset[str]
    definition: str  # The tokenizer, with those tokens in its ordinary vocabulary.

    def are_named_in(self, lark: str) -> bool:
        """Whether a grammar may mean one of them as a token: `<think>`, or by id, `<[151667]>`."""
        named = _LARK_TOKEN.findall(_LARK_TEXT.sub(" ", lark))
        return any(name in self.names or name.startswith("<[") for name in named)


def find_text_tokens(definition: str, end_token_ids: Collection[int]) -> TextTokens | None:
    """The tokens that llguidance would mistake for special ones, or None if there are none."""
    tokenizer = json.loads(definition)
    added = tokenizer["added_tokens"]
    mistaken = {
        token["id"]: token["content"]
        for token in added
        if not token["special"]
        and token["id"] not in end_token_ids
        and token["content"].startswith("<")
        and token["content"].endswith(">")
    }
    if not mistaken:
        return None
    # All added tokens go into the vocabulary, since loading would renumber those that are not.
    pieces = {token["id"]: token["content"] for token in added}
    if _is_byte_level(tokenizer["decoder"]):
        pieces |= {token_id: _in_byte_alphabet(text) for token_id, text in mistaken.items()}
    _set_pieces(tokenizer["model"], pieces)
    tokenizer["added_tokens"] = [token for token in added if token["id"] not in mistaken]
    return TextTokens(frozenset(mistaken.values()), json.dumps(tokenizer))


def _is_byte_level(decoder: dict[str, Any] | None) -> bool:
    if decoder is None:
        return False
    return decoder["type"] == "ByteLevel" or any(map(_is_byte_level, decoder.get("decoders", ())))


def _in_byte_alphabet(text: str) -> str:
    """A byte-level decoder reads a token by its alphabet if it can, and otherwise as it stands."""
    if set(text) <= set(ByteLevel.alphabet()):
        return text
    [(piece, _)] = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)
    return str(piece)


def _set_pieces(model: dict[str, Any], pieces: dict[int, str]) -> None:
    vocabulary = model["vocab"]
    if isinstance(vocabulary, list):  # A unigram model lists its pieces by id, with their scores.
        new_ids = sorted(token_id for token_id in pieces if token_id >= len(vocabulary))
        vocabulary += [[pieces[token_id], 0.0] for token_id in new_ids]
    else:
        kept = {piece: token_id for piece, token_id in vocabulary.items() if token_id not in pieces}
        model["vocab"] = {piece: token_id for token_id, piece in pieces.items()} | kept
