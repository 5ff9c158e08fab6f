"""The order of the kernels. It depends on the rows' settings, and never on the logits."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch

from samplepool._integers import ceil_div
from samplepool.sampling.cuda.kernels import adaptive, draw, edits, named, scan, search, sums
from samplepool.sampling.cuda.layout import LISTED, SamplerLayout, Tuning
from samplepool.sampling.cuda.workspace import DRAW, LOGPROBS, NARROWING, SURVIVORS, Workspace
from samplepool.sampling.primitives import Collective

ALL_ROUNDS = len(search.SHIFTS)
_PATCH_PROGRAMS = 4
_NAMED_PROGRAMS = 8
_NO_SPILLS = {"maxnreg": 255}  # Left to itself, ptxas spills to get down to 64 or 128 registers.
_LARGEST_TENSOR = 2**20  # Triton's limit, which only the interpreter's programs come near.
_INTERPRETER = threading.Lock()  # Triton's interpreter keeps its state in global variables.


class DrawPlan(NamedTuple):
    """The optional kernels of a draw: for bias and penalties, and the rounds of each search."""

    patched: bool
    top_k_rounds: int
    top_p_rounds: int


class KernelLauncher:
    """Queues the kernels for tables of up to `rows` records. Nothing here waits for the device."""

    def __init__(
        self,
        workspace: Workspace,
        shards: Collective,
        tuning: Tuning,
        dtype: torch.dtype,
        rows: int,
    ) -> None:
        self._workspace = workspace
        self._shards = shards
        self._tuning = tuning
        self._rows = rows
        name = str(dtype).removeprefix("torch.")
        # Under the interpreter a program takes many rows: as many as its largest tensor allows.
        alone = SamplerLayout.of(workspace.span, name, 1, tuning.stride)
        largest = max(
            alone.tiles * alone.tile // 32,
            max(alone.sweep_tiles, alone.register_tiles) * alone.tile,
            256,
        )
        together = min(tuning.rows, rows, _LARGEST_TENSOR // largest)
        self.layout = SamplerLayout.of(workspace.span, name, together, tuning.stride)

    def draw(self, plan: DrawPlan) -> None:
        """Draw a token for each row, into the workspace's `outcomes` and `cutoffs`."""
        workspace = self._workspace
        if plan.patched:
            self.patch(observing=False)
        self._launch(scan.key_noise, DRAW, warps=1)
        self._find_peaks(DRAW)
        self._filter_and_draw(DRAW, plan.top_k_rounds, plan.top_p_rounds)
        self._merge(workspace.winners, torch.amax)
        self._launch(
            draw.conclude, DRAW, workspace.peaks, workspace.winners, workspace.outcomes, warps=1
        )

    def narrow(self) -> None:
        """Apply all the filters of the rows in NARROWING, to their own masks. A draw follows."""
        self.patch(observing=False)
        self._launch(adaptive.open_mask, NARROWING)
        self._find_peaks(NARROWING)
        self._settle(adaptive.EXTENT.value, torch.amax)
        self._settle(adaptive.SIGMA.value, torch.sum)
        self._restrict(adaptive.SIGMA.value)

        self._find_peaks(NARROWING)
        self._filter_and_draw(NARROWING, ALL_ROUNDS, ALL_ROUNDS)  # These rows only find cutoffs.
        self._settle(adaptive.CUTOFF.value, None)
        self._restrict(adaptive.CUTOFF.value)

        self._settle(adaptive.TYPICAL.value, torch.sum)
        self._find_radius()
        self._restrict(adaptive.TYPICAL.value)
        self._find_peaks(NARROWING)  # Only typical-p can have dropped the peak.
        for stage in (adaptive.EPSILON.value, adaptive.ETA.value):
            self._settle(stage, torch.sum)
            self._restrict(stage)

    def patch(self, observing: bool) -> None:
        """Apply bias and penalties. Observers see the logits without a bias that comes last."""
        lists = self._workspace.histories.lists
        parts = min(_PATCH_PROGRAMS, self.layout.blocks)
        self._launch(edits.count_arrivals, DRAW, lists)
        self._launch(edits.patch, DRAW, lists, int(observing), parts=parts)

    def report(self, table: int, listed: int) -> None:
        """Measure the tokens in `outcomes`, and list the likeliest, into the table's `reports`."""
        workspace = self._workspace
        gathered = self._workspace.reports(table, self._rows, listed)
        self._find_peaks(table)
        self._search(table, ALL_ROUNDS if listed else 0, by_mass=False)
        own = gathered[0]
        own[:, :LISTED].zero_()
        self._sweep(sums.sum_up, table, workspace.peaks, workspace.cutoffs, own, LISTED + listed)
        if self._shards.size > 1:
            gathered.copy_(self._shards.all_gather(own))

    def rank_named(self) -> None:
        """Right after the report of LOGPROBS, fill in `named_keys` and `named_ranks`."""
        workspace = self._workspace
        keys = workspace.named_keys
        ranks = workspace.named_ranks
        parts = min(_NAMED_PROGRAMS, self.layout.blocks)
        self._launch(
            named.find_named, LOGPROBS, workspace.cutoffs, workspace.named_ids, keys, parts=parts
        )
        self._merge(keys, torch.amax)
        ranks[: self._rows].zero_()
        self._sweep(named.rank_named, LOGPROBS, workspace.cutoffs, keys, ranks)
        self._merge(ranks, torch.sum)

    def write_logits(self, table: int, edited: torch.Tensor) -> None:
        self._sweep(sums.write_logits, table, self._workspace.cutoffs, edited)

    def _find_peaks(self, table: int) -> None:
        workspace = self._workspace
        self._sweep(scan.scan, table)
        reporting = table in (LOGPROBS, SURVIVORS)
        self._launch(scan.find_peaks, table, workspace.outcomes, workspace.peaks, reporting)
        self._merge(workspace.peaks, torch.amax)

    def _filter_and_draw(self, table: int, top_k_rounds: int, top_p_rounds: int) -> None:
        workspace = self._workspace
        self._search(table, top_k_rounds, by_mass=False)
        self._search(table, top_p_rounds, by_mass=True)
        self._launch(
            draw.draw, table, workspace.peaks, workspace.cutoffs, workspace.winners, **_NO_SPILLS
        )

    def _settle(self, stage: int, reduce: Any) -> None:
        """Find what a stage of `narrow` keeps. `reduce` merges its sums, if it has any."""
        workspace = self._workspace
        if reduce:
            workspace.sums[: self._rows].zero_()
            self._visit_all(adaptive.add_up, workspace.peaks, workspace.sums, stage)
            self._merge(workspace.sums, reduce)
        arguments = workspace.peaks, workspace.sums, workspace.cutoffs, stage
        self._launch(adaptive.settle, NARROWING, *arguments, warps=1)

    def _find_radius(self) -> None:
        workspace = self._workspace
        for shift in adaptive.DISTANCE_SHIFTS:
            workspace.bins[: self._rows].zero_()
            self._visit_all(adaptive.tally_distances, workspace.peaks, workspace.bins, shift)
            self._merge(workspace.bins, torch.sum)
            self._launch(adaptive.pick_distance, NARROWING, workspace.peaks, workspace.bins, shift)

    def _restrict(self, stage: int) -> None:
        self._visit_all(adaptive.restrict, self._workspace.peaks, stage)

    def _visit_all(self, kernel: Any, *args: Any) -> None:
        """As `_sweep`, on NARROWING and in smaller blocks."""
        layout = self.layout
        parts = max(ceil_div(layout.width, layout.visit_tiles * layout.tile), 1)
        self._launch(kernel, NARROWING, *args, parts=parts)

    def _search(self, table: int, rounds: int, by_mass: bool) -> None:
        workspace = self._workspace
        layout = self.layout
        if rounds:
            self._launch(
                search.begin, table, workspace.peaks, workspace.cutoffs, workspace.bins, by_mass
            )
        parts = min(max(self._tuning.programs // self._rows, 1), layout.tiles // layout.visit_tiles)
        for shift in search.SHIFTS[:rounds]:
            self._launch(
                search.tally, table, workspace.peaks, workspace.bins, shift, by_mass, parts=parts
            )
            self._merge(workspace.bins, torch.sum)
            self._launch(search.narrow, table, workspace.peaks, workspace.bins, shift, by_mass)

    def _merge(self, values: torch.Tensor, reduce: Any) -> None:
        """Reduce `values` over all shards, in place."""
        if self._shards.size > 1:
            own = values[: self._rows]
            reduce(self._shards.all_gather(own), 0, out=own)

    def _sweep(self, kernel: Any, table: int, *args: Any) -> None:
        """Launch a kernel that reads whole rows, with a program for each block."""
        self._launch(kernel, table, *args, parts=self.layout.blocks, warps=self._tuning.scan_warps)

    def _launch(
        self, kernel: Any, table: int, *args: Any, parts: int = 1, warps: int = 0, **options: int
    ) -> None:
        """`parts` programs share each row."""
        workspace = self._workspace
        grid = (self._rows // self.layout.rows, parts)
        with _interpreting() if workspace.device.type == "cpu" else nullcontext():
            kernel[grid](
                workspace.tables[table],
                workspace.scratch,
                *args,
                self.layout,
                num_warps=warps or self._tuning.row_warps,
                enable_fp_fusion=False,  # The specification rounds after each operation.
                **options,
            )


@contextmanager
def _interpreting() -> Iterator[None]:
    with _INTERPRETER, np.errstate(all="ignore"):  # Lanes that are not in use hold anything.
        yield
