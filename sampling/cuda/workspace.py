"""All the memory that a sampler's kernels use. It never moves, so graphs can be replayed on it."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from samplepool._integers import ceil_div
from samplepool.sampling.cuda.histories import MOST_ARRIVALS, DeviceHistories
from samplepool.sampling.cuda.layout import (
    BINS,
    GROUP,
    HEADER_BYTES,
    LISTED,
    RECORD,
    SUMS,
    SamplerLayout,
)
from samplepool.sampling.cuda.mask_pool import MaskPool
from samplepool.sampling.cuda.transfers import upload
from samplepool.sampling.results import MAX_NAMED_TOKENS

# A step's tables: one for the draw, one for each kind of report, and one for the adaptive filters.
DRAW = 0
LOGPROBS = 1
SURVIVORS = 2
NARROWING = 3
TABLES = (DRAW, LOGPROBS, SURVIVORS, NARROWING)


class WorkspaceSize(NamedTuple):
    rows: int
    slots: int
    listed: int  # The most tokens that a report lists for one row.


class Workspace:
    def __init__(
        self, span: range, capacity: WorkspaceSize, shards: int, device: torch.device
    ) -> None:
        def empty(*shape: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
            return torch.empty(shape, dtype=dtype, device=device)

        self.span = span
        self.capacity = capacity
        self.device = device
        rows = capacity.rows
        self.histories = DeviceHistories(span, capacity.slots, device)
        self.masks = MaskPool(span, rows, device)
        size = HEADER_BYTES + rows * (RECORD.itemsize + 4 * MOST_ARRIVALS)
        self.tables = [empty(size, dtype=torch.uint8) for _ in TABLES]
        # The parts of a row's scratch depend on the span alone.
        layout = SamplerLayout.of(span, "float32", rows=1, stride=1)
        self.scratch = empty(rows, layout.scratch_words, dtype=torch.int32)
        self.patches = self.scratch[:, layout.patches :][:, : len(span)].view(torch.float32)
        self.peaks = empty(rows, 2)
        self.outcomes = empty(rows, 2)
        self.cutoffs = empty(rows)
        self.winners = empty(rows)
        self.bins = empty(rows, BINS)
        self.sums = empty(rows, SUMS)
        self.own_masks = empty(rows, ceil_div(len(span), GROUP))  # For the adaptive filters.
        self.named_ids = empty(rows, MAX_NAMED_TOKENS, dtype=torch.int32)
        self.named_keys = empty(rows, MAX_NAMED_TOKENS)
        self.named_ranks = empty(rows, MAX_NAMED_TOKENS)
        self._shards = shards
        words = shards * rows * (LISTED + capacity.listed)
        self._reports = {LOGPROBS: empty(words), SURVIVORS: empty(words)}

    def send(
        self, table: int, records: NDArray[Any], new_tokens: NDArray[np.int32] | None = None
    ) -> None:
        """Upload a table: the row count, the records, and any new tokens."""
        header = np.array([len(records), 0, 0, 0], np.int32)
        parts = (header, records) if new_tokens is None else (header, records, new_tokens)
        content = np.concatenate([part.view(np.uint8) for part in parts])
        upload(content, self.tables[table][: len(content)])

    def reports(self, table: int, rows: int, listed: int) -> torch.Tensor:
        """[shards, rows, columns]: the memory for a table's reports. See layout.py for columns."""
        shape = self._shards, rows, LISTED + listed
        return self._reports[table][: shape[0] * shape[1] * shape[2]].view(shape)
