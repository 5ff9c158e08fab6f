"""Logprobs, ranks and surviving ids, put together from what the `measure` graph finds."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from jax import Array
from numpy.typing import NDArray

from samplepool.sampling.results import (
    MAX_MASK_TOKENS,
    MAX_NAMED_TOKENS,
    NO_TOKEN,
    Logprobs,
    Survivors,
    build_logprobs,
    tied_ranks,
    with_named,
)
from samplepool.sampling.xla.fields import Records, pack
from samplepool.sampling.xla.graphs import PICKED, SamplerGraphs
from samplepool.sampling.xla.tiles import Indices, Tiles

MEASURES = np.dtype(
    [(name, np.float32) for name in ("peak", "total", "logit")]
    + [(name, np.int32) for name in ("rank", "last_rank", "kept")]
)


@np.errstate(all="ignore")
def logprobs(
    graphs: SamplerGraphs,
    tiles: Tiles,
    records: Records,
    vocab_size: int,
    named_tokens: Callable[[Indices], NDArray[np.int32] | None] = lambda _: None,
) -> dict[int, Logprobs]:
    """The logprobs that `records` ask for, by row. Rows that are broken are left out.

    `named_tokens` is `Snapshot.named_tokens`.
    """
    found: dict[int, Logprobs] = {}
    for rows, tile, measures, members in _measured(graphs, tiles, records):
        sizes = np.array([len(ids) for ids in members])
        ids, logits = _best_first(graphs, tile, members, sizes)
        values = _logprobs_of(np.column_stack([measures["logit"], logits]), measures, records[rows])
        ranks = tied_ranks(logits, logits[np.arange(len(rows)), sizes - 1], measures["last_rank"])
        own_ranks = np.where(measures["logit"] == -np.inf, vocab_size, measures["rank"])
        chosen = zip(values[:, 0].tolist(), own_ranks.tolist(), strict=True)
        in_tile = build_logprobs(chosen, ids, values[:, 1:], ranks, sizes)
        if (named := named_tokens(rows)) is not None:
            logits, ranks = _rank(graphs, tile, named, records[rows])
            values = _logprobs_of(logits, measures, records[rows])
            in_tile = [
                with_named(*row, vocab_size)
                for row in zip(in_tile, named, values, ranks, strict=True)
            ]
        for place in np.flatnonzero(np.isfinite(measures["peak"])):
            found[int(rows[place])] = in_tile[place]
    return found


def sampling_masks(graphs: SamplerGraphs, tiles: Tiles, records: Records) -> dict[int, Survivors]:
    records = records.copy()
    records["listed"] = MAX_MASK_TOKENS
    return {
        row: Survivors(ids.tolist(), kept > MAX_MASK_TOKENS)
        for rows, _, measures, members in _measured(graphs, tiles, records)
        for row, kept, ids in zip(rows.tolist(), measures["kept"].tolist(), members, strict=True)
    }


def _logprobs_of(logits: NDArray[Any], measures: NDArray[Any], records: Records) -> NDArray[Any]:
    scores = (logits - measures["peak"][:, None]) / records["temperature"][:, None]
    return np.asarray(scores - np.log(measures["total"].astype(float))[:, None], np.float32)


def _rank(
    graphs: SamplerGraphs, tile: Array, named: NDArray[np.int32], records: Records
) -> tuple[NDArray[np.float32], NDArray[np.int32]]:
    """The logits and ranks of a tile's named tokens."""
    rows, most = named.shape
    token_ids = np.full((graphs.tile, MAX_NAMED_TOKENS), NO_TOKEN, np.int32)
    token_ids[:rows, :most] = named
    found = np.asarray(graphs.run("rank", tile, token_ids, pack(records, graphs.tile)))
    bits, ranks = np.hsplit(found[:rows], 2)
    return bits[:, :most].view(np.float32), ranks[:, :most]


def _measured(
    graphs: SamplerGraphs, tiles: Tiles, records: Records
) -> Iterator[tuple[Indices, Array, NDArray[Any], list[Indices]]]:
    """Each tile with its rows' measures, and the ids that they list, ascending."""
    started = [
        (rows, tile, graphs.run("measure", tile, pack(records[rows], graphs.tile)))
        for rows, tile in tiles
    ]
    for rows, tile, result in started:
        measures, bits = np.hsplit(np.asarray(result)[: len(rows)], [MEASURES.itemsize // 4])
        members = [_set_bits(words) for words in bits]
        yield rows, tile, measures.copy().view(MEASURES)[:, 0], members


def _set_bits(words: NDArray[np.int32]) -> Indices:
    """The positions of the set bits, ascending. Only the words that are not 0 are unpacked."""
    occupied = np.flatnonzero(words)
    places = np.flatnonzero(np.unpackbits(words[occupied].view(np.uint8), bitorder="little"))
    ids: Indices = occupied[places >> 5] * 32 + (places & 31)
    return ids


def _best_first(
    graphs: SamplerGraphs, tile: Array, members: list[Indices], sizes: Indices
) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """The members' ids and logits, by falling logit and padded with -inf."""
    most = int(sizes.max())
    ids = np.zeros((graphs.tile, most + PICKED), np.int32)
    logits = np.zeros(ids.shape, np.float32)
    for place, own in enumerate(members):
        ids[place, : len(own)] = own
    for start in range(0, most, PICKED):
        bits = graphs.run("pick", tile, ids[:, start : start + PICKED])
        logits[:, start : start + PICKED] = np.asarray(bits).view(np.float32)
    logits = logits[: len(members), : max(most, 1)]
    logits[np.arange(logits.shape[1]) >= sizes[:, None]] = -np.inf
    order = np.arange(len(members))[:, None], np.argsort(-logits, axis=1, kind="stable")
    return ids[order], logits[order]
