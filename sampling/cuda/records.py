"""What the host tells the kernels of each row, built for all rows at once."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from samplepool.sampling import settings as needs
from samplepool.sampling.cuda.kernels.search import LOGIT_ROUNDS
from samplepool.sampling.cuda.launches import ALL_ROUNDS, Plan
from samplepool.sampling.cuda.layout import LINE
from samplepool.sampling.primitives import TINY_NUCLEUS
from samplepool.sampling.snapshot import Snapshot

Lines = NDArray[Any]
ANY_LOGPROBS = needs.RAW_LOGPROBS | needs.TEMPERATURE_LOGPROBS | needs.PROCESSED_LOGPROBS


def plain_lines(logits: torch.Tensor) -> Lines:
    """For the logits as they are."""
    lines, numbers = np.zeros(len(logits), LINE), np.arange(len(logits))
    lines["address"] = logits.data_ptr() + numbers * (logits.stride(0) * logits.element_size())
    lines["source"], lines["limit"], lines["temperature"] = numbers, logits.shape[1], 1
    return lines


def draw_lines(logits: torch.Tensor, step: Snapshot, span: range) -> Lines:
    lines, rows = plain_lines(logits), len(step)
    settings = step.settings.view(np.uint8).reshape(rows, -1)
    lines.view(np.uint8).reshape(rows, -1)[:, : settings.shape[1]] = settings
    lines["limit"] = len(range(span.start, min(span.stop, step.batch.token_limit)))
    lines["position"] = step.positions
    return lines


def plan_draw(lines: Lines, step: Snapshot, few: int, split: bool, cutoffs: bool) -> Plan:
    """Mark the rows whose cutoff has to be searched for. `cutoffs` asks for that of every row.

    The others' programs find a top-k of a `few` alone, and draw until a winner is in the nucleus.
    """
    top_k, top_p, patched = (
        lines["top_k"],
        lines["top_p"],
        step.needs & (needs.PENALTIES | needs.BIAS),
    )
    searched = np.full(len(lines), True) if split else (top_k > few) | (top_p < TINY_NUCLEUS)
    exact = lines["needs"] & needs.EXACT_TOP_K != 0
    if cutoffs or step.needs & (needs.PROCESSED_LOGPROBS | needs.SAMPLING_MASK):
        told = cutoffs | (lines["needs"] & (needs.PROCESSED_LOGPROBS | needs.SAMPLING_MASK) != 0)
        searched |= told & (exact | (top_p < 1))
    if not searched.any():
        return Plan(bool(patched), 0, 0)
    lines["searched"] = searched
    by_count = ALL_ROUNDS if exact[searched].any() else LOGIT_ROUNDS * bool(top_k[searched].any())
    return Plan(bool(patched), by_count, ALL_ROUNDS * bool((top_p[searched] < 1).any()))


def report_lines(lines: Lines, counts: NDArray[Any] | int) -> Lines:
    """Turn copies of a draw's lines into a report's, which lists the `counts` likeliest tokens."""
    lines["top_k"], lines["searched"] = counts, True
    lines["greedy"] = True  # The scan needs no noise.
    return lines


def logprob_lines(lines: Lines, width: int) -> Lines:
    lines["survivors_only"] = lines["needs"] & needs.PROCESSED_LOGPROBS
    raw = lines["needs"] & needs.RAW_LOGPROBS != 0
    unedited = {"patched": 0, "replaced": 0, "mask_address": 0, "temperature": 1, "limit": width}
    for name, value in unedited.items():
        lines[name][raw] = value
    return report_lines(lines, lines["logprobs"])
