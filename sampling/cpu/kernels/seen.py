"""Search and update the lists of seen tokens that `SeenTokens` keeps."""

from samplepool.sampling.cpu.jit import inline, kernel
from samplepool.sampling.cpu.kernels.rows import Table
from samplepool.sampling.cpu.memory import Pointer, data, load
from samplepool.sampling.cpu.simd import LANES, lowest_bit, set_lanes


@inline
def find(indices: Pointer, size: int, index: int) -> int:
    """Where `index` is among the first `size` of `indices`, or else `size`."""
    for at in range(0, size, LANES):
        matches = set_lanes(load(indices + at) == index)
        if matches:
            return int(min(at + lowest_bit(matches), size))
    return size


@kernel
def count_tokens(entries: Table, sizes: Table, arrivals: Table, first_id: int, width: int) -> None:
    """Add the [n, 2] (slot, token id) pairs in `arrivals` to the slots' lists, which have room."""
    for arrival in range(len(arrivals)):
        slot = arrivals[arrival, 0]
        index = arrivals[arrival, 1] - first_id
        if not 0 <= index < width:
            continue
        size = sizes[slot]
        entry = find(data(entries[slot, 0]), size, index)
        if entry == size:
            entries[slot, 0, entry] = index
            entries[slot, 1, entry] = 0
            sizes[slot] = size + 1
        entries[slot, 1, entry] += 1
