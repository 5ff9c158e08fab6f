"""Which tokens would repeat an n-gram, for `no_repeat_ngram_size`."""

from collections.abc import Sequence

import numpy as np


class NgramBans:
    """Follows one row. As in transformers, the n-grams of the prompt count too."""

    def __init__(self, size: int, prompt: Sequence[int]) -> None:
        self._size = size
        self._prompt_length = len(prompt)
        # The prompt and the output so far. It is replaced whole, since several threads may ask.
        self._tokens = np.array(prompt, np.int32)

    def after(self, output: Sequence[int], confirmed: int, drafts: Sequence[int]) -> list[int]:
        """The ids that are banned after the first `confirmed` of `output` and then `drafts`."""
        tokens = self._tokens
        if new := output[len(tokens) - self._prompt_length : confirmed]:
            tokens = np.concatenate([tokens, np.array(new, np.int32)])
            self._tokens = tokens
        tokens = tokens[: self._prompt_length + confirmed]
        if len(drafts):
            tokens = np.concatenate([tokens, np.asarray(drafts, np.int32)])
        if len(tokens) < self._size:
            return []
        # Where the n-grams end whose other tokens match the latest ones, as far as compared.
        if self._size == 1:
            ends = np.arange(len(tokens))
        else:
            ends = np.flatnonzero(tokens[self._size - 2 : -1] == tokens[-1]) + self._size - 1
        for back in range(2, self._size):
            if not len(ends):
                break
            ends = ends[tokens[ends - back] == tokens[-back]]
        banned: list[int] = np.unique(tokens[ends]).tolist()
        return banned
