from collections import defaultdict

import numpy as np
from cuda_shards import flat_batch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from samplepool.workers.cuda.schedule import (
    FIELDS,
    SPLIT_ROWS,
    AttentionSchedule,
    WorkItem,
)
from samplepool.workers.models.ops import AttentionLayer

LENGTH = 131_072
ROW = st.tuples(st.integers(0, 600) | st.integers(0, LENGTH - 70), st.sampled_from([1, 1, 4, 70]))


@settings(max_examples=60)
@given(
    rows=st.lists(ROW, min_size=1, max_size=12),
    group=st.sampled_from([1, 3, 4, 71]),
    kv_heads=st.sampled_from([1, 8, 40]),
    processors=st.sampled_from([4, 132]),
    head_dim=st.sampled_from([128, 512]),
    window=st.sampled_from([None, None, 1, 100, 4096]),
)
# Too many parts.
@example(rows=[(LENGTH - 1, 1)] * 12, group=4, kv_heads=8, processors=132, head_dim=64, window=None)
def test_each_token_meets_each_of_its_blocks_once_and_all_fits_the_buffers(
    rows, group, kv_heads, processors, head_dim, window
):
    layer = AttentionLayer(0, head_dim, np.arange(kv_heads).repeat(group).tolist(), 1, window)
    schedule = AttentionSchedule(layer, processors, LENGTH)
    heads = [head for _, first, count in schedule.packs for head in range(first, first + count)]
    assert heads == list(range(group * kv_heads))
    tables = np.arange(len(rows) * LENGTH // 64).reshape(len(rows), -1)
    batch = flat_batch([(slot, at, [0] * n) for slot, (at, n) in enumerate(rows)], tables)
    work = schedule.work(batch)
    assert len(work) <= schedule.longest_list(len(batch.slots), len(rows))

    def first_seen(position):
        return max(position + 1 - (window or LENGTH), 0) // 64

    met = defaultdict(list)
    for index, line in enumerate(work[FIELDS : (1 + work[0]) * FIELDS].reshape(-1, FIELDS)):
        item = WorkItem(*line.tolist())
        assert item.tokens * schedule.group <= (schedule.rows if item.parts == 1 else SPLIT_ROWS)
        assert item.first_part <= index < item.first_part + item.parts
        assert item.parts == 1 or index < schedule.max_parts
        start = max(item.start, first_seen(item.position))
        assert start < item.stop
        for nth, token in enumerate(range(item.token, item.token + item.tokens)):
            assert batch.positions[token] == item.position + nth
            met[token].append(work[item.table + start : item.table + item.stop])
    for token, (slot, position) in enumerate(zip(batch.slots, batch.positions, strict=True)):
        blocks = np.concatenate(met[token])
        first = blocks[0] - tables[slot, 0]
        assert first <= first_seen(position)
        assert first + len(blocks) > position // 64
        assert np.array_equal(blocks, tables[slot, first : first + len(blocks)])
