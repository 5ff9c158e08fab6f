from collections import defaultdict

import numpy as np
from cuda_shards import flat_batch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from samplepool.workers.cuda.schedule import (
    FIELDS,
    QUERY_ROWS,
    SPLIT_ROWS,
    AttentionSchedule,
    WorkItem,
)

LENGTH = 131_072
ROW = st.tuples(st.integers(0, 600) | st.integers(0, LENGTH - 70), st.sampled_from([1, 1, 4, 70]))


@settings(max_examples=60)
@given(
    rows=st.lists(ROW, min_size=1, max_size=12),
    group=st.sampled_from([1, 3, 4, 71]),
    kv_heads=st.sampled_from([1, 8, 40]),
    processors=st.sampled_from([4, 132]),
)
@example(rows=[(LENGTH - 1, 1)] * 12, group=4, kv_heads=8, processors=132)  # Too many parts.
def test_each_token_meets_each_of_its_blocks_once_and_all_fits_the_buffers(
    rows, group, kv_heads, processors
):
    schedule = AttentionSchedule(np.arange(kv_heads).repeat(group).tolist(), processors, LENGTH)
    heads = [head for _, first, count in schedule.packs for head in range(first, first + count)]
    assert heads == list(range(group * kv_heads))
    tables = np.arange(len(rows) * LENGTH // 64).reshape(len(rows), -1)
    batch = flat_batch([(slot, at, [0] * n) for slot, (at, n) in enumerate(rows)], tables)
    work = schedule.work(batch)
    assert len(work) <= schedule.longest_list(len(batch.slots), len(rows))

    met = defaultdict(list)
    for index, line in enumerate(work[FIELDS : (1 + work[0]) * FIELDS].reshape(-1, FIELDS)):
        item = WorkItem(*line.tolist())
        assert item.tokens * schedule.group <= (QUERY_ROWS if item.parts == 1 else SPLIT_ROWS)
        assert item.first_part <= index < item.first_part + item.parts
        assert item.parts == 1 or index < schedule.max_parts
        for nth, token in enumerate(range(item.token, item.token + item.tokens)):
            assert batch.positions[token] == item.position + nth
            met[token].append(work[item.table + item.start : item.table + item.stop])
    for token, (slot, position) in enumerate(zip(batch.slots, batch.positions, strict=True)):
        blocks = np.concatenate(met[token])
        assert len(blocks) > position // 64
        assert np.array_equal(blocks, tables[slot, : len(blocks)])
