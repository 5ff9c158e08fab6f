"""Gated DeltaNet, token by token, so that prefill and decode have one order of operations.

See `models.ops.DeltaLayer` for the arithmetic, and `FlatBatch.states` for which state a token reads
and writes. State 0 is never written, and so holds the zeros that a row starts from.
  convolution  [state, tap, column], the last inputs, with the latest token's own
  delta        [state, value head, panel, key dimension, 32 value dimensions]
"""

import numpy as np

from samplepool._integers import round_up
from samplepool.sampling.cpu.jit import inline, routine
from samplepool.sampling.cpu.memory import (
    Pointer,
    load,
    load_first,
    pointer,
    prefetch,
    store,
    store_first,
)
from samplepool.sampling.cpu.simd import LANES, Vector, fma, splat, sum_lanes, where
from samplepool.workers.cpu.kernels.activations import activate, exp, sigmoid
from samplepool.workers.cpu.kernels.instructions import SILU, CpuInputs, Instruction, Variants
from samplepool.workers.cpu.kernels.integers import ceil_div
from samplepool.workers.cpu.kernels.matrices.formats import PANEL
from samplepool.workers.cpu.kernels.rowwise import row_of

_EPSILON = 1e-6


def convolution_bytes(columns: int, taps: int) -> int:
    """What a convolution takes in one state."""
    return 4 * taps * columns


def matrix_bytes(key_dim: int, value_dim: int) -> int:
    """What one value head takes in one state."""
    return 4 * key_dim * round_up(value_dim, PANEL)


@inline
def convolution_tasks(op: Instruction, work: CpuInputs) -> int:
    return (len(work.runs) - 1) * _count_parts(op, work)


@inline
def _count_parts(op: Instruction, work: CpuInputs) -> int:
    return min(int(op.members), len(work.scratch))


@routine
def convolve(variants: Variants, work: CpuInputs, task: int) -> None:
    """The convolution and SiLU of some heads, for one row's tokens.

    Unless `op.scalar` is 0, each head is then scaled to that length.
    """
    parts = _count_parts(variants[0], work)
    run, part = divmod(task, parts)
    op = variants[work.adapters[work.runs[run]]]
    for token in range(work.runs[run], work.runs[run + 1]):
        for head in range(part * op.members // parts, (part + 1) * op.members // parts):
            out = row_of(op.out, op.out_stride, token) + head * op.depth
            squares = splat(np.float32(0))
            for at in range(0, op.depth, LANES):
                mixed = _mix_taps(op, work, token, head * op.depth + at, op.depth - at)
                values = activate(mixed, SILU)
                store_first(out + at, op.depth - at, values)
                squares = fma(values, values, squares)
            if op.scalar:
                scale = op.scalar / np.sqrt(sum_lanes(squares) + np.float32(_EPSILON))
                for at in range(0, op.depth, LANES):
                    left = op.depth - at
                    store_first(out + at, left, load_first(out + at, left, 0) * scale)


@inline
def _mix_taps(op: Instruction, work: CpuInputs, token: int, column: int, count: int) -> Vector:
    """Move the token's input into the state, unless it is there, and weigh the state's inputs."""
    taps = op.window
    written = work.states[token, 1]
    source = row_of(op.keys, taps * op.width, work.states[token, 0]) + column
    target = row_of(op.keys, taps * op.width, written) + column
    total = splat(np.float32(0))
    for tap in range(taps):
        if not written:
            inputs = load_first(source + tap * op.width, count, 0)
        else:
            own = row_of(op.x, op.x_stride, token) + column
            inputs = load_first(source + (tap + 1) * op.width if tap + 1 < taps else own, count, 0)
            store_first(target + tap * op.width, count, inputs)
        total = fma(inputs, load_first(row_of(op.weights, op.width, tap) + column, count, 0), total)
    return total


@routine
def gates(op: Instruction, row: int) -> None:
    """Each head's decay, from the steps in x, and then each one's strength, from y."""
    heads = op.members
    out = row_of(op.out, op.out_stride, row)
    for at in range(0, heads, LANES):
        left = heads - at
        steps = load_first(row_of(op.x, op.x_stride, row) + at, left, 0)
        steps += load_first(pointer(op.bias, np.float32) + at, left, 0)
        rates = exp(load_first(pointer(op.weights, np.float32) + at, left, 0), 1.0)
        store_first(out + at, left, exp(rates * _softplus(steps), -1.0))
        strengths = load_first(row_of(op.y, op.y_stride, row) + at, left, 0)
        store_first(out + (heads + at), left, sigmoid(strengths))


@inline
def _softplus(x: Vector) -> Vector:
    """max(x, 0) + log(1 + u), where u = exp(-|x|). The logarithm is 2 atanh(u / (2 + u))."""
    u = exp(where(x < 0, x, 0 - x), 1.0)
    z = u / (u + 2)
    series = splat(np.float32(0))
    for power in range(15, 0, -2):  # z is at most a third, so later terms would be rounded away.
        series = fma(series, z * z, np.float32(2 / power))
    return fma(series, z, where(x < 0, 0, x))


@routine
def delta(op: Instruction, work: CpuInputs, task: int) -> None:
    """One value head, for one row's tokens. x has the queries, y the keys and `times` the values.

    A panel's columns depend on no others. So all the tokens pass over one panel, which stays in the
    first-level cache, before the next.
    """
    run, head = divmod(task, op.members)
    key_column = pointer(op.first_heads, np.int64)[head] * op.depth
    panels = ceil_div(op.value_dim, PANEL)
    floats = op.depth * PANEL
    for panel in range(panels):
        offset = (head * panels + panel) * floats
        column = head * op.value_dim + panel * PANEL
        left = op.value_dim - panel * PANEL
        for token in range(work.runs[run], work.runs[run + 1]):
            source = row_of(op.keys, op.members * panels * floats, work.states[token, 0]) + offset
            target = row_of(op.keys, op.members * panels * floats, work.states[token, 1]) + offset
            query = row_of(op.x, op.x_stride, token) + key_column
            if work.states[token, 1]:
                key = row_of(op.y, op.y_stride, token) + key_column
                value = row_of(op.times, op.times_stride, token) + column
                own_gates = row_of(op.gates, op.gates_stride, token) + head
                decay = own_gates[0]
                strength = own_gates[op.members]
                low, high = _recall(key, source, op.depth)
                low = (load_first(value, left, 0) - low * decay) * strength
                high = (load_first(value + LANES, left - LANES, 0) - high * decay) * strength
                low, high = _update(query, key, decay, low, high, source, target, op.depth)
            else:
                low, high = _read(query, source, op.depth)
            out = row_of(op.out, op.out_stride, token) + column
            store_first(out, left, low)
            store_first(out + LANES, left - LANES, high)


@inline
def _recall(key: Pointer, panel: Pointer, lines: int) -> tuple[Vector, Vector]:
    """key @ panel. Even and odd lines have sums of their own, which hides an addition's latency."""
    low = high = odd_low = odd_high = splat(np.float32(0))
    for line in range(0, lines - 1, 2):
        pair = panel + line * PANEL
        low = fma(load(pair), key[line], low)
        high = fma(load(pair + LANES), key[line], high)
        odd_low = fma(load(pair + PANEL), key[line + 1], odd_low)
        odd_high = fma(load(pair + (PANEL + LANES)), key[line + 1], odd_high)
    if lines % 2:
        last = panel + (lines - 1) * PANEL
        low = fma(load(last), key[lines - 1], low)
        high = fma(load(last + LANES), key[lines - 1], high)
    return low + odd_low, high + odd_high


@inline
def _update(
    query: Pointer,
    key: Pointer,
    decay: np.float32,
    low_change: Vector,
    high_change: Vector,
    source: Pointer,
    target: Pointer,
    lines: int,
) -> tuple[Vector, Vector]:
    """target = decay * source + outer(key, change). Returns query @ target."""
    low = high = splat(np.float32(0))
    for line in range(lines):
        at = line * PANEL
        # A decoding row's state comes from memory, so the next panel is fetched meanwhile.
        prefetch(source + (lines * PANEL + at))
        prefetch(source + (lines * PANEL + at + LANES))
        own_key = key[line]
        own_query = query[line]
        new_low = fma(low_change, own_key, load(source + at) * decay)
        new_high = fma(high_change, own_key, load(source + (at + LANES)) * decay)
        store(target + at, new_low)
        store(target + (at + LANES), new_high)
        low = fma(new_low, own_query, low)
        high = fma(new_high, own_query, high)
    return low, high


@inline
def _read(query: Pointer, panel: Pointer, lines: int) -> tuple[Vector, Vector]:
    """query @ panel, with the bits that `_update` gave when it wrote the panel."""
    low = high = splat(np.float32(0))
    for line in range(lines):
        low = fma(load(panel + line * PANEL), query[line], low)
        high = fma(load(panel + (line * PANEL + LANES)), query[line], high)
    return low, high
