"""Share out the experts that a step's tokens went to, among the rows that asked for them."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from samplepool.sampling.results import Tensor
from samplepool.workers.backend import FlatBatch
from samplepool.workers.messages import RoutedExperts, Step
from samplepool.workers.step.layout import ShardRow


class TokenSpan(NamedTuple):
    """Where a row's tokens are in a step."""

    position: int  # Of the first one, in the row's history.
    tokens: slice  # Of the flat batch.


class ExpertRequests:
    """The rows of the batch that have `return_routed_experts`."""

    def __init__(self) -> None:
        self._rows: set[int] = set()

    def spans(
        self, step: Step, rows: Mapping[int, ShardRow], flat: FlatBatch
    ) -> dict[int, TokenSpan]:
        """By row, for those that run tokens in `flat`. Call it for every step."""
        self._rows.difference_update(step.left)
        for join in step.joined:
            if join.request.params.return_routed_experts:
                self._rows.add(join.row)
        if not self._rows:
            return {}
        row_by_slot = {rows[row].slot: row for row in self._rows}
        runs = np.unique(flat.slots, return_index=True, return_counts=True)
        return {
            row_by_slot[slot]: TokenSpan(int(flat.positions[first]), slice(first, first + count))
            for slot, first, count in np.transpose(runs).tolist()
            if slot in row_by_slot
        }


def share_out(experts: Tensor, spans: Mapping[int, TokenSpan]) -> dict[int, RoutedExperts]:
    """Each row's own copy of its part of `Backend.routed_experts`, which is on the host."""
    experts = np.asarray(experts)
    return {
        row: RoutedExperts(span.position, experts[span.tokens].astype(np.uint16))
        for row, span in spans.items()
    }
