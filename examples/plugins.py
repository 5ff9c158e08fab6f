"""A logits processor and an observer. docs/plugins.md shows how to register and use them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def no_repeated_ngrams(logits: NDArray[np.float32], rows: Sequence[Any]) -> None:
    """No run of `size` tokens is output twice."""
    for values, row in zip(logits, rows, strict=True):
        lead, output = row.args.get("size", 3) - 1, row.output_token_ids
        for at in range(lead, len(output)):
            if output[at - lead : at] == output[len(output) - lead :]:
                values[output[at]] = -np.inf


def entropy(logits: NDArray[np.float32], rows: Sequence[Any]) -> NDArray[np.float32]:
    """Each row's entropy, in nats."""
    scores = logits - logits.max(1, keepdims=True)
    total = np.exp(scores).sum(1)
    return np.log(total) - (np.exp(scores) * scores).sum(1) / total
