"""A sampler's input: for each row of logits, a slot of the batch and a position in its output."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from samplepool.sampling.masks import Masks, masks_of
from samplepool.sampling.plugins import Call, Subject

if TYPE_CHECKING:
    from samplepool.sampling.batch import History, SamplingBatch

_NO_ROWS = np.zeros(0, np.int64)


@dataclass(frozen=True, eq=False)
class Snapshot:
    """Later changes to the batch leave it be. `settings` has the columns of settings.SETTINGS."""

    batch: "SamplingBatch"
    slots: NDArray[np.int64]
    positions: NDArray[np.int64]  # They count the drafts.
    settings: NDArray[Any]
    histories: Sequence["History"]
    needs: int  # Of all rows together.
    # For the rows that follow drafts: those tokens, which count as output.
    drafts: Mapping[int, Sequence[int]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.slots)

    @cached_property
    def masks(self) -> Masks:
        """They do not depend on the logits, so another thread can fill them during the forward."""
        return masks_of(self)

    def rows_with(self, needs: int) -> NDArray[np.int64]:
        return np.flatnonzero(self.settings["needs"] & needs) if self.needs & needs else _NO_ROWS

    def confirmed(self, row: int) -> int:
        """How much of the row's history comes before its drafts."""
        return int(self.positions[row]) - len(self.drafts.get(row, ()))

    def output(self, row: int, last: int | None = None) -> tuple[int, ...]:
        """The output before this row's position, or its `last` tokens."""
        start = 0 if last is None else max(int(self.positions[row]) - last, 0)
        confirmed, drafts = self.confirmed(row), self.drafts.get(row, ())
        return (*self.histories[row].output[start:confirmed], *drafts[max(start - confirmed, 0) :])

    def subject(self, row: int, calls: Sequence[Call]) -> Subject:
        return Subject(calls, self.histories[row].prompt, partial(self.output, row))
