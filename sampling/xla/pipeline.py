"""The order of a step. Every process of a mesh runs it alike, and so calls the same graphs."""

from typing import Any, cast

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from samplepool._integers import round_up
from samplepool.sampling import settings as needs
from samplepool.sampling.outcome import StepOutcome
from samplepool.sampling.primitives import ANY_ID
from samplepool.sampling.results import NO_TOKEN, Logits, Logprobs, SampleResult, Survivors
from samplepool.sampling.snapshot import Snapshot
from samplepool.sampling.xla import reports
from samplepool.sampling.xla.fields import Records, pack, plain_records, records_of
from samplepool.sampling.xla.graphs import SamplerGraphs
from samplepool.sampling.xla.padded import PaddedLogits
from samplepool.sampling.xla.ranking import SHORTLIST_BLOCKS
from samplepool.sampling.xla.seen import TokenCountTable
from samplepool.sampling.xla.tiles import EditedLogits, Indices, Tiles, collect


class XlaPipeline:
    """One step. Making it runs the plugins, and `sample` then draws."""

    def __init__(
        self,
        graphs: SamplerGraphs,
        logits: Logits | PaddedLogits,
        snapshot: Snapshot,
        seen: TokenCountTable,
    ) -> None:
        self._graphs = graphs
        self._snapshot = snapshot
        self._records = records_of(snapshot, snapshot.settings)
        self._rows = np.arange(len(snapshot))
        seen.catch_up(snapshot)
        edited = EditedLogits(graphs, logits, snapshot, self._records, seen)
        self._edited = edited
        processes = _ProcessCollective(graphs)
        self._outcome = StepOutcome(snapshot, processes, range(snapshot.batch.vocab_size))
        self._outcome.observe(lambda rows: self._fetch(edited.penalized(rows), rows))
        self._outcome.process(lambda rows: self._fetch(edited.final(rows), rows), edited.replace)
        self._failed = np.zeros(len(snapshot), np.int32)
        self._failed[list(self._outcome.failures)] = 1
        if snapshot.needs & (needs.OBSERVERS | needs.PROCESSORS):
            # Only the first process ran the plugins, so only it knows which of them failed.
            self._failed = processes.broadcast(self._failed)
        self._bands: Records | None = None  # Only if a row has an adaptive filter.
        if len(rows := snapshot.rows_with(needs.ADAPTIVE)):
            self._find_bands(rows)
            self._records = records_of(snapshot, needs.without_filters(snapshot.settings, rows))

    def sample(self) -> SampleResult:
        graphs = self._graphs
        records = self._records
        forced = self._snapshot.forced
        if forced is not None:
            # The draw only has to say whether such a row is valid, which the cheap graph does.
            records = records.copy()
            records["greedy"][forced != NO_TOKEN] = True

        def draw(rows: Indices, tile: Array) -> Array:
            name = "greedy" if records["greedy"][rows].all() else "draw"
            return graphs.run(name, tile, pack(records[rows], graphs.tile))

        drawn = collect(self._narrowed(_cheapest_first(records)), draw, self._rows)
        peaks = drawn[:, 0].view(np.float32)
        chosen = (
            drawn[:, 1] if forced is None else np.where(forced == NO_TOKEN, drawn[:, 1], forced)
        )
        token_ids = np.where(np.isfinite(peaks) & (self._failed == 0), chosen, NO_TOKEN)
        logprobs, masks = self._reports(token_ids)
        empty = (peaks == -np.inf) & (self._failed == 0)
        return self._outcome.result(token_ids, empty, logprobs, masks)

    @np.errstate(all="ignore")
    def probabilities(self) -> Logits:
        """The devices find the cutoffs. The host, which needs whole rows anyway, does the rest."""
        found = self._run("survivors", self._rows)
        peak = found[:, :1].view(np.float32)
        least = found[:, 1:2].view(np.float32)
        logits = self._fetch(self._narrowed(self._rows), self._rows)
        tied = (logits == least) & (np.arange(logits.shape[1]) <= found[:, 2:])
        kept = ((logits > least) | tied) & np.isfinite(peak) & (self._failed == 0)[:, None]
        scores = (logits - peak) / self._records["temperature"][:, None]
        weights = np.where(kept, np.exp(scores.astype(np.float64)), 0)
        shares: Logits = (weights / weights.sum(1, keepdims=True).clip(1)).astype(np.float32)
        return shares

    def _reports(self, token_ids: Indices) -> tuple[dict[int, Logprobs], dict[int, Survivors]]:
        """A mask can hide broken raw logits from the draw. Such a row's token becomes NO_TOKEN."""
        graphs = self._graphs
        snapshot = self._snapshot
        edited = self._edited

        def asking(need: int) -> Indices:
            rows = snapshot.rows_with(need)
            return cast(Indices, rows[token_ids[rows] != NO_TOKEN])

        def measuring(records: Records) -> Records:
            records["token_id"] = token_ids
            records["listed"] = snapshot.settings["logprobs"]
            return records

        def report(tiles: Tiles, records: Records) -> dict[int, Logprobs]:
            return reports.logprobs(
                graphs, tiles, records, snapshot.batch.vocab_size, snapshot.named_tokens
            )

        logprobs: dict[int, Logprobs] = {}
        masks: dict[int, Survivors] = {}
        if len(rows := asking(needs.RAW_LOGPROBS)):
            logprobs = report(edited.raw(rows), measuring(plain_records(len(snapshot))))
            token_ids[[row for row in rows.tolist() if row not in logprobs]] = NO_TOKEN
        if len(rows := asking(needs.TEMPERATURE_LOGPROBS)):
            logprobs |= report(edited.final(rows), measuring(self._records.copy()))
        if len(rows := asking(needs.PROCESSED_LOGPROBS | needs.SAMPLING_MASK)):
            kept = measuring(self._records.copy())
            found = self._run("survivors", rows)
            kept["kept_logit"][rows] = found[:, 1].view(np.float32)
            kept["kept_last_id"][rows] = found[:, 2]
            logprobs |= report(self._narrowed(asking(needs.PROCESSED_LOGPROBS)), kept)
            masks = reports.sampling_masks(
                graphs, self._narrowed(asking(needs.SAMPLING_MASK)), kept
            )
        return logprobs, masks

    def _find_bands(self, rows: Indices) -> None:
        """Apply all the filters of these rows, each to what those before it have left."""
        settings = self._snapshot.settings[rows]
        bands = plain_records(len(self._snapshot))
        self._bands = bands

        def shorten(rows: Indices, found: NDArray[np.int32], last_ids: Any = ANY_ID) -> None:
            logits = found.view(np.float32)
            is_shorter = logits >= bands["kept_logit"][rows]
            last_ids = np.broadcast_to(last_ids, len(rows))
            is_tied = logits == bands["kept_logit"][rows]
            last_ids = np.where(
                is_tied, np.minimum(last_ids, bands["kept_last_id"][rows]), last_ids
            )
            bands["kept_logit"][rows[is_shorter]] = logits[is_shorter]
            bands["kept_last_id"][rows[is_shorter]] = last_ids[is_shorter]

        # What is found for a row that is not valid does no harm: its NaN or +inf is never masked.
        if len(some := rows[settings["top_n_sigma"] > 0]):
            shorten(some, self._run("sigma_floor", some)[:, 0])
        has_cutoff = (settings["top_k"] > 0) | (settings["top_p"] < 1)
        if len(some := rows[has_cutoff | (settings["log_min_p"] > -np.inf)]):
            found = self._run("survivors", some)
            shorten(some, found[:, 1], found[:, 2])
        has_threshold = np.maximum(settings["log_epsilon"], settings["log_eta"]) > -np.inf
        if len(some := rows[has_threshold | (settings["typical_p"] < 1)]):
            found = self._run("band", some)
            shorten(some, found[:, 0])
            bands["ceiling"][some] = found[:, 1].view(np.float32)

    def _narrowed(self, rows: Indices) -> Tiles:
        """The edited logits, masked down to their bands as far as those are known."""
        graphs = self._graphs
        for part, tile in self._edited.final(rows):
            if self._bands is not None:
                tile = graphs.run("keep", tile, pack(self._bands[part], graphs.tile))
            yield part, tile

    def _run(self, name: str, rows: Indices) -> NDArray[np.int32]:
        """Run a graph that takes a tile and its records, and wait for its results."""
        graphs = self._graphs

        def start(part: Indices, tile: Array) -> Array:
            return graphs.run(name, tile, pack(self._records[part], graphs.tile))

        return collect(self._narrowed(rows), start, rows)

    def _fetch(self, tiles: Tiles, rows: Indices) -> Logits:
        whole = collect(tiles, lambda _, tile: self._graphs.run("gather", tile), rows)
        return np.ascontiguousarray(whole[:, : self._snapshot.batch.vocab_size])


def _cheapest_first(records: Records) -> Indices:
    """An order of the rows. A tile is as slow as its slowest row, so like rows go together."""
    short = (records["top_k"] > 0) & (records["top_k"] <= SHORTLIST_BLOCKS)
    keys = np.array([records["top_p_rest"], ~short, records["greedy"] == 0])
    return np.lexsort(keys)


class _ProcessCollective:
    """A `primitives.Collective` of the mesh's processes, for plugins.

    Each process gets whole rows, so there is one slice. The rank is 0 only in the process of the
    mesh's first device.
    """

    size = 1

    def __init__(self, graphs: SamplerGraphs) -> None:
        self._graphs = graphs
        first = graphs.mesh.devices.flat[0]
        self.rank = int(first.process_index != jax.process_index(first.client))

    def all_gather(self, array: NDArray[Any]) -> NDArray[Any]:
        return array[None]

    def broadcast(self, array: NDArray[Any]) -> NDArray[Any]:
        graphs = self._graphs
        if not graphs.spans_processes:
            return array
        padding = round_up(array.size, graphs.width) - array.size
        words = np.pad(array.ravel().view(np.int32), (0, padding))
        parts = [
            graphs.run("broadcast", graphs.send(np.tile(part, (1, graphs.mesh.size))))
            for part in words.reshape(-1, graphs.width)
        ]
        return np.hstack(parts)[0, : array.size].view(array.dtype).reshape(array.shape)
