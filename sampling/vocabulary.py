"""What sampling needs to know of a model's output layer and its tokenizer."""

import operator
from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, SupportsIndex
from weakref import WeakKeyDictionary

import numpy as np

from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.primitives import Bitmask

if TYPE_CHECKING:
    from samplepool.sampling.grammar.grammar import Grammars


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """The ids that a model can draw, and the tokenizer behind bad words and grammars.

    Without a `definition` it refuses structured outputs, and without an `encoder` bad words.
    """

    size: int  # The output layer's width.
    token_limit: int  # One past the tokenizer's last id. Ids from here on only pad the layer.
    end_token_ids: frozenset[int] = frozenset()
    holes: tuple[int, ...] = ()  # Lower ids that the tokenizer lacks.
    definition: str | None = field(default=None, repr=False)  # As in tokenizer.json.
    encoder: Any = field(default=None, repr=False)  # A tokenizers.Tokenizer
    # What the model's generation config bans for every request, under transformers' names.
    suppress_tokens: tuple[int, ...] = field(default=(), repr=False)
    begin_suppress_tokens: tuple[int, ...] = field(default=(), repr=False)  # As the first output.
    bad_words_ids: tuple[tuple[int, ...], ...] = field(default=(), repr=False)

    @classmethod
    def of(cls, size: int, end_token_ids: Iterable[int], tokenizer: Sized | None) -> "Vocabulary":
        """`tokenizer` is one of transformers', or anything else that has the right length."""
        ends = frozenset(end_token_ids)
        encoder = getattr(tokenizer, "backend_tokenizer", None)
        if tokenizer is None:
            return cls(size, size, ends)
        if encoder is None:
            return cls(size, len(tokenizer) or size, ends)
        known = _BY_TOKENIZER.setdefault(tokenizer, {})
        key = (size, ends, len(tokenizer))
        if key not in known:
            # Copy it, because transformers leaves its last call's padding and truncation set on it.
            encoder = type(encoder).from_str(encoder.to_str())
            encoder.no_padding()
            encoder.no_truncation()
            ids = set(encoder.get_vocab().values())
            holes = tuple(token for token in range(min(max(ids), size)) if token not in ids)
            all_ends = (*ends, getattr(tokenizer, "eos_token_id", None))
            ends = frozenset(token for token in all_ends if token is not None and 0 <= token < size)
            known[key] = cls(
                size=size,
                token_limit=max(ids) + 1,
                end_token_ids=ends,
                holes=holes,
                definition=encoder.to_str(),
                encoder=encoder,
            )
        return known[key]

    def without_encoder(self) -> Self:
        """A copy that is cheap to send to another process."""
        return replace(self, encoder=None)

    @property
    def drawable(self) -> int:
        """One past the last id that both the output layer and the tokenizer have."""
        return min(self.size, self.token_limit)

    @property
    def mask_bits(self) -> int:
        """A bitmask's length: whole 32-bit words, and a spare one for kernels that read ahead."""
        return (max(self.size, self.token_limit) // 32 + 2) * 32

    @cached_property
    def known_tokens(self) -> Bitmask:
        return self.bitmask(range(self.drawable)) & ~self.bitmask(self.holes)

    @cached_property
    def grammars(self) -> "Grammars":
        """The grammar compiler. It takes up to a second to build, and holds the GIL meanwhile."""
        from samplepool.sampling.grammar.grammar import Grammars

        self.require_grammars()
        return Grammars(str(self.definition), self.mask_bits, sorted(self.end_token_ids))

    def require_grammars(self) -> None:
        if self.definition is None or not self.end_token_ids:
            raise InvalidParameterError("structured_outputs", "needs a tokenizer with an end token")

    def bitmask(self, token_ids: Sequence[int]) -> Bitmask:
        bits = np.zeros(self.mask_bits, np.bool_)
        bits[np.array(token_ids, np.int64)] = True
        return np.packbits(bits, bitorder="little")

    def spellings(self, words: Sequence[str]) -> set[tuple[int, ...]]:
        """The ids of each word, bare and after a space."""
        if not words:
            return set()
        if self.encoder is None:
            raise InvalidParameterError("bad_words", "needs a tokenizer")
        # Some tokenizers start every text with a space. Only after a line break is a word bare.
        leads = ("", " ", "\n")
        texts = [lead + (word.lstrip(" ") or word) for word in words for lead in leads]
        encodings = self.encoder.encode_batch_fast(["\n", *texts], add_special_tokens=False)
        line_break, *spelled = (tuple(encoding.ids) for encoding in encodings)
        at_start = spelled[::3]
        after_space = spelled[1::3]
        after_break = spelled[2::3]
        for word, ids in zip(words, at_start, strict=True):
            if not ids:
                raise InvalidParameterError("bad_words", f"{word!r} has no tokens")
        cut = len(line_break)
        bare = [ids[cut:] for ids in after_break if ids[:cut] == line_break]
        forms = (*at_start, *after_space, *bare)
        return {ids for ids in forms if ids and max(ids) < self.size}


# Describing a tokenizer takes far longer than a step, and callers build a batch for every arrival.
_BY_TOKENIZER: WeakKeyDictionary[Any, dict[object, Vocabulary]] = WeakKeyDictionary()


def checked_ids(name: str, values: Iterable[SupportsIndex], limit: int) -> list[int]:
    """`values` as a new list of integers in [0, limit), or an InvalidParameterError for `name`."""
    try:
        listed = values.tolist() if hasattr(values, "tolist") else list(values)
        if isinstance(values, bytes) or bool in map(type, listed):
            raise TypeError
        ids = list(map(operator.index, listed))
    except TypeError:
        raise InvalidParameterError(name, "should be a list of integers") from None
    if ids and not 0 <= min(ids) <= max(ids) < limit:
        outside = min(ids) if min(ids) < 0 else max(ids)
        shown = outside if outside.bit_length() <= 256 else "a huge integer"
        raise InvalidParameterError(name, f"{shown} is outside 0 to {limit - 1}")
    return ids
