"""A request's controls, checked against the vocabulary and put in the form that a step needs."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.plugins import Plugins
from samplepool.sampling.primitives import Bitmask
from samplepool.sampling.vocabulary import Vocabulary, checked_ids

if TYPE_CHECKING:
    from samplepool.sampling.params import SamplingParams


class Controls:
    """A request's bias, masks, bad words and plugins. It never changes, so rows can share it.

    The masks also leave out what the vocabulary says that the model bans.

    Raises:
        InvalidParameterError: For an id outside the vocabulary, a plugin that is not registered,
            or a bad word that the vocabulary cannot spell.
    """

    def __init__(self, params: "SamplingParams", vocabulary: Vocabulary, plugins: Plugins) -> None:
        size = vocabulary.size
        bias = params.logit_bias or {}
        self.vocabulary = vocabulary
        self.processors = plugins.bind("logits_processors", params.logits_processors)
        self.observers = plugins.bind("observers", params.observers)
        self.bias_ids = np.array(checked_ids("logit_bias", bias, size), np.int32)
        self.bias_values = np.array(list(bias.values()), np.float32)
        stops = checked_ids("stop_token_ids", params.stop_token_ids, size)
        checked_ids("logprob_token_ids", params.logprob_token_ids, size)
        self.end_token_ids = [*vocabulary.end_token_ids, *stops]

        for word in params.bad_words_token_ids:
            checked_ids("bad_words_token_ids", word, size)
        self.bad_words = (*params.bad_words_token_ids, *vocabulary.spellings(params.bad_words))
        self._own_words = _BadWords(self.bad_words)
        self._model_words = _BadWords(vocabulary.bad_words_ids)
        model_bans = [*vocabulary.suppress_tokens, *self._model_words.always]
        allowed = params.allowed_token_ids
        if allowed is not None and model_bans and set(allowed).issubset(model_bans):
            problem = "has only ids that the model's generation config bans"
            raise InvalidParameterError("allowed_token_ids", problem)
        self.mask = _fixed_mask(allowed, self._own_words.always + model_bans, vocabulary)
        # One token of the output is enough to tell the first draw from the others.
        self.longest_prefix = max(
            self._own_words.longest_prefix,
            self._model_words.longest_prefix,
            1 if vocabulary.begin_suppress_tokens else 0,
        )

    @cached_property
    def early_mask(self) -> Bitmask:
        """The fixed mask without the end tokens, for rows that are short of `min_tokens`.

        It is cached because a device keeps its copy of a mask for as long as the object is the
        same.
        """
        mask = self.vocabulary.known_tokens if self.mask is None else self.mask
        return mask & ~self.vocabulary.bitmask(self.end_token_ids)

    def mask_after(
        self,
        prompt: tuple[int, ...],
        recent: tuple[int, ...],
        too_early: bool,
        grammar_mask: Bitmask | None,
        repeats: Sequence[int] = (),
    ) -> Bitmask | None:
        """The tokens that a row may draw next, or None if that is all of them.

        Args:
            prompt: The row's prompt.
            recent: The last `longest_prefix` tokens of the row's output.
            too_early: Whether the row has fewer than `min_tokens`, and so may not end.
            grammar_mask: What the row's grammar allows, if it has one.
            repeats: The ids that would repeat an n-gram.
        """
        banned = self._banned_after(prompt, recent)
        banned += repeats
        if grammar_mask is None and not banned:
            return self.early_mask if too_early else self.mask
        mask = self.vocabulary.known_tokens if self.mask is None else self.mask
        if grammar_mask is not None:
            mask = mask & grammar_mask[: len(mask)]
        mask = _without(mask, banned)
        if too_early:
            without_ends = _without(mask, self.end_token_ids)
            # A grammar that can only end takes precedence over `min_tokens`.
            if grammar_mask is None or without_ends.any():
                return without_ends
        return mask

    def _banned_after(self, prompt: tuple[int, ...], recent: tuple[int, ...]) -> list[int]:
        """The ids that would complete a bad word, or that may not begin the output."""
        banned = self._own_words.endings_after(recent) if self._own_words.longest_prefix else []
        if longest := self._model_words.longest_prefix:
            # As in transformers, the model's bad words may start in the prompt.
            banned += self._model_words.endings_after(prompt[-longest:] + recent)
        if not recent:
            banned += self.vocabulary.begin_suppress_tokens
        return banned


class _BadWords:
    """The bad word (7, 8, 9) bans 9 after the prefix (7, 8). A word of one id is always banned."""

    def __init__(self, words: Sequence[tuple[int, ...]]) -> None:
        endings = defaultdict(list)
        for word in words:
            endings[word[:-1]].append(word[-1])
        self.always = endings.pop((), [])
        self._endings = dict(endings)
        self._prefix_lengths = {len(prefix) for prefix in endings}
        self.longest_prefix = max(self._prefix_lengths, default=0)

    def endings_after(self, tokens: tuple[int, ...]) -> list[int]:
        prefixes = (tokens[-length:] for length in self._prefix_lengths)
        return [token for prefix in prefixes for token in self._endings.get(prefix, ())]


def _fixed_mask(
    allowed: Sequence[int] | None, banned: Sequence[int], vocabulary: Vocabulary
) -> Bitmask | None:
    """What is allowed whatever the output so far, or None if that is everything."""
    if allowed is None and not banned:
        return vocabulary.known_tokens if vocabulary.holes else None
    mask = vocabulary.known_tokens & ~vocabulary.bitmask(banned)
    if allowed is not None:
        mask &= vocabulary.bitmask(checked_ids("allowed_token_ids", allowed, vocabulary.size))
    return mask


def _without(mask: Bitmask, token_ids: Sequence[int]) -> Bitmask:
    bits = bytearray(mask)
    for token in token_ids:
        bits[token >> 3] &= ~(1 << (token & 7))
    return np.frombuffer(bits, np.uint8)
