"""A gather between shards that share no memory. The recorded pass stops for it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from samplepool.sampling.primitives import Collective
from samplepool.workers.cpu.buffers import Buffer


class Gather(NamedTuple):
    before: int  # The instruction that needs it.
    buffer: Buffer
    part: range  # This shard's columns, or for an embedding its token ids.
    by_token: bool


class Exchange:
    def __init__(self, gather: Gather, shards: Collective) -> None:
        self.before = gather.before
        self._gather, self._shards = gather, shards
        self._parts = shards.all_gather(np.array([gather.part.start, gather.part.stop])).tolist()

    def run(self, token_ids: NDArray[np.int32]) -> None:
        _, buffer, own, by_token = self._gather
        rows = buffer.memory[: len(token_ids), : buffer.width]
        if by_token:
            for (start, stop), theirs in zip(
                self._parts, self._shards.all_gather(rows), strict=True
            ):
                held = (start <= token_ids) & (token_ids < stop)
                rows[held] = theirs[held]
            return
        padded = np.zeros((len(rows), max(stop - start for start, stop in self._parts)), np.float32)
        padded[:, : len(own)] = rows[:, own.start : own.stop]
        for (start, stop), theirs in zip(self._parts, self._shards.all_gather(padded), strict=True):
            rows[:, start:stop] = theirs[:, : stop - start]
