"""One step: tell the device of it, launch, and wait once for the results."""

from collections.abc import Hashable

import numpy as np
import torch

from samplepool.sampling import settings as needs
from samplepool.sampling.cuda import reading
from samplepool.sampling.cuda.layout import power_of_two
from samplepool.sampling.cuda.records import (
    ANY_LOGPROBS,
    Lines,
    draw_lines,
    logprob_lines,
    plan_draw,
    report_lines,
)
from samplepool.sampling.cuda.runner import Kernels, list_size
from samplepool.sampling.cuda.transfers import OverArrays, capturing, download, uploaded
from samplepool.sampling.cuda.workspace import DRAW, LOGPROBS, SURVIVORS
from samplepool.sampling.outcome import Outcome
from samplepool.sampling.primitives import Array
from samplepool.sampling.results import MAX_MASK_TOKENS, NO_TOKEN, Logits, SampleResult
from samplepool.sampling.snapshot import Snapshot


class Step:
    """It lasts until its sampler's next call. Only plugins make it wait before `result`."""

    def __init__(
        self, kernels: Kernels, logits: torch.Tensor, step: Snapshot, cutoffs: bool = False
    ) -> None:
        self._kernels, self._logits, self._rows = kernels, logits, len(step)
        space = self._space = kernels.space
        self._launches = kernels.launches(logits.dtype, len(step))
        lines = self._lines = draw_lines(logits, step, space.span)
        few, split = self._launches.layout.few, kernels.shards.size > 1
        self._plan = plan_draw(lines, step, few, split, cutoffs)
        if masks := step.masks.allowed:
            lines["mask_address"][list(masks)] = space.masks.addresses(masks)
        self._news = space.histories.catch_up(step, lines) if self._plan.patched else None

        self._outcome = Outcome(step, OverArrays(kernels.shards, space.device), space.span)
        self._outcome.observe(self._penalized)
        self._outcome.process(self._masked, self._replace)
        if self._outcome.failures:  # One shard's broken row is broken on all.
            lines["failed"][list(self._outcome.failures)] = True
        space.send(DRAW, lines, self._news)

        self._reports: dict[int, tuple[Lines, int]] = {}
        if len(rows := step.rows_with(ANY_LOGPROBS)):
            self._ask(LOGPROBS, logprob_lines(lines[rows], len(space.span)))
        if len(rows := step.rows_with(needs.SAMPLING_MASK)):
            self._ask(SURVIVORS, report_lines(self._survivors(lines[rows]), MAX_MASK_TOKENS))

    @property
    def token_ids(self) -> torch.Tensor:
        """Where `launch` leaves the tokens on the device, with -1 for a row that has none."""
        return self._space.outcomes[: self._rows, 0]

    @property
    def key(self) -> Hashable:
        """A graph that captured `launch` can be replayed in its place in any step with this key."""
        asked = self._reports.items()
        reports = [(table, power_of_two(len(lines)), size) for table, (lines, size) in asked]
        return self._launches, self._plan, *reports

    def launch(self) -> None:
        """It copies nothing from or to the host, so a caller's graph can capture it."""
        self._draw()
        for table, (lines, listed) in self._reports.items():
            self._kernels.report(self._logits.dtype, len(lines), table, listed)

    def result(self) -> SampleResult:
        asked = self._reports.items()
        reports = (self._kernels.reports(len(lines), table, size) for table, (lines, size) in asked)
        outcomes, *told = download(self._space.outcomes[: self._rows], *reports)
        self._ran()
        (token_ids, empty), logprobs, masks = outcomes.T, {}, {}
        for (table, (lines, _)), report in zip(asked, told, strict=True):
            rows = lines["source"].tolist()
            if table == SURVIVORS:
                masks = dict(zip(rows, reading.survivors(report), strict=True))
            else:
                found = zip(rows, reading.logprobs(report, lines["temperature"]), strict=True)
                logprobs = {row: one for row, one in found if one}
                # Raw logits can be broken where a mask hid it from the draw.
                token_ids[list(set(rows) - logprobs.keys())] = NO_TOKEN
        return self._outcome.result(token_ids, empty, logprobs, masks)

    def probabilities(self) -> torch.Tensor:
        """This slice's part of the distribution, for a step made with `cutoffs`."""
        self._draw()
        shards, device = self._kernels.shards, self._space.device
        logits = self._spelled(self._survivors(self._lines.copy()))
        peak = shards.all_gather(torch.nn.functional.pad(logits, (0, 1), value=-np.inf).amax(1))
        temperatures = uploaded(self._lines["temperature"], torch.float32, device)
        weights = ((logits - peak.amax(0)[:, None]) / temperatures[:, None]).double().exp()
        total = shards.all_gather(weights.sum(1)).sum(0)[:, None]
        return torch.where(self.token_ids[:, None] == NO_TOKEN, 0, weights / total).float()

    def _draw(self) -> None:
        self._kernels.draw(self._logits.dtype, self._rows, self._plan)
        if not capturing(self._space.device):
            self._ran()

    def _ran(self) -> None:
        if self._plan.patched:
            self._space.histories.counted()

    def _ask(self, table: int, lines: Lines) -> None:
        self._space.send(table, lines)
        self._reports[table] = lines, list_size(int(lines["top_k"].max()))

    def _survivors(self, lines: Lines) -> Lines:
        lines["survivors_only"] = True
        return lines

    def _penalized(self, rows: Array) -> Logits:
        lines = self._lines[rows]
        lines["mask_address"], lines["limit"] = 0, len(self._space.span)
        return self._fetch(lines, observing=True)

    def _masked(self, rows: Array) -> Logits:
        return self._fetch(self._lines[rows], observing=False)

    def _fetch(self, lines: Lines, observing: bool) -> Logits:
        if self._plan.patched:
            self._space.send(DRAW, self._lines, self._news)
            self._launches.patch(observing)
            self._lines["news"] += self._lines["arrivals"]
            self._lines["arrivals"] = 0
        return download(self._spelled(lines))[0]

    def _replace(self, rows: Array, values: Logits) -> None:
        device, lines = self._space.device, self._lines
        places = uploaded(rows, torch.int64, device)
        self._space.patches.index_copy_(0, places, uploaded(values, torch.float32, device))
        lines["replaced"][rows], lines["patched"][rows], lines["mask_address"][rows] = True, 0, 0

    def _spelled(self, lines: Lines) -> torch.Tensor:
        space = self._space
        spelled = torch.empty(len(lines), len(space.span), dtype=torch.float32, device=space.device)
        space.send(LOGPROBS, lines)
        self._kernels.launches(self._logits.dtype, len(lines)).spell_out(LOGPROBS, spelled)
        return spelled
