"""Take each token to its experts, and their outputs back to it. grouped.py does the products.

ROUTE chooses a token's experts and their weights. SORT gives each (token, expert) pair a row, with
each expert's rows together. DISPATCH copies the tokens to those rows, and after the products
COMBINE adds up each token's rows in order of expert id. A row's place never enters its bits.
"""

from typing import NamedTuple

import numpy as np

from samplepool.sampling.cpu.jit import inline, routine
from samplepool.sampling.cpu.maths import maximum
from samplepool.sampling.cpu.memory import Pointer, load_first, pointer, store_first
from samplepool.sampling.cpu.simd import (
    LANES,
    fma,
    lane_numbers,
    max_lanes,
    splat,
    sum_lanes,
    where,
)
from samplepool.workers.cpu.kernels.activations import exp, sigmoid
from samplepool.workers.cpu.kernels.instructions import SIGMOID, Instruction
from samplepool.workers.cpu.kernels.rowwise import copy, row_of

ROUTE_SCRATCH = 5  # Floats for each expert.
_OPEN, _CHOSEN, _BARRED = range(3)


class Sorting(NamedTuple):
    """What SORT writes: arrays of int32, which follow one another from `op.sorting` on."""

    in_use: Pointer  # How many experts have rows, and then those experts.
    starts: Pointer  # Each expert's first row, and then the number of rows.
    places: Pointer  # [tokens, top_k] each pair's row.
    adapters: Pointer  # Each row's slot.


def sorting_bytes(experts: int, pairs: int) -> int:
    return 4 * 2 * (experts + 1 + pairs)


@inline
def sorting_of(op: Instruction, tokens: int) -> Sorting:
    in_use = pointer(op.sorting, np.int32)
    starts = in_use + (op.members + 1)
    places = starts + (op.members + 1)
    return Sorting(in_use, starts, places, places + tokens * op.top_k)


@routine
def route(op: Instruction, token: int, scratch: Pointer) -> None:
    """From a token's logits in x, write its experts to `ids` and their weights to `out`."""
    experts = op.members
    logits = row_of(op.x, op.x_stride, token)
    scores = scratch
    states = scores + experts
    keys = logits
    total = np.float32(1)
    for expert in range(experts):
        states[expert] = _OPEN
    if op.activation == SIGMOID:
        keys = states + experts
        _sigmoid_scores(op, logits, scores, keys)
        if op.top_groups < op.groups:
            _bar_groups(op, keys, states, keys + experts)
    else:
        total = _softmax_scores(logits, scores, experts)
    _choose(keys, states, experts, op.top_k)

    ids = pointer(op.ids, np.int32) + token * op.top_k
    chosen = 0
    chosen_total = np.float32(0)
    for expert in range(experts):
        if states[expert] == _CHOSEN:
            ids[chosen] = expert
            chosen_total += scores[expert]
            chosen += 1
    weights = row_of(op.out, op.out_stride, token)
    for index in range(op.top_k):
        weight = scores[ids[index]] / (chosen_total if op.renormalizes else total) * op.scalar
        if op.weights:
            weight *= pointer(op.weights, np.float32)[ids[index]]
        weights[index] = weight


@inline
def _softmax_scores(logits: Pointer, scores: Pointer, count: int) -> np.float32:
    """Write them unnormalized, and return their total."""
    peaks = splat(np.float32(-np.inf))
    for at in range(0, count, LANES):
        peaks = maximum(load_first(logits + at, count - at, -np.inf), peaks)
    peak = max_lanes(peaks)
    totals = splat(np.float32(0))
    for at in range(0, count, LANES):
        own = exp(load_first(logits + at, count - at, 0) - peak, 1.0)
        store_first(scores + at, count - at, own)
        totals += where(lane_numbers() < count - at, own, 0)
    total: np.float32 = sum_lanes(totals)
    return total


@inline
def _sigmoid_scores(op: Instruction, logits: Pointer, scores: Pointer, keys: Pointer) -> None:
    for at in range(0, op.members, LANES):
        left = op.members - at
        own = sigmoid(load_first(logits + at, left, 0))
        store_first(scores + at, left, own)
        if op.bias:
            own += load_first(pointer(op.bias, np.float32) + at, left, 0)
        store_first(keys + at, left, own)


@inline
def _bar_groups(op: Instruction, keys: Pointer, states: Pointer, scratch: Pointer) -> None:
    size = op.members // op.groups
    group_keys = scratch
    group_states = scratch + op.groups
    for group in range(op.groups):
        best = second = np.float32(-np.inf)
        for expert in range(group * size, (group + 1) * size):
            second = max(second, min(best, keys[expert]))
            best = max(best, keys[expert])
        group_keys[group] = best + second
        group_states[group] = _OPEN
    _choose(group_keys, group_states, op.groups, op.top_groups)
    for expert in range(op.members):
        if group_states[expert // size] != _CHOSEN:
            states[expert] = _BARRED


@routine
def _choose(keys: Pointer, states: Pointer, count: int, wanted: int) -> None:
    """Mark those with the highest keys. Even among NaN it marks as many as are `wanted`."""
    for _ in range(wanted):
        best = -1
        highest = np.float32(0)
        for index in range(count):
            if (best < 0 or keys[index] > highest) and states[index] == _OPEN:
                best = index
                highest = keys[index]
        states[best] = _CHOSEN


@routine
def sort(op: Instruction, tokens: int, adapters: Pointer) -> None:
    """A counting sort. It keeps the tokens' order, so rows with one adapter stay together."""
    sorting = sorting_of(op, tokens)
    starts = sorting.starts
    ids = pointer(op.ids, np.int32)
    pairs = tokens * op.top_k
    for expert in range(op.members + 1):
        starts[expert] = 0
    for pair in range(pairs):
        starts[ids[pair]] += 1
    in_use = 0
    end = 0
    for expert in range(op.members + 1):
        if starts[expert]:
            in_use += 1
            sorting.in_use[in_use] = expert
        end += starts[expert]
        starts[expert] = end
    sorting.in_use[0] = in_use
    # Each expert's rows are handed out from its end, which leaves its start.
    for pair in range(pairs - 1, -1, -1):
        row = starts[ids[pair]] - 1
        starts[ids[pair]] = row
        sorting.places[pair] = row
        sorting.adapters[row] = adapters[pair // op.top_k]


@routine
def dispatch(op: Instruction, token: int, tokens: int) -> None:
    places = sorting_of(op, tokens).places + token * op.top_k
    for index in range(op.top_k):
        target = row_of(op.out, op.out_stride, places[index])
        copy(row_of(op.x, op.x_stride, token), target, op.width)


@routine
def combine(op: Instruction, token: int, tokens: int) -> None:
    places = sorting_of(op, tokens).places + token * op.top_k
    weights = row_of(op.times, op.times_stride, token)
    for at in range(0, op.width, LANES):
        left = op.width - at
        total = splat(np.float32(0))
        for index in range(op.top_k):
            output = row_of(op.x, op.x_stride, places[index])
            total = fma(weights[index], load_first(output + at, left, 0), total)
        if op.y:
            total += load_first(row_of(op.y, op.y_stride, token) + at, left, 0)
        store_first(row_of(op.out, op.out_stride, token) + at, left, total)
