"""Build the records that tell the kernels about each row, for all rows at once."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from samplepool.sampling import settings as needs
from samplepool.sampling.cuda.kernels.search import LOGIT_ROUNDS
from samplepool.sampling.cuda.launches import ALL_ROUNDS, DrawPlan
from samplepool.sampling.cuda.layout import RECORD
from samplepool.sampling.primitives import TINY_NUCLEUS
from samplepool.sampling.results import NO_TOKEN
from samplepool.sampling.snapshot import Snapshot

Records = NDArray[Any]
_NEEDS_CUTOFF = needs.PROCESSED_LOGPROBS | needs.SAMPLING_MASK


def plain_records(logits: torch.Tensor) -> Records:
    """Records for the logits as they are, at temperature 1."""
    records = np.zeros(len(logits), RECORD)
    numbers = np.arange(len(logits))
    records["address"] = logits.data_ptr() + numbers * (logits.stride(0) * logits.element_size())
    records["source"] = numbers
    records["limit"] = logits.shape[1]
    records["temperature"] = 1
    return records


def draw_records(logits: torch.Tensor, snapshot: Snapshot, span: range) -> Records:
    records = plain_records(logits)
    rows = len(snapshot)
    # A record starts with the row's settings, so one copy of bytes fills all those fields.
    settings = snapshot.settings.view(np.uint8).reshape(rows, -1)
    records.view(np.uint8).reshape(rows, -1)[:, : settings.shape[1]] = settings
    records["limit"] = len(range(span.start, min(span.stop, snapshot.batch.token_limit)))
    records["position"] = snapshot.positions
    if snapshot.forced is not None:
        records["forced"] = snapshot.forced != NO_TOKEN
        records["forced_token"] = snapshot.forced
    return records


def is_patched(snapshot: Snapshot) -> bool:
    return bool(snapshot.needs & (needs.PENALTIES | needs.BIAS))


def plan_draw(
    records: Records, snapshot: Snapshot, register_tiles: int, split: bool, cutoffs: bool
) -> DrawPlan:
    """Mark the rows whose cutoff needs the radix search, and choose the kernels to launch.

    The other rows are cheaper: one program finds a top-k of up to `register_tiles` by itself, and
    draws until a winner is inside the nucleus. That needs the whole row, so it cannot serve a
    `split` vocabulary, and it gives no exact cutoff. `cutoffs` asks for an exact one for every row.
    """
    top_k = records["top_k"]
    top_p = records["top_p"]
    patched = is_patched(snapshot)
    searched = (
        np.full(len(records), True) if split else (top_k > register_tiles) | (top_p < TINY_NUCLEUS)
    )
    exact = (records["needs"] & needs.EXACT_TOP_K) != 0
    if cutoffs or snapshot.needs & _NEEDS_CUTOFF:
        needs_cutoff = cutoffs | ((records["needs"] & _NEEDS_CUTOFF) != 0)
        searched |= needs_cutoff & (exact | (top_p < 1))
    if not searched.any():
        return DrawPlan(patched, top_k_rounds=0, top_p_rounds=0)
    records["searched"] = searched
    if exact[searched].any():
        top_k_rounds = ALL_ROUNDS
    elif top_k[searched].any():
        top_k_rounds = LOGIT_ROUNDS
    else:
        top_k_rounds = 0
    top_p_rounds = ALL_ROUNDS if (top_p[searched] < 1).any() else 0
    return DrawPlan(patched, top_k_rounds, top_p_rounds)


def narrowing_records(records: Records, own_masks: torch.Tensor) -> Records:
    """Turn copies of a draw's records into those that `KernelLauncher.narrow` takes."""
    records["first_mask_address"] = records["mask_address"]
    stride = own_masks.stride(0) * own_masks.element_size()
    records["mask_address"] = own_masks.data_ptr() + records["source"].astype(np.int64) * stride
    records["searched"] = True
    records["forced"] = True  # Nothing is drawn.
    return records


def report_records(records: Records, counts: NDArray[Any] | int) -> Records:
    """Turn copies of a draw's records into a report's, listing the `counts` likeliest tokens."""
    records["top_k"] = counts
    records["searched"] = True
    records["greedy"] = True  # The scan needs no noise.
    return records


def logprob_records(records: Records, width: int) -> Records:
    """As `report_records`, for the distribution that each row's `logprobs_mode` names."""
    records["survivors_only"] = records["needs"] & needs.PROCESSED_LOGPROBS
    unfiltered = needs.ADAPTIVE | needs.TEMPERATURE_LOGPROBS
    was_narrowed = records["needs"] & unfiltered == unfiltered
    records["mask_address"][was_narrowed] = records["first_mask_address"][was_narrowed]
    raw = (records["needs"] & needs.RAW_LOGPROBS) != 0
    unedited = {"patched": 0, "replaced": 0, "mask_address": 0, "temperature": 1, "limit": width}
    for name, value in unedited.items():
        records[name][raw] = value
    return report_records(records, records["logprobs"])
