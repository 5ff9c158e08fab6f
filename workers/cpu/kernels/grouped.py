"""Many small linear layers as one instruction: a layer's experts, or a matrix for each head.

A GROUP is followed by its MEMBERs. Each of those is written as a LINEAR is, and does not run by
itself. An expert takes the rows that SORT gave it, so one that has none is never read. A head takes
all the rows. With adapters, a GROUP_LORA_DOWN comes just before the GROUP.
"""

from typing import Any

from numpy.typing import NDArray

from samplepool.sampling.cpu.jit import inline, routine
from samplepool.sampling.cpu.memory import Pointer, data
from samplepool.workers.cpu.kernels.instructions import GROUP, CpuInputs, Instruction
from samplepool.workers.cpu.kernels.integers import ceil_div
from samplepool.workers.cpu.kernels.linear import block_rows, count_panels, multiply_block
from samplepool.workers.cpu.kernels.lora import project_down
from samplepool.workers.cpu.kernels.routing import sorting_of

_TASKS_PER_THREAD = 4  # At least. Experts have unequal numbers of rows.


@inline
def group_tasks(op: Instruction, work: CpuInputs) -> int:
    if op.kind != GROUP and not work.has_adapters:
        return 0
    return _members_in_use(op, work) * _count_parts(op, work)


@inline
def _members_in_use(op: Instruction, work: CpuInputs) -> int:
    return int(sorting_of(op, len(work.token_ids)).in_use[0]) if op.sorting else int(op.members)


@inline
def _count_parts(op: Instruction, work: CpuInputs) -> int:
    """Into how many tasks each member's panels are cut."""
    threads = len(work.scratch)
    if op.kind != GROUP or threads == 1:
        return 1
    return min(ceil_div(threads * _TASKS_PER_THREAD, _members_in_use(op, work)), count_panels(op))


@routine
def run_member(
    program: NDArray[Any], index: int, work: CpuInputs, task: int, scratch: Pointer
) -> None:
    """One task of the GROUP or the GROUP_LORA_DOWN at `index`."""
    op = program[index, 0]
    parts = _count_parts(op, work)
    member, part = divmod(task, parts)
    adapters = data(work.adapters)
    first_row = 0
    stop_row = len(work.token_ids)
    if op.sorting:
        sorting = sorting_of(op, len(work.token_ids))
        member = sorting.in_use[1 + member]
        adapters = sorting.adapters
        first_row = sorting.starts[member]
        stop_row = sorting.starts[member + 1]
    if op.kind != GROUP:
        project_down(program[index + 2 + member], adapters, first_row, stop_row)
        return
    variants = program[index + 1 + member]
    height = block_rows(variants[0], stop_row - first_row)
    for row in range(first_row, stop_row, height):
        end = min(row + height, stop_row)
        multiply_block(variants, adapters, work.has_adapters, row, end, part, parts, scratch)
