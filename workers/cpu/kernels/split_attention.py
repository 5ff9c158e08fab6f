"""Attention for a few tokens with long histories, shared out over more threads than KV heads.

Each stage of attention.py becomes an instruction, and is cut where no sum crosses: SCORE by keys,
SOFTMAX by query heads, and ATTEND by the values' dimensions. So the bits are the same. The scores
pass between them in `op.scores`, which is [token, KV head, pair, key].
"""

import numpy as np

from samplepool._integers import round_up
from samplepool.sampling.cpu.jit import inline, routine
from samplepool.sampling.cpu.memory import Pointer
from samplepool.workers.cpu.kernels.attention import count_heads, mix, query_tile, score, softmax
from samplepool.workers.cpu.kernels.instructions import ATTEND, SCORE, CpuInputs, Instruction
from samplepool.workers.cpu.kernels.integers import ceil_div
from samplepool.workers.cpu.kernels.kv_cache import BLOCK_SIZE
from samplepool.workers.cpu.kernels.matrices.formats import PANEL
from samplepool.workers.cpu.kernels.matrices.tile import TILE_ROWS
from samplepool.workers.cpu.kernels.rowwise import row_of

_TASKS_PER_THREAD = 3  # With as many whole tasks, threads are seldom idle.
_FEWEST_KEYS = 128  # For fewer, two more waits cost more than they gain.


def score_rows(heads: int, threads: int) -> int:
    """The rows of `op.scores`, if up to `heads` read a KV head. A tile may write past its last."""
    return _TASKS_PER_THREAD * threads * round_up(heads, TILE_ROWS)


@inline
def is_split(op: Instruction, work: CpuInputs) -> bool:
    threads = len(work.scratch)
    tokens = len(work.token_ids)
    whole_tasks = op.kv_heads * tokens
    is_uneven = whole_tasks < _TASKS_PER_THREAD * threads and whole_tasks % threads != 0
    # Several tokens of one row are better off in one tile.
    is_decoding = tokens == len(work.spans) - 1
    return bool(is_uneven and is_decoding and min(work.positions[0], op.window) >= _FEWEST_KEYS)


@inline
def _count_parts(op: Instruction, work: CpuInputs) -> int:
    """Of one tile. `op.members` is the most query heads that read a KV head."""
    if op.kind == SCORE:
        return len(work.scratch)
    return ceil_div(op.value_dim, PANEL) if op.kind == ATTEND else min(int(op.members), TILE_ROWS)


@inline
def split_tasks(op: Instruction, work: CpuInputs) -> int:
    tiles = len(work.token_ids) * op.kv_heads * ceil_div(op.members, TILE_ROWS)
    return int(tiles * _count_parts(op, work))


@routine
def attend_part(op: Instruction, work: CpuInputs, task: int, scratch: Pointer) -> None:
    parts = _count_parts(op, work)
    tile_index, part = divmod(task, parts)
    reader, within = divmod(tile_index, ceil_div(op.members, TILE_ROWS))
    token, kv_head = divmod(reader, op.kv_heads)
    height = min(count_heads(op, kv_head) - within * TILE_ROWS, TILE_ROWS)
    if height <= 0:
        return
    tile = query_tile(op, work, kv_head, token, within * TILE_ROWS, height)
    stride = int(np.int64(op.scores_stride))
    scores = row_of(op.scores, stride, tile_index * TILE_ROWS)
    if op.kind == SCORE:
        blocks = ceil_div(tile.keys, BLOCK_SIZE)
        first, stop = part * blocks // parts, (part + 1) * blocks // parts
        score(op, tile, first, stop, scores, stride, scratch)
    elif op.kind == ATTEND:
        mix(op, tile, part * PANEL, scores, stride, scratch)
    elif part < height:
        softmax(op, tile, part, scores + part * stride)
