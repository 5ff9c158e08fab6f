"""Notice that an output has fallen into a loop, for `repetition_detection`."""

import numpy as np

from samplepool.sampling.params import RepetitionDetectionParams


class RepetitionDetector:
    """Follows one choice's output. A token costs the same however long the output or the loop."""

    def __init__(self, params: RepetitionDetectionParams) -> None:
        most = params.max_pattern_size
        least = max(params.min_pattern_size, 1)
        self._recent = np.full(most, -1)  # The latest token comes first.
        # For each size of pattern: how many tokens in a row equal the one that far before them.
        self._matches = np.zeros(most - least + 1, np.int64)
        self._needed = np.arange(least, most + 1) * (params.min_count - 1)

    def add(self, token_id: int) -> bool:
        """Whether the output now ends with a pattern that comes `min_count` times in a row."""
        earlier = self._recent[-len(self._matches) :]
        self._matches = np.where(earlier == token_id, self._matches + 1, 0)
        self._recent[1:] = self._recent[:-1]
        self._recent[0] = token_id
        return bool((self._matches >= self._needed).any())
