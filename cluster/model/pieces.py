"""What each token adds to a text, and the name under which OpenAI's logprobs list it."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

REPLACEMENT = "\ufffd"  # What bytes that are no character read as.

_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
# Byte-level tokenizers write a visible byte as itself, and the others as U+0100 onward.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE}
_BYTE_OF |= {chr(n): byte for n, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}), 0x100)}
_CHARACTER_OF = {byte: character for character, byte in _BYTE_OF.items()}


@dataclass(frozen=True, slots=True, kw_only=True)
class TokenPiece:
    """A token as it reads in the middle of a text, where it keeps its leading space."""

    text: str
    raw: bytes  # A token may hold part of a character, which its text cannot show.
    is_special: bool  # `skip_special_tokens` leaves it out.
    is_byte: bool  # One of the tokens <0x00> to <0xFF> of byte fallback.
    is_plain: bool  # Neither of those, and made of whole characters.


class Pieces(dict[int, TokenPiece]):
    """The pieces of a `tokenizers.Tokenizer` by id. Each is decoded once, on first use."""

    def __init__(self, backend: Any) -> None:
        super().__init__()
        self._backend = backend
        steps = decoder_steps(backend)
        self.has_byte_fallback = "ByteFallback" in steps
        self.is_byte_level = "ByteLevel" in steps
        # With any other decoder, the space before a token may depend on the token before it.
        self.needs_context = not (self.has_byte_fallback or self.is_byte_level)
        self._added = frozenset(backend.get_added_tokens_decoder())
        vocabulary: dict[str, int] = backend.get_vocab()
        # Any ordinary token, to decode another one after.
        letter = backend.encode("a", add_special_tokens=False).ids
        self.anchor: int = letter[-1] if letter else max(vocabulary.values())
        self._namesakes = self._find_namesakes(self._possible_namesakes(vocabulary))

    def __missing__(self, token_id: int) -> TokenPiece:
        piece = self[token_id] = self._make_piece(token_id)
        return piece

    def text_after(self, previous: int | None, token_id: int) -> str:
        """`previous` is None at the start of a text, where a token may lose its leading space."""
        before = [] if previous is None else [previous]
        text: str = self._backend.decode([*before, token_id], False)
        return text.removeprefix(self._backend.decode(before, False))

    def name(self, token_id: int) -> str:
        """Its text, if that is whole characters and its own. No two tokens have the same name."""
        piece = self[token_id]
        is_namesake = token_id in self._namesakes
        looks_like_other_name = piece.text.startswith(("bytes:", "token_id:"))
        if not piece.raw or looks_like_other_name or (is_namesake and not piece.is_byte):
            return name_by_id(token_id)
        if is_namesake or piece.raw != piece.text.encode():
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece.raw)
        return piece.text

    def _make_piece(self, token_id: int) -> TokenPiece:
        spelling = self._backend.id_to_token(token_id) or ""  # A model may have more ids.
        byte = _BYTE_TOKEN.fullmatch(spelling) if self.has_byte_fallback else None
        if byte:
            raw = bytes.fromhex(byte[1])
            text = raw.decode(errors="replace")
        else:
            text = self.text_after(self.anchor, token_id)
            raw = text.encode()
        if self.is_byte_level and REPLACEMENT in text and _BYTE_OF.keys() >= set(spelling):
            raw = bytes(map(_BYTE_OF.__getitem__, spelling))
        # Twice, because one added space would also vanish, at the start of a text.
        is_special = token_id in self._added and not self._backend.decode([token_id] * 2, True)
        return TokenPiece(
            text=text,
            raw=raw,
            is_special=is_special,
            is_byte=bool(byte),
            is_plain=not (is_special or byte or REPLACEMENT in text),
        )

    def _possible_namesakes(self, vocabulary: dict[str, int]) -> list[int]:
        """Decoding a whole vocabulary would take up to a second of each start."""
        if not self.is_byte_level:
            return list(vocabulary.values())
        # The byte-level alphabet has one spelling for any bytes, so a namesake needs another.
        alphabet = frozenset(_BYTE_OF)
        odd = self._added.union(
            token for spelling, token in vocabulary.items() if not alphabet.issuperset(spelling)
        )
        spellings = ("".join(_CHARACTER_OF[byte] for byte in self[token].raw) for token in odd)
        return list(odd.union(vocabulary[usual] for usual in spellings if usual in vocabulary))

    def _find_namesakes(self, token_ids: list[int]) -> frozenset[int]:
        """The tokens that have the bytes of a more usual one, as <0x41> has those of A."""
        anchor_text = self._backend.decode([self.anchor], False)
        texts = self._backend.decode_batch([(self.anchor, token) for token in token_ids], False)
        owners: dict[bytes, int] = {}
        namesakes = []
        for token_id, text in zip(token_ids, texts, strict=True):
            is_whole = REPLACEMENT not in text
            raw = text.removeprefix(anchor_text).encode() if is_whole else self[token_id].raw
            owner = owners.setdefault(raw, token_id)
            if owner != token_id:
                owners[raw], namesake = sorted((owner, token_id), key=self._precedence)
                namesakes.append(namesake)
        return frozenset(namesakes)

    def _precedence(self, token_id: int) -> tuple[bool, bool, int]:
        """The order in which the tokenizer itself would use them: added first, and bytes last."""
        return self[token_id].is_byte, token_id not in self._added, token_id


class PiecesShowing(Pieces):
    """Other pieces, but that some special tokens stay in every text."""

    def __init__(self, pieces: Pieces, shown: Collection[int]) -> None:
        vars(self).update(vars(pieces))  # It takes a while to work these out.
        self._shown = shown

    def _make_piece(self, token_id: int) -> TokenPiece:
        piece = super()._make_piece(token_id)
        return replace(piece, is_special=False) if token_id in self._shown else piece


def name_by_id(token_id: int) -> str:
    return f"token_id:{token_id}"


def decoder_steps(backend: Any) -> set[str]:
    """The types of the steps that turn its tokens into text, as tokenizer.json names them."""
    pending = [json.loads(backend.decoder.__getstate__())] if backend.decoder else []
    steps = set()
    while pending:
        step = pending.pop()
        steps.add(step["type"])
        pending += step.get("decoders", ())
    return steps
