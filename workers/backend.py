"""The narrow interface between a shard's bookkeeping and a model on some device."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from samplepool.sampling.results import Tensor
from samplepool.workers.messages import ShardInfo


class FlatBatch(NamedTuple):
    """The tokens of one step, those of one row side by side and in order."""

    token_ids: NDArray[np.int32]  # [tokens]
    positions: NDArray[np.int32]  # [tokens]
    slots: NDArray[np.int32]  # [tokens] each token's line of `block_tables`
    sampled: NDArray[np.int32]  # the tokens whose logits are wanted
    block_tables: NDArray[np.int32]  # [slots, blocks]


class Backend(Protocol):
    @property
    def info(self) -> ShardInfo: ...

    def execute(self, batch: FlatBatch, hidden: Tensor | None = None) -> Tensor:
        """Cache the keys and values. Return [sampled, slice] logits, valid for this step.

        Between the stages of a pipeline, [tokens, hidden] activations go out and come in instead.
        """
