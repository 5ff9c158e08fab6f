"""Bias, penalties and masks. They change a copy of the row, unless it may be edited in place."""

import numpy as np

from samplepool.sampling.cpu.jit import inline, routine
from samplepool.sampling.cpu.kernels.rows import AHEAD, BLOCK, Table, read
from samplepool.sampling.cpu.kernels.seen import COUNT_WORDS
from samplepool.sampling.cpu.memory import Pointer, data, pointer, prefetch, store_first
from samplepool.sampling.cpu.simd import ALL_LANES, LANES, mask_of, where
from samplepool.sampling.settings import PENALTIES

Float = np.float32

STALE = np.float32(np.inf)  # In place of a block's maximum, if an edit may have changed that.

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
def apply_mask(logits: Pointer, copy: Pointer, width: int, first_id: int, edits: np.record) -> None:
    """Write the masked row to `copy`, which is `logits` itself for an edit in place.

    It comes before `adjust`. That gives the same result as the specification's order, since -inf
    stays -inf.
    """
    mask = pointer(edits.mask, np.uint8)
    for at in range(0, width, LANES):
        prefetch(logits + at + AHEAD)
        # A slice need not start on a byte, so a vector's 16 bits may lie in three bytes.
        byte = (first_id + at) >> 3
        bits = np.int64(mask[byte]) | np.int64(mask[byte + 1]) << 8
        bits |= np.int64(mask[byte + 2]) << 16
        allowed = ALL_LANES & (int(bits) >> ((first_id + at) & 7))
        if allowed != ALL_LANES or not edits.in_place:
            values = where(mask_of(allowed), read(logits, at, width), -np.inf)
            store_first(copy + at, width - at, values)


@routine
def adjust(
    logits: Pointer,
    maxima: Pointer,
    width: int,
    first_id: int,
    setting: np.record,
    edits: np.record,
    seen: Table,
    seen_size: int,
) -> None:
    """Apply the bias and the penalties, and mark the block maxima that become STALE."""
    if not setting.bias_last:
        _add_bias(logits, maxima, width, first_id, edits)
    if setting.needs & PENALTIES:
        _penalize(logits, maxima, width, setting, edits, seen, seen_size)
    if setting.bias_last:
        _add_bias(logits, maxima, width, first_id, edits)


@inline
def _put(logits: Pointer, maxima: Pointer, index: int, logit: Float) -> None:
    top = maxima[index // BLOCK]
    maxima[index // BLOCK] = top if (logits[index] < top) & (logit < top) else STALE
    logits[index] = logit


@inline
def _add_bias(
    logits: Pointer, maxima: Pointer, width: int, first_id: int, edits: np.record
) -> None:
    token_ids = pointer(edits.bias_ids, np.int32)
    values = pointer(edits.bias_values, np.float32)
    for entry in range(edits.bias_count):
        index = token_ids[entry] - first_id
        if 0 <= index < width:
            _put(logits, maxima, index, logits[index] + values[entry])


@inline
def _penalize(
    logits: Pointer,
    maxima: Pointer,
    width: int,
    setting: np.record,
    edits: np.record,
    seen: Table,
    size: int,
) -> None:
    """Penalize the `size` tokens in `seen`, and the row's draft tokens, which `seen` lacks.

    An id from `width` on pads the output layer, and has no block maximum.
    """
    penalties = setting.repetition_penalty, setting.presence_penalty, setting.frequency_penalty
    last = setting.repetition_last
    if edits.depth:
        words = pointer(edits.draft_counts, np.int32)
        for at in range(0, (size + edits.depth) * COUNT_WORDS, COUNT_WORDS):
            if edits.depth < words[at + 2] and words[at] < width:
                index = words[at]
                count = np.float32(words[at + 1])
                _put(logits, maxima, index, _penalized(logits[index], count, penalties, last))
    else:
        indices = data(seen[0])
        counts = data(seen[1])
        for entry in range(size):
            index = indices[entry]
            count = np.float32(counts[entry])
            if index < width:
                _put(logits, maxima, index, _penalized(logits[index], count, penalties, last))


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
