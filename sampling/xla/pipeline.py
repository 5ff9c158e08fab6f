"""The order of a step. Every process of a mesh runs it alike, and so calls the same graphs."""

from typing import Any, cast

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from samplepool.sampling import settings as needs
from samplepool.sampling.outcome import Outcome
from samplepool.sampling.results import NO_TOKEN, Logits, Logprobs, SampleResult, Survivors
from samplepool.sampling.snapshot import Snapshot
from samplepool.sampling.xla import reports
from samplepool.sampling.xla.fields import Records, pack, plain_records, records_of
from samplepool.sampling.xla.graphs import Graphs
from samplepool.sampling.xla.padded import PaddedLogits
from samplepool.sampling.xla.ranking import SHORTLIST_BLOCKS
from samplepool.sampling.xla.seen import SeenTokens
from samplepool.sampling.xla.tiles import Edited, Rows, Tiles, collect


class Pipeline:
    def __init__(
        self, graphs: Graphs, logits: Logits | PaddedLogits, step: Snapshot, seen: SeenTokens
    ) -> None:
        self._graphs, self._step, self._records = graphs, step, records_of(step)
        self._rows = np.arange(len(step))
        seen.catch_up(step)
        edited = self._edited = Edited(graphs, logits, step, self._records, seen)
        processes = _Processes(graphs)
        self._outcome = Outcome(step, processes, range(step.batch.vocab_size))
        self._outcome.observe(lambda rows: self._fetch(edited.penalized(rows), rows))
        self._outcome.process(lambda rows: self._fetch(edited.final(rows), rows), edited.replace)
        self._failed = np.zeros(len(step), np.int32)
        self._failed[list(self._outcome.failures)] = 1
        if step.needs & (needs.OBSERVERS | needs.PROCESSORS):
            self._failed = processes.broadcast(self._failed)

    def sample(self) -> SampleResult:
        graphs, records = self._graphs, self._records

        def draw(rows: Rows, tile: Array) -> Array:
            name = "greedy" if records["greedy"][rows].all() else "draw"
            return graphs.run(name, tile, pack(records[rows], graphs.tile))

        drawn = collect(self._edited.final(self._cheapest_first()), draw, self._rows)
        peaks = drawn[:, 0].view(np.float32)
        token_ids = np.where(np.isfinite(peaks) & (self._failed == 0), drawn[:, 1], NO_TOKEN)
        logprobs, masks = self._reports(token_ids)
        return self._outcome.result(
            token_ids, (peaks == -np.inf) & (self._failed == 0), logprobs, masks
        )

    @np.errstate(all="ignore")
    def probabilities(self) -> Logits:
        """The devices find the survivors. The result is as large as the logits in any case."""
        found = self._survivors(self._rows)
        peak, least = found[:, :1].view(np.float32), found[:, 1:2].view(np.float32)
        logits = self._fetch(self._edited.final(self._rows), self._rows)
        tied = (logits == least) & (np.arange(logits.shape[1]) <= found[:, 2:])
        kept = ((logits > least) | tied) & np.isfinite(peak) & (self._failed == 0)[:, None]
        scores = (logits - peak) / self._records["temperature"][:, None]
        weights = np.where(kept, np.exp(scores.astype(np.float64)), 0)
        shares: Logits = (weights / weights.sum(1, keepdims=True).clip(1)).astype(np.float32)
        return shares

    def _cheapest_first(self) -> Rows:
        """Rows of a tile wait for the slowest, so those that are alike go together."""
        records = self._records
        short = (records["top_k"] > 0) & (records["top_k"] <= SHORTLIST_BLOCKS)
        keys = np.array([records["top_p_rest"], ~short, records["greedy"] == 0])
        return np.lexsort(keys)

    def _reports(self, token_ids: Rows) -> tuple[dict[int, Logprobs], dict[int, Survivors]]:
        """A row whose raw logits turn out to be broken loses its entry of `token_ids`."""
        graphs, step, edited = self._graphs, self._step, self._edited

        def asking(need: int) -> Rows:
            rows = step.rows_with(need)
            return cast(Rows, rows[token_ids[rows] != NO_TOKEN])

        def measuring(records: Records) -> Records:
            records["token_id"], records["listed"] = token_ids, step.settings["logprobs"]
            return records

        def report(tiles: Tiles, records: Records) -> dict[int, Logprobs]:
            return reports.logprobs(graphs, tiles, records, step.batch.vocab_size)

        logprobs: dict[int, Logprobs] = {}
        masks: dict[int, Survivors] = {}
        if len(rows := asking(needs.RAW_LOGPROBS)):
            logprobs = report(edited.raw(rows), measuring(plain_records(len(step))))
            token_ids[[row for row in rows.tolist() if row not in logprobs]] = NO_TOKEN
        if len(rows := asking(needs.TEMPERATURE_LOGPROBS)):
            logprobs |= report(edited.final(rows), measuring(self._records.copy()))
        if len(rows := asking(needs.PROCESSED_LOGPROBS | needs.SAMPLING_MASK)):
            kept, found = measuring(self._records.copy()), self._survivors(rows)
            kept["kept_logit"][rows] = found[:, 1].view(np.float32)
            kept["kept_last_id"][rows] = found[:, 2]
            logprobs |= report(edited.final(asking(needs.PROCESSED_LOGPROBS)), kept)
            masks = reports.sampling_masks(graphs, edited.final(asking(needs.SAMPLING_MASK)), kept)
        return logprobs, masks

    def _survivors(self, rows: Rows) -> NDArray[np.int32]:
        graphs = self._graphs

        def find(some: Rows, tile: Array) -> Array:
            return graphs.run("survivors", tile, pack(self._records[some], graphs.tile))

        return collect(self._edited.final(rows), find, rows)

    def _fetch(self, tiles: Tiles, rows: Rows) -> Logits:
        whole = collect(tiles, lambda _, tile: self._graphs.run("gather", tile), rows)
        return np.ascontiguousarray(whole[:, : self._step.batch.vocab_size])


class _Processes:
    """See `primitives.Collective`. Each process gets whole rows, so there is one slice."""

    size = 1

    def __init__(self, graphs: Graphs) -> None:
        self._graphs = graphs
        first = graphs.mesh.devices.flat[0]
        self.rank = int(first.process_index != jax.process_index(first.client))

    def all_gather(self, array: NDArray[Any]) -> NDArray[Any]:
        return array[None]

    def broadcast(self, array: NDArray[Any]) -> NDArray[Any]:
        graphs = self._graphs
        if not graphs.spans_processes:
            return array
        words = np.pad(array.ravel().view(np.int32), (0, -array.size % graphs.width))
        parts = [
            graphs.run("broadcast", graphs.send(np.tile(part, (1, graphs.mesh.size))))
            for part in words.reshape(-1, graphs.width)
        ]
        return np.hstack(parts)[0, : array.size].view(array.dtype).reshape(array.shape)
