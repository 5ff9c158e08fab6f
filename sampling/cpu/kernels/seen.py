"""Search and update the lists of seen tokens that `SeenTokens` keeps."""

from samplepool.sampling.cpu.jit import inline, kernel
from samplepool.sampling.cpu.kernels.rows import Table
from samplepool.sampling.cpu.memory import Pointer, data, load
from samplepool.sampling.cpu.simd import LANES, lowest_bit, set_lanes

# A count, in a list for rows after drafts, has three words: the token's index in the slice, how
# often it was output, and the depth from which a later count of the same token takes its place.
COUNT_WORDS = 3
_NEVER = 2**31 - 1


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


@kernel
def count_drafts(
    entries: Table,
    sizes: Table,
    slots: Table,
    drafts: Table,
    lengths: Table,
    first_id: int,
    latest: Table,
    counts: Table,
) -> None:
    """Write a list to `counts` for each of `slots`, which has `lengths` of the `drafts`.

    A list has a count for each of the slot's entries, and then one for each draft. So the row after
    d drafts reads d more than the slot's size, and one list serves all depths.

    `latest` is scratch space for where each token's last count is: -1 for each id of the slice.
    """
    place = 0
    draft = 0
    for number in range(len(slots)):
        slot = slots[number]
        first_place = place
        for entry in range(sizes[slot]):
            counts[place, 0] = entries[slot, 0, entry]
            counts[place, 1] = entries[slot, 1, entry]
            counts[place, 2] = _NEVER
            latest[entries[slot, 0, entry]] = place
            place += 1
        for depth in range(1, lengths[number] + 1):
            index = drafts[draft] - first_id
            counts[place, 0] = index
            counts[place, 1] = 1
            counts[place, 2] = 0  # No row uses the count of a token in another slice.
            if 0 <= index < len(latest):
                if latest[index] >= first_place:
                    counts[place, 1] += counts[latest[index], 1]
                    counts[latest[index], 2] = depth
                counts[place, 2] = _NEVER
                latest[index] = place
            place += 1
            draft += 1
