"""The order of the kernels. It follows a plan from the settings, and never the logits."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch

from samplepool.sampling.cuda.kernels import draw, edits, scan, search, sums
from samplepool.sampling.cuda.layout import LISTED, Layout, Tuning
from samplepool.sampling.cuda.workspace import DRAW, Workspace
from samplepool.sampling.primitives import Collective

ALL_ROUNDS = len(search.SHIFTS)
_PATCH_PROGRAMS = 4
_NO_SPILLS = {"maxnreg": 255}  # Left to itself, ptxas spills to get down to 64 or 128 registers.
_LARGEST_TENSOR = 2**20  # Triton's limit, which only the interpreter's programs come near.
_INTERPRETER = threading.Lock()  # It keeps the running program in global variables.


class Plan(NamedTuple):
    """The kernels that a draw needs beyond the plainest one's."""

    patched: bool
    top_k_rounds: int
    top_p_rounds: int


class Launches:
    """For up to `rows` lines of a table. Nothing here waits for the device."""

    def __init__(
        self, space: Workspace, shards: Collective, tuning: Tuning, dtype: torch.dtype, rows: int
    ) -> None:
        self._space, self._shards, self._tuning, self._rows = space, shards, tuning, rows
        name = str(dtype).removeprefix("torch.")
        alone = Layout.of(space.span, name, 1, tuning.stride)
        largest = max(alone.tiles * alone.tile // 32, max(alone.swept, alone.few) * alone.tile, 256)
        together = min(tuning.rows, rows, _LARGEST_TENSOR // largest)
        self.layout = Layout.of(space.span, name, together, tuning.stride)

    def draw(self, plan: Plan) -> None:
        """Leaves `outcomes` and `cutoffs`."""
        space = self._space
        if plan.patched:
            self.patch(observing=False)
        self._launch(scan.key_noise, DRAW, warps=1)
        self._find_peaks(DRAW)
        self._search(DRAW, plan.top_k_rounds, by_mass=False)
        self._search(DRAW, plan.top_p_rounds, by_mass=True)
        self._launch(draw.draw, DRAW, space.peaks, space.cutoffs, space.winners, **_NO_SPILLS)
        self._merge(space.winners, torch.amax)
        self._launch(draw.conclude, DRAW, space.peaks, space.winners, space.outcomes, warps=1)

    def patch(self, observing: bool) -> None:
        lists, parts = self._space.histories.lists, min(_PATCH_PROGRAMS, self.layout.blocks)
        self._launch(edits.count_arrivals, DRAW, lists)
        self._launch(edits.patch, DRAW, lists, int(observing), parts=parts)

    def report(self, table: int, listed: int) -> None:
        """Leaves the table's `reports`, on the tokens in `outcomes`."""
        space, gathered = self._space, self._space.reports(table, self._rows, listed)
        self._find_peaks(table)
        self._search(table, ALL_ROUNDS if listed else 0, by_mass=False)
        own = gathered[0]
        own[:, :LISTED].zero_()
        self._sweep(sums.sum_up, table, space.peaks, space.cutoffs, own, LISTED + listed)
        if self._shards.size > 1:
            gathered.copy_(self._shards.all_gather(own))

    def spell_out(self, table: int, spelled: torch.Tensor) -> None:
        self._sweep(sums.spell_out, table, self._space.cutoffs, spelled)

    def _find_peaks(self, table: int) -> None:
        space = self._space
        self._sweep(scan.scan, table)
        self._launch(scan.find_peaks, table, space.outcomes, space.peaks, table != DRAW)
        self._merge(space.peaks, torch.amax)

    def _search(self, table: int, rounds: int, by_mass: bool) -> None:
        space, layout = self._space, self.layout
        if rounds:
            self._launch(search.begin, table, space.peaks, space.cutoffs, space.bins, by_mass)
        parts = min(max(self._tuning.programs // self._rows, 1), layout.tiles // layout.raced)
        for shift in search.SHIFTS[:rounds]:
            self._launch(search.tally, table, space.peaks, space.bins, shift, by_mass, parts=parts)
            self._merge(space.bins, torch.sum)
            self._launch(search.narrow, table, space.peaks, space.bins, shift, by_mass)

    def _merge(self, values: torch.Tensor, reduce: Any) -> None:
        if self._shards.size > 1:
            own = values[: self._rows]
            reduce(self._shards.all_gather(own), 0, out=own)

    def _sweep(self, kernel: Any, table: int, *args: Any) -> None:
        self._launch(kernel, table, *args, parts=self.layout.blocks, warps=self._tuning.scan_warps)

    def _launch(
        self, kernel: Any, table: int, *args: Any, parts: int = 1, warps: int = 0, **options: int
    ) -> None:
        """`parts` programs share each row."""
        space, grid = self._space, (self._rows // self.layout.rows, parts)
        with _interpreting() if space.device.type == "cpu" else nullcontext():
            kernel[grid](
                space.tables[table],
                space.rooms,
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
