"""One sampling step: upload its tables, launch the kernels, and wait once for the results."""

from collections.abc import Hashable

import numpy as np
import torch

from samplepool.sampling import settings as needs
from samplepool.sampling.cuda import reading
from samplepool.sampling.cuda.layout import power_of_two
from samplepool.sampling.cuda.records import (
    Records,
    draw_records,
    is_patched,
    logprob_records,
    narrowing_records,
    plan_draw,
    report_records,
)
from samplepool.sampling.cuda.runner import KernelRunner, list_size
from samplepool.sampling.cuda.transfers import (
    DeviceEvent,
    Download,
    NumpyCollective,
    capturing,
    download,
    upload,
    uploaded,
)
from samplepool.sampling.cuda.workspace import DRAW, LOGPROBS, NARROWING, SURVIVORS
from samplepool.sampling.outcome import StepOutcome
from samplepool.sampling.primitives import Array
from samplepool.sampling.results import (
    MAX_MASK_TOKENS,
    MAX_NAMED_TOKENS,
    NO_TOKEN,
    Logits,
    SampleResult,
)
from samplepool.sampling.snapshot import Snapshot


class StagedSample:
    """A step whose tables are on the device. Call `launch`, and then `result`.

    It is valid until its sampler's next call. Nothing before `result` waits for the device, unless
    a row has a plugin. `cutoffs` has the draw find every row's exact cutoff, for `probabilities`.
    """

    def __init__(
        self, runner: KernelRunner, logits: torch.Tensor, snapshot: Snapshot, cutoffs: bool = False
    ) -> None:
        workspace = runner.workspace
        self._runner = runner
        self._workspace = workspace
        self._logits = logits
        self._rows = len(snapshot)
        self._vocab_size = snapshot.batch.vocab_size
        self._launcher = runner.launcher(logits.dtype, len(snapshot))

        records = draw_records(logits, snapshot, workspace.span)
        self._records = records
        self._patched = is_patched(snapshot)
        if masks := snapshot.masks.allowed:
            records["mask_address"][list(masks)] = workspace.masks.addresses(masks)
        self._new_tokens = None
        if self._patched:
            self._new_tokens = workspace.histories.catch_up(snapshot, records)

        self._outcome = self._run_plugins(snapshot)
        self._narrows = bool(snapshot.needs & needs.ADAPTIVE)
        if self._narrows:
            self._stage_narrowing(snapshot.rows_with(needs.ADAPTIVE))
        register_tiles = self._launcher.layout.register_tiles
        split = runner.shards.size > 1
        self._plan = plan_draw(self._records, snapshot, register_tiles, split, cutoffs)
        workspace.send(DRAW, self._records, self._new_tokens)
        self._named: Array | None = None  # The ids that the rows of LOGPROBS name.
        # For each table that has a report: its records, and the most tokens that it lists.
        self._reports: dict[int, tuple[Records, int]] = {}
        self._stage_reports(snapshot)
        self._download: Download | None = None

    @property
    def token_ids(self) -> torch.Tensor:
        """Where `launch` leaves the tokens on the device, with -1 for a row that has none."""
        return self._workspace.outcomes[: self._rows, 0]

    @property
    def key(self) -> Hashable:
        """A graph that captured `launch` can be replayed in its place in any step with this key."""
        asked = self._reports.items()
        reports = [(table, power_of_two(len(records)), size) for table, (records, size) in asked]
        return self._launcher, self._plan, self._narrows, self._named is not None, *reports

    def launch(self) -> None:
        """Queue the kernels. Nothing is copied from or to the host, so a graph can capture this."""
        self._draw()
        for table, (records, listed) in self._reports.items():
            self._runner.report(self._logits.dtype, len(records), table, listed)
            if table == LOGPROBS and self._named is not None:
                self._runner.rank_named(self._logits.dtype, len(records))

    def start_download(self) -> DeviceEvent:
        """After `launch`, it lets `result` wait for this step only, and not for later work."""
        if self._download is None:
            reports = [
                self._runner.reports(len(records), table, size)
                for table, (records, size) in self._reports.items()
            ]
            workspace = self._workspace
            if self._named is not None:
                rows = len(self._named)
                reports += [workspace.named_keys[:rows], workspace.named_ranks[:rows]]
            self._download = Download(workspace.outcomes[: self._rows], *reports)
        return self._download.copied

    def result(self) -> SampleResult:
        """Wait for the device, and read the tokens and reports."""
        asked = self._reports.items()
        self.start_download()
        assert self._download
        outcomes, *reports = self._download.arrays()
        self._download = None
        named = None
        if self._named is not None:
            *reports, keys, ranks = reports
            named = reading.Named(self._named, keys, ranks)
        self._mark_counted()
        token_ids, empty = outcomes.T
        logprobs = {}
        masks = {}
        for (table, (records, _)), report in zip(asked, reports, strict=True):
            rows = records["source"].tolist()
            if table == SURVIVORS:
                masks = dict(zip(rows, reading.survivors(report), strict=True))
            else:
                read = reading.logprobs(report, records["temperature"], self._vocab_size, named)
                found = zip(rows, read, strict=True)
                logprobs = {row: measured for row, measured in found if measured}
                # A mask can hide broken raw logits from the draw. Such a row fails here.
                token_ids[list(set(rows) - logprobs.keys())] = NO_TOKEN
        return self._outcome.result(token_ids, empty, logprobs, masks)

    def probabilities(self) -> torch.Tensor:
        """This slice's part of the distribution, for a step made with `cutoffs`."""
        self._draw()
        shards = self._runner.shards
        device = self._workspace.device
        logits = self._edited_logits(self._survivors(self._records.copy()))
        peak = shards.all_gather(torch.nn.functional.pad(logits, (0, 1), value=-np.inf).amax(1))
        temperatures = uploaded(self._records["temperature"], torch.float32, device)
        weights = ((logits - peak.amax(0)[:, None]) / temperatures[:, None]).double().exp()
        total = shards.all_gather(weights.sum(1)).sum(0)[:, None]
        return torch.where(self.token_ids[:, None] == NO_TOKEN, 0, weights / total).float()

    def _run_plugins(self, snapshot: Snapshot) -> StepOutcome:
        shards = NumpyCollective(self._runner.shards, self._workspace.device)
        outcome = StepOutcome(snapshot, shards, self._workspace.span)
        outcome.observe(self._penalized)
        outcome.process(self._masked, self._replace)
        if outcome.failures:  # A failed row's peak wins the exchange, so all shards fail it.
            self._records["failed"][list(outcome.failures)] = True
        return outcome

    def _stage_narrowing(self, rows: Array) -> None:
        """These rows get masks of their own, which take the place of their filters in the draw."""
        narrowing = narrowing_records(self._records[rows], self._workspace.own_masks)
        self._workspace.send(NARROWING, narrowing)
        self._records = needs.without_filters(self._records, rows)
        for name in ("mask_address", "first_mask_address"):
            self._records[name][rows] = narrowing[name]

    def _stage_reports(self, snapshot: Snapshot) -> None:
        if len(rows := snapshot.rows_with(needs.ANY_LOGPROBS)):
            width = len(self._workspace.span)
            records = logprob_records(self._records[rows], width)
            self._named = snapshot.named_tokens(rows)
            if self._named is not None:
                records["named"] = (self._named != NO_TOKEN).sum(1)
                padding = MAX_NAMED_TOKENS - self._named.shape[1]
                token_ids = np.pad(self._named, [(0, 0), (0, padding)])
                upload(token_ids, self._workspace.named_ids[: len(rows)])
            self._add_report(LOGPROBS, records)
        if len(rows := snapshot.rows_with(needs.SAMPLING_MASK)):
            survivors = self._survivors(self._records[rows])
            self._add_report(SURVIVORS, report_records(survivors, MAX_MASK_TOKENS))

    def _draw(self) -> None:
        if self._narrows:
            self._runner.narrow(self._logits.dtype, self._rows)
        self._runner.draw(self._logits.dtype, self._rows, self._plan)
        if not capturing(self._workspace.device):
            self._mark_counted()

    def _mark_counted(self) -> None:
        if self._patched:
            self._workspace.histories.counted()

    def _add_report(self, table: int, records: Records) -> None:
        self._workspace.send(table, records)
        self._reports[table] = records, list_size(int(records["top_k"].max()))

    def _survivors(self, records: Records) -> Records:
        records["survivors_only"] = True
        return records

    def _penalized(self, rows: Array) -> Logits:
        records = self._records[rows]
        records["mask_address"] = 0
        records["limit"] = len(self._workspace.span)
        return self._fetch(records, observing=True)

    def _masked(self, rows: Array) -> Logits:
        return self._fetch(self._records[rows], observing=False)

    def _fetch(self, records: Records, observing: bool) -> Logits:
        """Copy these rows' edited logits to the host, for plugins."""
        if self._patched:
            self._workspace.send(DRAW, self._records, self._new_tokens)
            self._launcher.patch(observing)
            # The arrivals have been counted, and the next upload must not count them again.
            self._records["new_tokens"] += self._records["arrivals"]
            self._records["arrivals"] = 0
        return download(self._edited_logits(records))[0]

    def _replace(self, rows: Array, values: Logits) -> None:
        """Make the kernels read the processors' results in place of these rows' logits."""
        device = self._workspace.device
        records = self._records
        places = uploaded(rows, torch.int64, device)
        self._workspace.patches.index_copy_(0, places, uploaded(values, torch.float32, device))
        records["replaced"][rows] = True
        records["patched"][rows] = False
        records["mask_address"][rows] = 0

    def _edited_logits(self, records: Records) -> torch.Tensor:
        """[rows, slice]: the logits after edits, as a new tensor."""
        workspace = self._workspace
        edited = torch.empty(
            len(records), len(workspace.span), dtype=torch.float32, device=workspace.device
        )
        workspace.send(LOGPROBS, records)
        self._runner.launcher(self._logits.dtype, len(records)).write_logits(LOGPROBS, edited)
        return edited
