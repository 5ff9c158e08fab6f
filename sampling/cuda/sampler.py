"""The CUDA sampler's interface, over the host's kernels until the Triton ones replace them."""

import torch

from samplepool.sampling.cpu.sampler import CpuSampler
from samplepool.sampling.cpu.team import Team
from samplepool.sampling.primitives import Array, Collective
from samplepool.sampling.sampler import Sampler
from samplepool.sampling.split import SplitSampler, even_cuts


class CudaSampler(CpuSampler):
    def __init__(self, span: range | None = None, shards: Collective | None = None) -> None:
        super().__init__(Team(1), span, shards and _OverTensors(shards))

    @staticmethod
    def in_slices(count: int) -> Sampler:
        return SplitSampler(CpuSampler.of_slice, even_cuts(count))

    def warm_up(
        self, vocab_size: int, max_slots: int, max_rows: int, dtype: torch.dtype = torch.float32
    ) -> None:
        """The host's kernels compile on first use."""


class _OverTensors:
    def __init__(self, shards: Collective) -> None:
        self.rank, self.size, self._shards = shards.rank, shards.size, shards

    def all_gather(self, array: Array) -> Array:
        return self._shards.all_gather(torch.tensor(array)).numpy()

    def broadcast(self, array: Array) -> Array:
        return self._shards.broadcast(torch.tensor(array)).numpy()
