"""The narrow interface between a shard's bookkeeping and a model on some device."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from samplepool.sampling.results import Tensor
from samplepool.workers.messages import ShardInfo


class FlatBatch(NamedTuple):
    """The tokens of one step. The tokens of each row are adjacent, and in order."""

    token_ids: NDArray[np.int32]  # [tokens]
    positions: NDArray[np.int32]  # [tokens]
    slots: NDArray[np.int32]  # [tokens] each token's index into `block_tables`
    sampled: NDArray[np.int32]  # [sampled] the indices of the tokens whose logits are wanted
    block_tables: NDArray[np.int32]  # [slots, blocks]
    # The last step's tokens, on the device, if the host may not have seen them yet. The token id
    # ~i, which is negative, then stands for drawn[i].
    drawn: Tensor | None = None


class Backend(Protocol):
    """One shard's part of a model, loaded on a device, with its KV cache.

    Those that run `workers/models/` also have `weights`, a `WeightStore`. vLLM loads its own.
    """

    @property
    def info(self) -> ShardInfo: ...

    def execute(self, batch: FlatBatch, hidden: Tensor | None = None) -> Tensor:
        """Run the batch, and cache its keys and values.

        Returns logits of the shape [sampled, len(info.vocabulary)], which the next call may
        overwrite. In a pipeline, a stage before the last returns [tokens, hidden] activations
        instead, and the next stage takes them as `hidden`.
        """
