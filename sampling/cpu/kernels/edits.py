"""Bias, penalties and masks. They change a copy of the row, unless the caller has given it up."""

import numpy as np

from samplepool.sampling.cpu.jit import inline, routine
from samplepool.sampling.cpu.kernels.rows import AHEAD, Table, read
from samplepool.sampling.cpu.kernels.seen import find
from samplepool.sampling.cpu.memory import Pointer, data, pointer, prefetch, store_first
from samplepool.sampling.cpu.simd import ALL_LANES, LANES, mask_of, where
from samplepool.sampling.settings import PENALTIES

Float = np.float32

# What a row needs beyond its settings. The first four are addresses, and 0 where there is nothing.
_FIELDS = "mask", "bias_ids", "bias_values", "drafts", "biases", "depth", "in_place"
EDITS = np.dtype([(name, np.int64) for name in _FIELDS])


@inline
def is_edited(setting: np.record, edits: np.record) -> bool:
    return bool(setting.needs & PENALTIES or edits.mask or edits.biases)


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
    """Masks go first, in the same pass as the copy. The result is the same, as -inf stays -inf."""
    mask = pointer(edits.mask, np.uint8)
    for at in range(0, width if edits.mask or not edits.in_place else 0, LANES):
        prefetch(logits + at + AHEAD)
        allowed = ALL_LANES
        if edits.mask:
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
        _penalize(copy, width, first_id, setting, edits, seen, seen_size)
    if setting.bias_last:
        _add_bias(copy, width, first_id, edits)


@inline
def _add_bias(logits: Pointer, width: int, first_id: int, edits: np.record) -> None:
    token_ids, values = pointer(edits.bias_ids, np.int32), pointer(edits.bias_values, np.float32)
    for entry in range(edits.biases):
        if 0 <= token_ids[entry] - first_id < width:
            logits[token_ids[entry] - first_id] += values[entry]


@inline
def _penalize(
    logits: Pointer,
    width: int,
    first_id: int,
    setting: np.record,
    edits: np.record,
    seen: Table,
    size: int,
) -> None:
    # Drafts are not among the seen tokens. Their logits wait in the room behind their ids.
    drafts = pointer(edits.drafts, np.int32)
    unpenalized = pointer(edits.drafts, np.float32) + edits.depth
    for draft in range(edits.depth):
        if 0 <= drafts[draft] - first_id < width:
            unpenalized[draft] = logits[drafts[draft] - first_id]

    penalties = setting.repetition_penalty, setting.presence_penalty, setting.frequency_penalty
    last, indices, counts = setting.repetition_last, data(seen[0]), data(seen[1])
    for entry in range(size):
        index = indices[entry]
        logits[index] = _penalized(logits[index], np.float32(counts[entry]), penalties, last)

    for draft in range(edits.depth):
        index = drafts[draft] - first_id
        if 0 <= index < width:
            entry = find(indices, size, index)
            count = counts[entry] if entry < size else 0
            for other in range(edits.depth):
                count += drafts[other] == drafts[draft]
            logits[index] = _penalized(unpenalized[draft], np.float32(count), penalties, last)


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
