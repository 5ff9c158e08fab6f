import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from samplepool.workers.backend import FlatBatch
from samplepool.workers.vllm.requests import RequestChunk, VllmRequests, begun_blocks, places

BLOCK, WIDTH = 4, 3
SPANS = st.lists(st.integers(0, BLOCK * WIDTH), min_size=2, max_size=2, unique=True).map(sorted)
# So few blocks that a slot's table often begins as its last one did.
TABLES = st.lists(st.integers(1, 2), min_size=WIDTH, max_size=WIDTH)
STEPS = st.dictionaries(st.integers(0, 2), st.tuples(SPANS, TABLES), min_size=1)


def flat(step):
    tables = np.zeros((3, WIDTH), np.int32)
    tables[list(step)] = [table for _, table in step.values()]
    pairs = [(position, slot) for slot, (span, _) in step.items() for position in range(*span)]
    positions, slots = np.array(pairs, np.int32).T
    return FlatBatch(positions, positions, slots, positions[:0], tables)


@given(st.lists(STEPS, max_size=12))
def test_vllm_always_holds_the_blocks_that_a_step_reads(steps):
    requests, held = VllmRequests(3, BLOCK * WIDTH, BLOCK), {}
    for step in steps:
        for chunk, (slot, (span, table)) in zip(
            requests.chunks(flat(step)), step.items(), strict=True
        ):
            assert (chunk.name, chunk.computed, chunk.computed + chunk.tokens) == (str(slot), *span)
            held[slot] = chunk.blocks if chunk.is_new else held[slot] + chunk.blocks
            needed = -(-span[1] // BLOCK)
            assert held[slot][:needed] == table[:needed]
            assert len(held[slot]) <= WIDTH


def test_a_decoding_row_sends_only_its_new_blocks():
    requests = VllmRequests(3, BLOCK * WIDTH, BLOCK)
    chunks = [requests.chunks(flat({1: ((at, at + 1), [7, 8, 9])}))[0] for at in range(6)]
    assert [chunk.is_new for chunk in chunks] == [True] + [False] * 5
    assert [chunk.blocks for chunk in chunks] == [[7], [], [], [], [8], []]


def test_a_block_is_begun_by_the_step_that_writes_its_first_token():
    step = {0: ((3, 9), [1, 2, 3]), 1: ((5, 8), [4, 5, 6]), 2: ((0, 1), [7, 8, 9])}
    assert begun_blocks(flat(step), BLOCK) == [2, 3, 7]


def test_tokens_are_found_in_vllms_order():
    chunks = [RequestChunk("", 0, count, False, []) for count in (3, 1, 2)]
    lines, indices = places(chunks, [2, 0, 1])
    assert lines.tolist() == [2, 2, 2, 0, 1, 1]
    assert indices.tolist() == [3, 4, 5, 0, 1, 2]
