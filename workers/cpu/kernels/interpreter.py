"""Run a recorded forward pass. Every thread of the team calls `run` once a step."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from samplepool.sampling.cpu.jit import inline, kernel
from samplepool.sampling.cpu.memory import Pointer, data, fetch_add
from samplepool.workers.cpu.kernels.attention import BLOCK_SIZE, attend, cache
from samplepool.workers.cpu.kernels.instructions import (
    ATTEND,
    CACHE,
    EMBED,
    LINEAR,
    MEET,
    NORM,
    ROPE,
    Instruction,
    Work,
)
from samplepool.workers.cpu.kernels.linear import linear, linear_tasks
from samplepool.workers.cpu.kernels.rowwise import copy, embed, norm, rope, row_of
from samplepool.workers.cpu.kernels.sync import meet, wait_for


@kernel
def run(
    program: NDArray[Any],
    work: Work,
    joined: NDArray[np.int64],
    claimed: NDArray[np.int64],
    finished: NDArray[np.int64],
) -> None:
    """The last three are zeroed counters: of the threads, and of each instruction's tasks."""
    threads = len(work.scratch)
    scratch = data(work.scratch[fetch_add(data(joined))])
    for index in range(len(program)):
        op = program[index]
        rows = len(work.sampled) if op.sampled else len(work.token_ids)
        tasks = _count_tasks(op, work, rows, threads)
        while True:
            task = fetch_add(data(claimed) + index)
            if task >= tasks:
                break
            if op.kind == LINEAR:
                linear(op, rows, threads, task, scratch)
            elif op.kind == ATTEND:
                attend(op, work, task, scratch)
            elif op.kind == MEET:
                meet(work.arrivals, work.rank)
            else:
                for row in range(task * rows // tasks, (task + 1) * rows // tasks):
                    _run_row(op, work, row, scratch)
            fetch_add(data(finished) + index)
        wait_for(data(finished) + index, tasks)


@inline
def _count_tasks(op: Instruction, work: Work, rows: int, threads: int) -> int:
    if rows == 0:
        return 0
    if op.kind == LINEAR:
        return linear_tasks(op, rows, threads)
    if op.kind == ATTEND:
        return int(op.kv_heads) * (len(work.spans) - 1)
    # Long runs of rows, since neighbouring tokens' keys share cache lines.
    return 1 if op.kind == MEET else min(-(-rows // 8), 2 * threads)


@inline
def _run_row(op: Instruction, work: Work, row: int, scratch: Pointer) -> None:
    position = work.positions[row]
    if op.kind == NORM:
        norm(op, row)
    elif op.kind == ROPE:
        rope(op, row, position)
    elif op.kind == CACHE:
        block = work.block_tables[work.slots[row], position // BLOCK_SIZE]
        cache(op, row, block, position % BLOCK_SIZE)
    elif op.kind == EMBED:
        embed(op, row, work.token_ids[row], position, scratch)
    else:
        source = row_of(op.x, op.x_stride, work.sampled[row])
        copy(source, row_of(op.out, op.out_stride, row), op.width)
