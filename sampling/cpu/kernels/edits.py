"""Bias, penalties and masks. They change a copy of the row, unless it may be edited in place."""

import numpy as np

from samplepool.sampling.cpu.jit import inline, routine
from samplepool.sampling.cpu.kernels.rows import AHEAD, Table, read
from samplepool.sampling.cpu.kernels.seen import COUNT_WORDS
from samplepool.sampling.cpu.memory import Pointer, data, pointer, prefetch, store_first
from samplepool.sampling.cpu.simd import ALL_LANES, LANES, mask_of, where
from samplepool.sampling.settings import PENALTIES

Float = np.float32

# What a row needs beyond its settings. The first four are addresses, and 0 where there is nothing.
EDITS = np.dtype(
    [
        ("mask", np.int64),
        ("bias_ids", np.int64),
        ("bias_values", np.int64),
        ("draft_counts", np.int64),  # The slot's list from `seen.count_drafts`.
        ("bias_count", np.int64),  # How many ids have a bias.
        ("depth", np.int64),  # How many draft tokens come before this row of logits.
        ("in_place", np.int64),  # Whether the caller's logits may be overwritten.
    ]
)


@inline
def is_edited(setting: np.record, edits: np.record) -> bool:
    return bool(setting.needs & PENALTIES or edits.mask or edits.bias_count)


@routine
def edit(
    logits: Pointer,
    copy: Pointer,
    width: int,
    first_id: int,
    setting: np.record,
    edits: np.record,
    seen: Table,
    seen_size: int,
) -> None:
    """Write the edited row to `copy`, which is `logits` itself for an edit in place.

    The mask is applied first, in the pass that copies the row. That gives the same result as the
    specification's order, since -inf stays -inf.
    """
    mask = pointer(edits.mask, np.uint8)
    end = width if edits.mask or not edits.in_place else 0  # 0 if there is nothing to write.
    for at in range(0, end, LANES):
        prefetch(logits + at + AHEAD)
        allowed = ALL_LANES
        if edits.mask:
            # A slice need not start on a byte, so a vector's 16 bits may lie in three bytes.
            byte = (first_id + at) >> 3
            bits = np.int64(mask[byte]) | np.int64(mask[byte + 1]) << 8
            bits |= np.int64(mask[byte + 2]) << 16
            allowed &= int(bits) >> ((first_id + at) & 7)
        if allowed != ALL_LANES or not edits.in_place:
            values = where(mask_of(allowed), read(logits, at, width), -np.inf)
            store_first(copy + at, width - at, values)
    if not setting.bias_last:
        _add_bias(copy, width, first_id, edits)
    if setting.needs & PENALTIES:
        _penalize(copy, setting, edits, seen, seen_size)
    if setting.bias_last:
        _add_bias(copy, width, first_id, edits)


@inline
def _add_bias(logits: Pointer, width: int, first_id: int, edits: np.record) -> None:
    token_ids = pointer(edits.bias_ids, np.int32)
    values = pointer(edits.bias_values, np.float32)
    for entry in range(edits.bias_count):
        if 0 <= token_ids[entry] - first_id < width:
            logits[token_ids[entry] - first_id] += values[entry]


@inline
def _penalize(
    logits: Pointer, setting: np.record, edits: np.record, seen: Table, size: int
) -> None:
    """Penalize the `size` tokens in `seen`, and the row's draft tokens, which `seen` lacks."""
    penalties = setting.repetition_penalty, setting.presence_penalty, setting.frequency_penalty
    last = setting.repetition_last
    if edits.depth:
        words = pointer(edits.draft_counts, np.int32)
        for at in range(0, (size + edits.depth) * COUNT_WORDS, COUNT_WORDS):
            if edits.depth < words[at + 2]:
                index = words[at]
                count = np.float32(words[at + 1])
                logits[index] = _penalized(logits[index], count, penalties, last)
    else:
        indices = data(seen[0])
        counts = data(seen[1])
        for entry in range(size):
            index = indices[entry]
            logits[index] = _penalized(logits[index], np.float32(counts[entry]), penalties, last)


@inline
def _penalized(
    logit: Float, count: Float, penalties: tuple[Float, Float, Float], repetition_last: bool
) -> Float:
    repetition, presence, frequency = penalties
    if not repetition_last:
        logit = _scaled(logit, repetition)
    logit = logit - frequency * count - presence * min(count, np.float32(1))
    return _scaled(logit, repetition) if repetition_last else logit


@inline
def _scaled(logit: Float, repetition: Float) -> Float:
    # One of the two terms is 0. A branch on the sign would be mispredicted half the time.
    return max(logit, np.float32(0)) / repetition + min(logit, np.float32(0)) * repetition
