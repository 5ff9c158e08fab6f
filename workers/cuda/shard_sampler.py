"""The sampler of a shard that computes only a slice of the logits."""

import torch

from samplepool.sampling import settings as needs
from samplepool.sampling.batch import SamplingBatch
from samplepool.sampling.cuda.sampler import CudaSampler
from samplepool.sampling.cuda.step import StagedSample
from samplepool.sampling.primitives import Collective
from samplepool.sampling.results import Tensor
from samplepool.sampling.snapshot import Snapshot
from samplepool.workers.cuda.peers import ColumnGather


class ShardSampler(CudaSampler):
    """Draws from its slice, or gathers whole rows and draws from those. The bits are the same.

    To rank tokens over slices takes a gather for each round of a search, 13 for top-k with top-p.
    One gather of the logits costs less. All the shards of a stage construct this together.
    """

    def __init__(self, span: range, shards: Collective) -> None:
        super().__init__(span, shards)
        self._gather = ColumnGather(shards, len(span), self._device)
        self._whole = CudaSampler()

    def warm_up(
        self, vocab_size: int, max_slots: int, max_rows: int, dtype: torch.dtype = torch.float32
    ) -> None:
        super().warm_up(vocab_size, max_slots, max_rows, dtype)
        self._whole.warm_up(vocab_size, max_slots, max_rows, dtype)

    def stage(self, logits: Tensor, batch: SamplingBatch | Snapshot) -> StagedSample:
        logits, snapshot = self._checked(logits, batch)
        if _ranks_tokens(snapshot) and not _may_fail_on_one_shard(snapshot):
            return self._whole.stage(self._gather(logits), snapshot)
        return super().stage(logits, snapshot)


def _ranks_tokens(snapshot: Snapshot) -> bool:
    settings = snapshot.settings
    is_filtered = (settings["top_k"] > 0) | (settings["top_p"] < 1)
    lists_tokens = settings["logprobs"] > 0
    has_searches = snapshot.needs & (needs.SAMPLING_MASK | needs.ADAPTIVE)
    return bool((is_filtered | lists_tokens).any() or has_searches)


def _may_fail_on_one_shard(snapshot: Snapshot) -> bool:
    """A plugin runs on one shard, and a mask may be late on one. Slices exchange such news."""
    return bool(snapshot.needs & (needs.PROCESSORS | needs.OBSERVERS) or snapshot.mask_source)
