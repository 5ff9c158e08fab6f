"""A row's k largest logits, read from little more than k blocks."""

import numpy as np

from samplepool.sampling.cpu.jit import inline, kernel, routine
from samplepool.sampling.cpu.kernels.rows import BLOCK, Table, next_row, read
from samplepool.sampling.cpu.memory import Pointer, data, pointer, prefetch
from samplepool.sampling.cpu.simd import LANES, lowest_bit, set_lanes


@kernel
def largest(
    claimed: Table,
    addresses: Table,
    maxima: Table,
    width: int,
    first_id: int,
    counts: Table,
    out: Table,
) -> None:
    """Write each row's `counts` largest logits to `out`, which arrives filled with -inf.

    A row of `out` serves as a min-heap, first of the block maxima and then of the logits.
    """
    blocks = maxima.shape[1]
    while True:
        row = next_row(claimed, counts)
        if row < 0:
            return
        count = counts[row]
        logits = pointer(addresses[row], np.float32)
        heap = data(out[row])
        # k blocks reach the k-th largest maximum, so k logits do: only larger ones can matter.
        _offer(heap, count, data(maxima[row]), 0, blocks)
        bound = heap[0]
        for index in range(count):
            heap[index] = bound
        for block in range(blocks):
            if maxima[row, block] > bound:
                for offset in range(0, BLOCK, LANES):
                    prefetch(logits + block * BLOCK + offset)
        for block in range(blocks):
            if maxima[row, block] > heap[0]:
                _offer(heap, count, logits, block * BLOCK, min((block + 1) * BLOCK, width))


@routine
def _offer(heap: Pointer, size: int, values: Pointer, start: int, stop: int) -> None:
    """Put each of values[start:stop] that exceeds the heap's least value in its place."""
    for at in range(start, stop, LANES):
        hits = set_lanes(read(values, at, stop) > heap[0])
        while hits:
            value = values[at + lowest_bit(hits)]
            hits &= hits - 1
            if value > heap[0]:
                _replace_least(heap, size, value)


@inline
def _replace_least(heap: Pointer, size: int, value: float) -> None:
    parent = 0
    while 2 * parent + 1 < size:
        child = 2 * parent + 1
        # Step to the smaller child without a branch, which would often be mispredicted.
        child += heap[min(child + 1, size - 1)] < heap[child]
        if heap[child] >= value:
            break
        heap[parent] = heap[child]
        parent = child
    heap[parent] = value
