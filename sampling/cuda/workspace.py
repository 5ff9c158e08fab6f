"""All the memory that a sampler's kernels use. It never moves, so graphs can be replayed on it."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from samplepool.sampling.cuda.histories import MOST_ARRIVALS, Histories
from samplepool.sampling.cuda.layout import BINS, HEADER_BYTES, LINE, LISTED, Layout
from samplepool.sampling.cuda.mask_pool import MaskPool
from samplepool.sampling.cuda.transfers import upload

DRAW, LOGPROBS, SURVIVORS = range(3)  # A step's tables. The last two are for reports.


class Capacity(NamedTuple):
    rows: int
    slots: int
    listed: int  # Tokens in one line of a report.


class Workspace:
    def __init__(self, span: range, capacity: Capacity, shards: int, device: torch.device) -> None:
        def empty(*shape: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
            return torch.empty(shape, dtype=dtype, device=device)

        self.span, self.capacity, self.device = span, capacity, device
        rows = capacity.rows
        self.histories = Histories(span, capacity.slots, device)
        self.masks = MaskPool(span, rows, device)
        size = HEADER_BYTES + rows * (LINE.itemsize + 4 * MOST_ARRIVALS)
        self.tables = [empty(size, dtype=torch.uint8) for _ in (DRAW, LOGPROBS, SURVIVORS)]
        layout = Layout.of(span, "float32", 1, 1)  # A room's parts depend on the span alone.
        self.rooms = empty(rows, layout.room, dtype=torch.int32)
        self.patches = self.rooms[:, layout.patches :][:, : len(span)].view(torch.float32)
        self.peaks, self.outcomes = empty(rows, 2), empty(rows, 2)
        self.cutoffs, self.winners, self.bins = empty(rows), empty(rows), empty(rows, BINS)
        self._shards, words = shards, shards * rows * (LISTED + capacity.listed)
        self._reports = {LOGPROBS: empty(words), SURVIVORS: empty(words)}

    def send(self, table: int, lines: NDArray[Any], news: NDArray[np.int32] | None = None) -> None:
        header = np.array([len(lines), 0, 0, 0], np.int32)
        parts = (header, lines) if news is None else (header, lines, news)
        content = np.concatenate([part.view(np.uint8) for part in parts])
        upload(content, self.tables[table][: len(content)])

    def reports(self, table: int, rows: int, listed: int) -> torch.Tensor:
        """[shards, rows, line]"""
        shape = self._shards, rows, LISTED + listed
        return self._reports[table][: shape[0] * shape[1] * shape[2]].view(shape)
