"""Where a recorded pass keeps its tensors. A buffer's memory is reused once it is dead."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samplepool.sampling.cpu.simd import LANES
from samplepool.workers.cpu.kernels.tile import TILE_ROWS

Allocator = Callable[[int], NDArray[np.uint8]]


@dataclass(eq=False)
class Buffer:
    width: int
    rows: int
    sampled: bool
    written: int  # The instruction that fills it.
    last_read: int
    shared: bool = False  # Every shard writes its own columns, which start at `own_column`.
    own_column: int = 0
    memory: Any = None  # [rows, stride], once placed


@dataclass(frozen=True)
class Value:
    """A tensor of the recorded pass. `column` counts from its buffer's `own_column`."""

    buffer: Buffer
    width: int
    column: int = 0

    @property
    def array(self) -> NDArray[np.float32]:
        start = self.buffer.own_column + self.column
        array: NDArray[np.float32] = self.buffer.memory[:, start : start + self.width]
        return array


def place(
    buffers: Sequence[Buffer], meetings: Sequence[int], private: Allocator, shared: Allocator
) -> None:
    """Give memory to `buffers`, which are in the order written. `meetings` lists the MEETs."""
    owners: dict[tuple[int, int, bool], list[tuple[Any, int]]] = defaultdict(list)
    for buffer in buffers:
        busy_until = buffer.last_read
        if buffer.shared:
            # Only a meeting proves that the slowest shard has read it too.
            busy_until = next((at for at in meetings if at > busy_until), np.iinfo(np.int64).max)
        alike = owners[buffer.width, buffer.rows, buffer.shared]
        free = next((index for index, (_, until) in enumerate(alike) if until < buffer.written), -1)
        if free >= 0:
            buffer.memory = alike.pop(free)[0]
        else:
            # A tile reads past the last row. The extra vector keeps rows in different cache sets.
            rows, stride = buffer.rows + TILE_ROWS, -(-buffer.width // LANES) * LANES + LANES
            memory = (shared if buffer.shared else private)(rows * stride * 4)
            buffer.memory = memory.view(np.float32).reshape(rows, stride)
        alike.append((buffer.memory, busy_until))
