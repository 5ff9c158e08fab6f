"""Which tokens lie inside a cutoff: how many, which ids, and their logits."""

import numpy as np

from samplepool.sampling.cpu.jit import inline, kernel
from samplepool.sampling.cpu.kernels.rows import BLOCK, Table, any_row, prefetch_block, read_block
from samplepool.sampling.cpu.memory import Pointer, pointer
from samplepool.sampling.cpu.simd import LANES, count_bits, lowest_bit, set_lanes


@inline
def _compare(
    logits: Pointer, start: int, width: int, least: float, last_index: int
) -> tuple[int, int]:
    """For one block, a bit for each larger logit, and one for each equal one up to `last_index`."""
    prefetch_block(logits, start)
    first, second, third, fourth = read_block(logits, start, width)
    larger = set_lanes(first > least) | set_lanes(second > least) << LANES
    larger |= set_lanes(third > least) << 2 * LANES | set_lanes(fourth > least) << 3 * LANES
    equal = set_lanes(first == least) | set_lanes(second == least) << LANES
    equal |= set_lanes(third == least) << 2 * LANES | set_lanes(fourth == least) << 3 * LANES
    eligible = min(last_index, width - 1) + 1 - start
    if eligible < BLOCK:
        equal &= (1 << max(eligible, 0)) - 1
    return larger, equal


@kernel
def walk(
    claimed: Table,
    addresses: Table,
    maxima: Table,
    width: int,
    first_id: int,
    least_logits: Table,
    last_ids: Table,
    numbers: Table,
    found: Table,
    members: Table,
) -> None:
    """Go through the tokens inside each row's cutoff, in order of id.

    `members` gets the first ids, as many as fit. `found` is [rows, 3]: the count of logits above
    the cutoff's, the count of equal ones that it keeps, and the id of the `numbers`-th equal one.
    """
    while True:
        row = any_row(claimed, len(addresses))
        if row < 0:
            return
        logits = pointer(addresses[row], np.float32)
        least = least_logits[row]
        above = 0
        ties = 0
        nth = -1
        listed = 0
        for block in range(maxima.shape[1]):
            if maxima[row, block] < least:
                continue
            larger, equal = _compare(logits, block * BLOCK, width, least, last_ids[row] - first_id)
            inside = larger | equal
            while inside and listed < members.shape[1]:
                members[row, listed] = first_id + block * BLOCK + lowest_bit(inside)
                inside &= inside - 1
                listed += 1
            before = ties
            above += count_bits(larger)
            ties += count_bits(equal)
            if before < numbers[row] <= ties:
                for _ in range(numbers[row] - before - 1):
                    equal &= equal - 1
                nth = first_id + block * BLOCK + lowest_bit(equal)
        found[row, 0] = above
        found[row, 1] = ties
        found[row, 2] = nth


@kernel
def look_up(addresses: Table, width: int, first_id: int, token_ids: Table, out: Table) -> None:
    """Write the logits of [rows, n] ids to `out`, with -inf for ids in other slices."""
    for row in range(len(addresses)):
        logits = pointer(addresses[row], np.float32)
        for column in range(token_ids.shape[1]):
            index = token_ids[row, column] - first_id
            out[row, column] = logits[index] if 0 <= index < width else -np.inf
