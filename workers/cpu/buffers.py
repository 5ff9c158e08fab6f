"""Where a recorded pass keeps its tensors. A buffer's memory is reused once it is dead."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samplepool._integers import round_up
from samplepool.sampling.cpu.simd import LANES
from samplepool.workers.cpu.kernels.lora import LORA_ROWS
from samplepool.workers.cpu.kernels.matrices.tile import TILE_ROWS

Allocator = Callable[[int], NDArray[np.uint8]]


@dataclass(eq=False, kw_only=True)
class Buffer:
    """The output of one instruction: float32, with a row for each token."""

    width: int
    rows: int
    sampled: bool  # It has rows only for the tokens whose logits are wanted.
    written: int  # The index of the instruction that fills it.
    last_read: int  # The index of the last instruction that reads it.
    rows_per_token: int = 1  # Between DISPATCH and COMBINE, a token has a row for each expert.
    shared: bool = False  # Every shard writes its own columns, which start at `own_column`.
    own_column: int = 0
    memory: Any = None  # [rows, stride], once `place` has run.


@dataclass(frozen=True)
class CpuValue:
    """Some columns of a buffer: the `T` of the CPU's `Ops`. `column` counts from `own_column`."""

    buffer: Buffer
    width: int
    column: int = 0

    def columns(self, columns: range) -> "CpuValue":
        return CpuValue(self.buffer, len(columns), self.column + columns.start)

    @property
    def array(self) -> NDArray[np.float32]:
        start = self.buffer.own_column + self.column
        array: NDArray[np.float32] = self.buffer.memory[:, start : start + self.width]
        return array


def place(
    buffers: Sequence[Buffer], barriers: Sequence[int], private: Allocator, shared: Allocator
) -> None:
    """Give memory to `buffers`, which are in the order in which they are written.

    `barriers` has the indices of the BARRIER instructions.
    """
    # By kind of buffer: each piece of memory, and the last instruction that needs its content.
    pieces: dict[tuple[int, int, bool], list[tuple[Any, int]]] = defaultdict(list)
    for buffer in buffers:
        alike = pieces[buffer.width, buffer.rows, buffer.shared]
        free = [index for index, (_, until) in enumerate(alike) if until < buffer.written]
        if free:
            buffer.memory, _ = alike.pop(free[0])
        else:
            buffer.memory = _allocate(buffer, shared if buffer.shared else private)
        alike.append((buffer.memory, _busy_until(buffer, barriers)))


def _busy_until(buffer: Buffer, barriers: Sequence[int]) -> int:
    if not buffer.shared:
        return buffer.last_read
    # Only a barrier proves that the slowest shard has read it too.
    return next((at for at in barriers if at > buffer.last_read), np.iinfo(np.int64).max)


def _allocate(buffer: Buffer, allocate: Allocator) -> NDArray[np.float32]:
    rows = buffer.rows + max(TILE_ROWS, LORA_ROWS)  # A tile reads past the last row.
    stride = round_up(buffer.width, LANES) + LANES  # The extra keeps rows in different cache sets.
    return allocate(rows * stride * 4).view(np.float32).reshape(rows, stride)
