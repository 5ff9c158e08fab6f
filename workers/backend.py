"""The narrow interface between a shard's bookkeeping and a model on some device."""

from collections.abc import Set
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from samplepool.sampling.results import Tensor
from samplepool.workers.messages import ShardInfo
from samplepool.workers.weights.adapter import AdapterStore
from samplepool.workers.weights.source import WeightSource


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
    # [tokens] the slot of each one's adapter, or 0. It is None if no token has an adapter.
    # Tokens with the same adapter are adjacent.
    adapters: NDArray[np.int32] | None = None
    # As `block_tables`, in shape and index, for the layers that have `ShardInfo.window`. An entry
    # that is behind the window of a row's first token here is 0, or names a block that another row
    # may have filled since, perhaps with NaN. None in a batch that is made by hand, as for a
    # warm-up, means that `block_tables` serves for these layers too.
    window_tables: NDArray[np.int32] | None = None
    # [tokens, 2] if `ShardInfo.num_states` is set: the recurrent state that each token reads, and
    # the one that it writes. To read 0 is to start from zeros. A token that writes 0 runs for the
    # second time, and is the last one in the state that it reads.
    states: NDArray[np.int32] | None = None


class UpdatableWeights(Protocol):
    """See `WeightStore`, which all back ends use but vLLM's."""

    def stage(self, source: WeightSource, names: Set[str]) -> None: ...

    def discard(self) -> None: ...

    def update(self, source: WeightSource, names: Set[str]) -> None: ...

    def release(self, keep_on_host: bool) -> None: ...


class Backend(Protocol):
    """One shard's part of a model, loaded on a device, with its KV cache."""

    @property
    def info(self) -> ShardInfo: ...

    @property
    def weights(self) -> UpdatableWeights: ...

    @property
    def adapters(self) -> AdapterStore | None:
        """None if `max_loras` is 0."""

    def release_cache(self) -> None:
        """Give back the memory of the KV cache and of steps. The weights have been released."""

    def restore_cache(self) -> None:
        """Get ready for steps again, with a cache of the same size. The weights are back."""

    def routed_experts(self, tokens: int) -> Tensor:
        """The experts of the last batch's `tokens`, as integers of [tokens, routed layers, top_k].

        It covers this stage's layers that have a router, with each token's ids in rising order.
        The next `execute` may overwrite it. Only a model with experts is asked.
        """

    def execute(self, batch: FlatBatch, hidden: Tensor | None = None) -> Tensor:
        """Run the batch, and cache its keys and values.

        Returns logits of the shape [sampled, len(info.vocabulary)], which the next call may
        overwrite. In a pipeline, a stage before the last returns [tokens, hidden] activations
        instead, and the next stage takes them as `hidden`.
        """
