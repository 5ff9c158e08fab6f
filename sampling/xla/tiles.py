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
from samplepool.sampling.xla.graphs import ENTRIES, SamplerGraphs, add_entries, take_rows
from samplepool.sampling.xla.padded import PaddedLogits
from samplepool.sampling.xla.seen import TokenCountTable

Indices = NDArray[np.int64]
Tiles = Iterable[tuple[Indices, Array]]  # Each tile's row numbers, and its [tile, width] logits.


def in_tiles(graphs: SamplerGraphs, rows: Indices) -> Iterator[Indices]:
    return (rows[start : start + graphs.tile] for start in range(0, len(rows), graphs.tile))


def raw_tiles(
    graphs: SamplerGraphs, logits: Logits | PaddedLogits, rows: Indices, limit: int
) -> Tiles:
    """Copies of these rows, with -inf from the id `limit` on."""
    for part in in_tiles(graphs, rows):
        if isinstance(logits, PaddedLogits):
            yield part, take_rows(graphs, logits.array, logits.start + part, limit)
        else:
            values = np.full((graphs.tile, graphs.width), -np.inf, np.float32)
            values[: len(part), :limit] = logits[part, :limit]
            yield part, graphs.send(values)


def collect(tiles: Tiles, run: Callable[[Indices, Array], Array], rows: Indices) -> NDArray[Any]:
    """Start `run` on every tile, then wait, and return the results for `rows`, which ascend."""
    started = [(part, run(part, tile)) for part, tile in tiles]
    for _, result in started:
        result.copy_to_host_async()
    first = np.asarray(started[0][1])
    results = np.empty((len(rows), first.shape[1]), first.dtype)
    for part, result in started:
        results[np.searchsorted(rows, part)] = np.asarray(result)[: len(part)]
    return results


class EditedLogits:
    """A step's logits at each stage. Tiles are made on demand, so few are held at once."""

    def __init__(
        self,
        graphs: SamplerGraphs,
        logits: Logits | PaddedLogits,
        snapshot: Snapshot,
        records: Records,
        seen: TokenCountTable,
    ) -> None:
        self._graphs = graphs
        self._logits = logits
        self._snapshot = snapshot
        self._records = records
        self._seen = seen
        self._replaced: tuple[Indices, Logits] | None = None

    def raw(self, rows: Indices) -> Tiles:
        return raw_tiles(self._graphs, self._logits, rows, self._snapshot.batch.vocab_size)

    def penalized(self, rows: Indices) -> Tiles:
        """After the penalties, and the bias if it comes first."""
        return ((part, self._edit(part, tile, final=False)) for part, tile in self.raw(rows))

    def final(self, rows: Indices) -> Tiles:
        """After the masks too, and the processors once `replace` has been told their results."""
        graphs = self._graphs
        limit = self._snapshot.batch.token_limit
        if self._replaced:
            replaced, values = self._replaced
            places = np.flatnonzero(np.isin(replaced, rows))
            for part, tile in raw_tiles(graphs, values, places, limit):
                yield replaced[part], tile
            rows = rows[~np.isin(rows, replaced)]
        for part, tile in raw_tiles(graphs, self._logits, rows, limit):
            yield part, self._edit(part, tile, final=True)

    def replace(self, rows: Indices, values: Logits) -> None:
        self._replaced = rows, values

    def _edit(self, rows: Indices, tile: Array, final: bool) -> Array:
        graphs = self._graphs
        snapshot = self._snapshot
        settings = snapshot.settings[rows]
        if not (settings["needs"] & (PENALTIES | BIAS | MASK)).any():
            return tile
        banned = np.zeros((graphs.tile, graphs.width // 8), np.uint8)
        if final:
            for place, row in enumerate(rows.tolist()):
                allowed = snapshot.masks.allowed.get(row)
                if allowed is not None:
                    banned[place, : len(allowed)] = ~allowed[: banned.shape[1]]
        biased = ((settings["needs"] & BIAS) != 0) & (final | ~settings["bias_last"])
        seen = self._seen.tile(snapshot, rows)
        bias = self._bias(rows, np.flatnonzero(biased))
        words = pack(self._records[rows], graphs.tile)
        return graphs.run("edit", tile, seen, bias, graphs.send(banned.view(np.int32)), words)

    def _bias(self, rows: Indices, biased: Indices) -> Array:
        graphs = self._graphs
        if not len(biased):
            return graphs.zero_tile
        all_controls = [self._snapshot.histories[row].controls for row in rows[biased].tolist()]
        places = np.repeat(biased, [len(controls.bias_ids) for controls in all_controls])
        token_ids = np.concatenate([controls.bias_ids for controls in all_controls])
        amounts = np.concatenate([controls.bias_values for controls in all_controls])
        if len(places) <= ENTRIES * graphs.tile // 2:
            return add_entries(graphs, graphs.zeros(graphs.tile), places, token_ids, amounts)
        bias = np.zeros((graphs.tile, graphs.width), np.float32)  # Too many to scatter.
        bias[places, token_ids] = amounts
        return graphs.send(bias)
