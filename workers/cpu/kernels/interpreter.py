"""Run a recorded forward pass. Every thread of the team calls `run` once a step."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from samplepool.sampling.cpu.jit import inline, kernel
from samplepool.sampling.cpu.memory import Pointer, data, fetch_add
from samplepool.workers.cpu.kernels.attention import attend
from samplepool.workers.cpu.kernels.delta import convolution_tasks, convolve, delta, gates
from samplepool.workers.cpu.kernels.grouped import group_tasks, run_member
from samplepool.workers.cpu.kernels.instructions import (
    ATTEND,
    BARRIER,
    CACHE,
    COMBINE,
    CONVOLVE,
    DELTA,
    DISPATCH,
    EMBED,
    GATES,
    GROUP,
    GROUP_LORA_DOWN,
    JOIN_HEADS,
    LINEAR,
    LORA_DOWN,
    NARROW,
    NORM,
    POINTWISE,
    ROPE,
    ROUTE,
    SCORE,
    SOFTCAP,
    SOFTMAX,
    SORT,
    CpuInputs,
    Instruction,
)
from samplepool.workers.cpu.kernels.integers import ceil_div
from samplepool.workers.cpu.kernels.kv_cache import BLOCK_SIZE, block_table, cache
from samplepool.workers.cpu.kernels.linear import linear, linear_tasks
from samplepool.workers.cpu.kernels.lora import DOWN_ROWS, project_down
from samplepool.workers.cpu.kernels.pointwise import join_heads, pointwise, softcap
from samplepool.workers.cpu.kernels.routing import combine, dispatch, route, sort
from samplepool.workers.cpu.kernels.rowwise import copy, embed, narrow, norm, rope, row_of
from samplepool.workers.cpu.kernels.split_attention import attend_part, is_split, split_tasks
from samplepool.workers.cpu.kernels.sync import barrier, wait_for


@kernel
def run(
    program: NDArray[Any],
    work: CpuInputs,
    joined: NDArray[np.int64],
    claimed: NDArray[np.int64],
    finished: NDArray[np.int64],
) -> None:
    """Run the instructions in order. Each is cut into tasks, which the threads claim one by one.

    A thread goes on to the next instruction once all of this one's tasks are finished. The last
    three arguments are zeroed counters: of the threads that have started, and for each instruction,
    of its tasks that are claimed and finished.
    """
    threads = len(work.scratch)
    scratch = data(work.scratch[fetch_add(data(joined))])
    index = 0
    while index < len(program):
        variants = program[index]
        op = variants[0]
        adapters = data(work.sampled_adapters if op.sampled else work.adapters)
        rows = len(work.sampled) if op.sampled else len(work.token_ids)
        tasks = _count_tasks(op, work, rows, threads)
        while tasks:
            task = fetch_add(data(claimed) + index)
            if task >= tasks:
                break
            if op.kind == LINEAR:
                linear(variants, adapters, work.has_adapters, rows, threads, task, scratch)
            elif op.kind == LORA_DOWN:
                first_row = task * DOWN_ROWS
                project_down(variants, adapters, first_row, min(first_row + DOWN_ROWS, rows))
            elif op.kind in (GROUP, GROUP_LORA_DOWN):
                run_member(program, index, work, task, scratch)
            elif op.kind == SORT:
                sort(op, rows, adapters)
            elif op.kind in (SCORE, SOFTMAX, ATTEND) and is_split(op, work):
                attend_part(op, work, task, scratch)
            elif op.kind == ATTEND:
                attend(op, work, task, scratch)
            elif op.kind == CONVOLVE:
                convolve(variants, work, task)
            elif op.kind == DELTA:
                delta(op, work, task)
            elif op.kind == BARRIER:
                barrier(work.arrivals, work.rank)
            else:
                for row in range(task * rows // tasks, (task + 1) * rows // tasks):
                    _run_row(variants[adapters[row]], work, row, scratch)
            fetch_add(data(finished) + index)
        wait_for(data(finished) + index, tasks)
        index += 1 + op.members if op.kind == GROUP else 1


@inline
def _count_tasks(op: Instruction, work: CpuInputs, rows: int, threads: int) -> int:
    if rows == 0:
        return 0
    if op.kind == LINEAR:
        return linear_tasks(op, rows, threads)
    if op.kind == LORA_DOWN:
        return ceil_div(rows, DOWN_ROWS) if work.has_adapters else 0
    if op.kind in (SCORE, SOFTMAX):
        return split_tasks(op, work) if is_split(op, work) else 0
    if op.kind == ATTEND:
        if is_split(op, work):
            return split_tasks(op, work)
        return int(op.kv_heads) * (len(work.spans) - 1)
    if op.kind == CONVOLVE:
        return convolution_tasks(op, work)
    if op.kind == DELTA:
        return int(op.members) * (len(work.runs) - 1)
    if op.kind in (GROUP, GROUP_LORA_DOWN):
        return group_tasks(op, work)
    if op.kind in (BARRIER, SORT):
        return 1
    # Each task has a long run of tokens, since neighbouring tokens' keys share cache lines.
    return min(ceil_div(rows, 8), 2 * threads)


@inline
def _run_row(op: Instruction, work: CpuInputs, row: int, scratch: Pointer) -> None:
    position = work.positions[row]
    if op.kind == NORM:
        norm(op, row)
    elif op.kind == NARROW:
        narrow(op, row)
    elif op.kind == ROPE:
        rope(op, row, position)
    elif op.kind == CACHE:
        block = block_table(op, work, row)[position // BLOCK_SIZE]
        cache(op, row, block, position % BLOCK_SIZE)
    elif op.kind == EMBED:
        embed(op, row, work.token_ids[row], position, scratch)
    elif op.kind == POINTWISE:
        pointwise(op, row)
    elif op.kind == ROUTE:
        route(op, row, scratch)
    elif op.kind == DISPATCH:
        dispatch(op, row, len(work.token_ids))
    elif op.kind == COMBINE:
        combine(op, row, len(work.token_ids))
    elif op.kind == GATES:
        gates(op, row)
    elif op.kind == SOFTCAP:
        softcap(op, row)
    elif op.kind == JOIN_HEADS:
        join_heads(op, row)
    else:  # SELECT
        source = row_of(op.x, op.x_stride, work.sampled[row])
        copy(source, row_of(op.out, op.out_stride, row), op.width)
