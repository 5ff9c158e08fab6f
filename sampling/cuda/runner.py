"""Run the launches for a bucket of row counts, from a CUDA graph where that is possible."""

from functools import partial

import numpy as np
import torch

from samplepool.sampling.cuda.graphs import LaunchGraphs
from samplepool.sampling.cuda.kernels.search import LOGIT_ROUNDS
from samplepool.sampling.cuda.launches import ALL_ROUNDS, DrawPlan, KernelLauncher
from samplepool.sampling.cuda.layout import RECORD, Tuning, power_of_two
from samplepool.sampling.cuda.workspace import LOGPROBS, SURVIVORS, TABLES, Workspace
from samplepool.sampling.primitives import Collective
from samplepool.sampling.results import MAX_MASK_TOKENS

# Buckets for the number of alternatives in logprobs. Only `score` can ask for more.
_LIST_SIZES = (0, 32, 256)


def list_size(most: int) -> int:
    """The bucket for a report that lists up to `most` tokens a row."""
    return next((size for size in _LIST_SIZES if size >= most), power_of_two(most))


class KernelRunner:
    """Launches kernels on one workspace.

    Row counts are rounded up to a power of two, so that few graphs serve all batches.
    """

    def __init__(
        self, workspace: Workspace, shards: Collective, tuning: Tuning, graphs: bool
    ) -> None:
        self.workspace = workspace
        self.shards = shards
        self._tuning = tuning
        self.graphs = LaunchGraphs() if graphs and workspace.device.type == "cuda" else None
        self._launchers: dict[tuple[torch.dtype, int], KernelLauncher] = {}

    def launcher(self, dtype: torch.dtype, rows: int) -> KernelLauncher:
        bucket = power_of_two(rows)
        key = dtype, bucket
        if key not in self._launchers:
            self._launchers[key] = KernelLauncher(
                self.workspace, self.shards, self._tuning, dtype=dtype, rows=bucket
            )
        return self._launchers[key]

    def draw(self, dtype: torch.dtype, rows: int, plan: DrawPlan) -> None:
        launcher = self.launcher(dtype, rows)
        self._run((launcher, plan), partial(launcher.draw, plan))

    def report(self, dtype: torch.dtype, rows: int, table: int, listed: int) -> None:
        launcher = self.launcher(dtype, rows)
        self._run((launcher, table, listed), partial(launcher.report, table, listed))

    def narrow(self, dtype: torch.dtype, rows: int) -> None:
        launcher = self.launcher(dtype, rows)
        self._run((launcher, "narrow"), partial(launcher.narrow))

    def rank_named(self, dtype: torch.dtype, rows: int) -> None:
        launcher = self.launcher(dtype, rows)
        self._run((launcher, "named"), partial(launcher.rank_named))

    def reports(self, rows: int, table: int, listed: int) -> torch.Tensor:
        return self.workspace.reports(table, power_of_two(rows), listed)[:, :rows]

    def warm_up(self, dtype: torch.dtype) -> None:
        """Compile every kernel and capture every graph, on tables with no records."""
        for table in TABLES:
            self.workspace.send(table, np.zeros(0, RECORD))
        every_kernel = DrawPlan(patched=True, top_k_rounds=ALL_ROUNDS, top_p_rounds=ALL_ROUNDS)
        self.draw(dtype, 1, every_kernel)
        self.narrow(dtype, 1)
        self.rank_named(dtype, 1)
        self.report(dtype, 1, SURVIVORS, MAX_MASK_TOKENS)
        self.launcher(dtype, 1).write_logits(LOGPROBS, torch.empty(4, device=self.workspace.device))
        if self.graphs is None:
            return
        plans = [
            DrawPlan(patched, top_k_rounds, top_p_rounds)
            for patched in (False, True)
            for top_k_rounds in (0, LOGIT_ROUNDS, ALL_ROUNDS)
            for top_p_rounds in (0, ALL_ROUNDS)
        ]
        for bits in reversed(range(self.workspace.capacity.rows.bit_length())):
            rows = 1 << bits
            for plan in plans:
                self.draw(dtype, rows, plan)
            self.narrow(dtype, rows)
            self.rank_named(dtype, rows)
            for listed in _LIST_SIZES:
                self.report(dtype, rows, LOGPROBS, listed)
            self.report(dtype, rows, SURVIVORS, MAX_MASK_TOKENS)

    def _run(self, key: tuple[object, ...], launch: "partial[None]") -> None:
        if self.graphs is None:
            launch()
        else:
            self.graphs.run(key, launch)
