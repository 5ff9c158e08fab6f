"""All of a position's masks as one bitmask, which is all that a device has to apply."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from samplepool.sampling.results import Failure
from samplepool.sampling.settings import MASK
from samplepool.sampling.vocabulary import Bitmask

if TYPE_CHECKING:
    from samplepool.sampling.snapshot import Snapshot


class Masks(NamedTuple):
    """By row of logits. A row that is in neither may draw any token."""

    allowed: dict[int, Bitmask]
    failures: dict[int, Failure]


def masks_of(step: "Snapshot") -> Masks:
    masks, rows = Masks({}, {}), step.rows_with(MASK).tolist()
    by_grammar = _grammar_masks(step, rows) if rows else {}
    for row in rows:
        grammar = by_grammar.get(row)
        if isinstance(grammar, Failure):
            masks.failures[row] = grammar
        elif (mask := _combine(step, row, grammar)) is not None:
            masks.allowed[row] = mask
    return masks


def _grammar_masks(step: "Snapshot", rows: list[int]) -> dict[int, Bitmask | Failure]:
    places = {
        row: (state, step.histories[row].output, step.confirmed(row), step.drafts.get(row, ()))
        for row in rows
        if (state := step.histories[row].grammar)
    }
    if not places:
        return {}
    from samplepool.sampling.grammar.grammar import fill_masks

    return dict(zip(places, fill_masks(list(places.values())), strict=True))


def _combine(step: "Snapshot", row: int, grammar: Bitmask | None) -> Bitmask | None:
    history = step.histories[row]
    controls = history.controls
    banned = controls.banned_after(step.output(row, controls.longest_lead))
    too_early = step.positions[row] < history.request.params.min_tokens
    if grammar is None and not banned:
        return controls.early_mask if too_early else controls.mask
    mask = controls.vocabulary.known_tokens if controls.mask is None else controls.mask
    mask = _without(mask if grammar is None else mask & grammar[: len(mask)], banned)
    if too_early:
        unending = _without(mask, controls.end_token_ids)
        if grammar is None or unending.any():
            return unending
    return mask


def _without(mask: Bitmask, token_ids: Sequence[int]) -> Bitmask:
    bits = bytearray(mask)
    for token in token_ids:
        bits[token >> 3] &= ~(1 << (token & 7))
    return np.frombuffer(bits, np.uint8)
