"""Runs launches for a bucket of row counts, from a graph where it can."""

import itertools
from functools import partial

import numpy as np
import torch

from samplepool.sampling.cuda.graphs import Graphs
from samplepool.sampling.cuda.kernels.search import LOGIT_ROUNDS
from samplepool.sampling.cuda.launches import ALL_ROUNDS, Launches, Plan
from samplepool.sampling.cuda.layout import LINE, Tuning, power_of_two
from samplepool.sampling.cuda.workspace import DRAW, LOGPROBS, SURVIVORS, Workspace
from samplepool.sampling.primitives import Collective
from samplepool.sampling.results import MAX_MASK_TOKENS

_LIST_SIZES = (0, 32, 256)  # Of logprobs. Only `score` can ask for more.


def list_size(most: int) -> int:
    return next((size for size in _LIST_SIZES if size >= most), power_of_two(most))


class Kernels:
    def __init__(self, space: Workspace, shards: Collective, tuning: Tuning, graphs: bool) -> None:
        self.space, self.shards, self._tuning = space, shards, tuning
        self.graphs = Graphs() if graphs and space.device.type == "cuda" else None
        self._launches: dict[tuple[torch.dtype, int], Launches] = {}

    def launches(self, dtype: torch.dtype, rows: int) -> Launches:
        key = dtype, power_of_two(rows)
        if key not in self._launches:
            self._launches[key] = Launches(self.space, self.shards, self._tuning, *key)
        return self._launches[key]

    def draw(self, dtype: torch.dtype, rows: int, plan: Plan) -> None:
        launches = self.launches(dtype, rows)
        self._run((launches, plan), partial(launches.draw, plan))

    def report(self, dtype: torch.dtype, rows: int, table: int, listed: int) -> None:
        launches = self.launches(dtype, rows)
        self._run((launches, table, listed), partial(launches.report, table, listed))

    def reports(self, rows: int, table: int, listed: int) -> torch.Tensor:
        return self.space.reports(table, power_of_two(rows), listed)[:, :rows]

    def warm_up(self, dtype: torch.dtype) -> None:
        """Compile every kernel and capture every graph, on tables with no lines."""
        for table in (DRAW, LOGPROBS, SURVIVORS):
            self.space.send(table, np.zeros(0, LINE))
        self.draw(dtype, 1, Plan(True, ALL_ROUNDS, ALL_ROUNDS))
        self.report(dtype, 1, SURVIVORS, MAX_MASK_TOKENS)
        self.launches(dtype, 1).spell_out(LOGPROBS, torch.empty(4, device=self.space.device))
        if self.graphs is None:
            return
        options = (False, True), (0, LOGIT_ROUNDS, ALL_ROUNDS), (0, ALL_ROUNDS)
        for rows in (1 << bits for bits in reversed(range(self.space.capacity.rows.bit_length()))):
            for plan in itertools.product(*options):
                self.draw(dtype, rows, Plan(*plan))
            for listed in _LIST_SIZES:
                self.report(dtype, rows, LOGPROBS, listed)
            self.report(dtype, rows, SURVIVORS, MAX_MASK_TOKENS)

    def _run(self, key: tuple[object, ...], launch: "partial[None]") -> None:
        if self.graphs is None:
            launch()
        else:
            self.graphs.run(key, launch)
