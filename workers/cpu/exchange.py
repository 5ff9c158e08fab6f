"""A gather between shards that share no memory. The recorded pass stops for it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from samplepool.sampling.primitives import Collective
from samplepool.workers.cpu.buffers import Buffer


class Gather(NamedTuple):
    """A point in the program at which every shard needs all shards' parts of a buffer."""

    before: int  # The index of the instruction that needs it.
    buffer: Buffer
    part: range  # This shard's columns, or its token ids if `by_token`.
    by_token: bool  # For an embedding, where a shard has the whole rows of some tokens.


class SocketGather:
    """Carries out a `Gather` over sockets. All shards must construct it together."""

    def __init__(self, gather: Gather, shards: Collective) -> None:
        self.before = gather.before
        self._gather = gather
        self._shards = shards
        # [start, stop] of each shard's part, by rank.
        self._parts = shards.all_gather(np.array([gather.part.start, gather.part.stop])).tolist()

    def run(self, token_ids: NDArray[np.int32]) -> None:
        buffer = self._gather.buffer
        rows = buffer.memory[: len(token_ids) * buffer.rows_per_token, : buffer.width]
        if self._gather.by_token:
            self._gather_tokens(rows, token_ids)
        else:
            self._gather_columns(rows)

    def _gather_tokens(self, rows: NDArray[np.float32], token_ids: NDArray[np.int32]) -> None:
        for (start, stop), theirs in zip(self._parts, self._shards.all_gather(rows), strict=True):
            held = (start <= token_ids) & (token_ids < stop)
            rows[held] = theirs[held]

    def _gather_columns(self, rows: NDArray[np.float32]) -> None:
        own = self._gather.part
        widest = max(stop - start for start, stop in self._parts)
        padded = np.zeros((len(rows), widest), np.float32)  # All shards must send the same shape.
        padded[:, : len(own)] = rows[:, own.start : own.stop]
        for (start, stop), theirs in zip(self._parts, self._shards.all_gather(padded), strict=True):
            rows[:, start:stop] = theirs[:, : stop - start]
