"""A step's logits on the devices, a tile of rows at a time, before and after their edits."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from jax import Array
from numpy.typing import NDArray

from samplepool.sampling.results import Logits
from samplepool.sampling.settings import BIAS, MASK, PENALTIES
from samplepool.sampling.snapshot import Snapshot
from samplepool.sampling.xla.fields import Records, pack
from samplepool.sampling.xla.graphs import ENTRIES, Graphs, add_entries, take_rows
from samplepool.sampling.xla.padded import PaddedLogits
from samplepool.sampling.xla.seen import SeenTokens

Rows = NDArray[np.int64]
Tiles = Iterable[tuple[Rows, Array]]


def in_tiles(graphs: Graphs, rows: Rows) -> Iterator[Rows]:
    return (rows[start : start + graphs.tile] for start in range(0, len(rows), graphs.tile))


def raw_tiles(graphs: Graphs, logits: Logits | PaddedLogits, rows: Rows, limit: int) -> Tiles:
    """New arrays, with -inf from the id `limit` on."""
    for some in in_tiles(graphs, rows):
        if isinstance(logits, PaddedLogits):
            yield some, take_rows(graphs, logits.array, logits.start + some, limit)
        else:
            values = np.full((graphs.tile, graphs.width), -np.inf, np.float32)
            values[: len(some), :limit] = logits[some, :limit]
            yield some, graphs.send(values)


def collect(tiles: Tiles, run: Callable[[Rows, Array], Array], rows: Rows) -> NDArray[Any]:
    """The results for `rows`, which ascend. No tile waits for the result of the one before."""
    started = [(some, run(some, tile)) for some, tile in tiles]
    for _, result in started:
        result.copy_to_host_async()
    first = np.asarray(started[0][1])
    results = np.empty((len(rows), first.shape[1]), first.dtype)
    for some, result in started:
        results[np.searchsorted(rows, some)] = np.asarray(result)[: len(some)]
    return results


class Edited:
    def __init__(
        self,
        graphs: Graphs,
        logits: Logits | PaddedLogits,
        step: Snapshot,
        records: Records,
        seen: SeenTokens,
    ) -> None:
        self._graphs, self._logits, self._step = graphs, logits, step
        self._records, self._seen = records, seen
        self._replaced: tuple[Rows, Logits] | None = None

    def raw(self, rows: Rows) -> Tiles:
        return raw_tiles(self._graphs, self._logits, rows, self._step.batch.vocab_size)

    def penalized(self, rows: Rows) -> Tiles:
        """After the penalties, and the bias if it comes first."""
        return ((some, self._edit(some, tile, final=False)) for some, tile in self.raw(rows))

    def final(self, rows: Rows) -> Tiles:
        """After the masks too, and the processors once `replace` has been told their results."""
        graphs, limit = self._graphs, self._step.batch.token_limit
        if self._replaced:
            replaced, values = self._replaced
            places = np.flatnonzero(np.isin(replaced, rows))
            for some, tile in raw_tiles(graphs, values, places, limit):
                yield replaced[some], tile
            rows = rows[~np.isin(rows, replaced)]
        for some, tile in raw_tiles(graphs, self._logits, rows, limit):
            yield some, self._edit(some, tile, final=True)

    def replace(self, rows: Rows, values: Logits) -> None:
        self._replaced = rows, values

    def _edit(self, rows: Rows, tile: Array, final: bool) -> Array:
        graphs, step = self._graphs, self._step
        settings = step.settings[rows]
        if not (settings["needs"] & (PENALTIES | BIAS | MASK)).any():
            return tile
        banned = np.zeros((graphs.tile, graphs.width // 8), np.uint8)
        for place, row in enumerate(rows.tolist() if final else ()):
            if (allowed := step.masks.allowed.get(row)) is not None:
                banned[place, : len(allowed)] = ~allowed[: banned.shape[1]]
        biased = (settings["needs"] & BIAS != 0) & (final | ~settings["bias_last"])
        edits = self._seen.tile(step, rows), self._bias(rows, np.flatnonzero(biased))
        words = pack(self._records[rows], graphs.tile)
        return graphs.run("edit", tile, *edits, graphs.send(banned.view(np.int32)), words)

    def _bias(self, rows: Rows, biased: Rows) -> Array:
        graphs = self._graphs
        if not len(biased):
            return graphs.nothing
        controls = [self._step.histories[row].controls for row in rows[biased].tolist()]
        places = np.repeat(biased, [len(one.bias_ids) for one in controls])
        token_ids = np.concatenate([one.bias_ids for one in controls])
        amounts = np.concatenate([one.bias_values for one in controls])
        if len(places) <= ENTRIES * graphs.tile // 2:
            return add_entries(graphs, graphs.zeros(graphs.tile), places, token_ids, amounts)
        bias = np.zeros((graphs.tile, graphs.width), np.float32)  # Too many to scatter.
        bias[places, token_ids] = amounts
        return graphs.send(bias)
