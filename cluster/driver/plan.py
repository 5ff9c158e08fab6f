"""A step while the scheduler puts it together, and then while it is in flight."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from samplepool.cluster.driver.kv_cache import Allocation
from samplepool.cluster.driver.rows import Row
from samplepool.workers.messages import DraftOrder, Join, StateMark

if TYPE_CHECKING:
    from samplepool.sampling.structured import StructuredOutputsParams


@dataclass(kw_only=True)
class StepPlan:
    """The rows of the next step so far, and what is left of its budgets."""

    # Running rows that only decode one more token in the same block. Most rows do, in most steps,
    # so they skip the bookkeeping that the others need.
    decoding: list[Row]
    others: list[Row]  # The rest of the running rows.
    rows_left: int
    tokens_left: int
    logits_left: int

    chunks: dict[int, int] = field(default_factory=dict)  # Tokens by row, but for `decoding`.
    new_blocks: dict[int, list[int]] = field(default_factory=dict)
    new_window_blocks: dict[int, list[int]] = field(default_factory=dict)
    new_states: dict[int, list[StateMark]] = field(default_factory=dict)
    joined: list[Join] = field(default_factory=list)
    drafts: dict[int, list[int]] = field(default_factory=dict)
    draft_order: DraftOrder | None = None
    is_starved: bool = False  # A running row had to be left out, so no waiting one may start.

    @property
    def has_budget(self) -> bool:
        return self.tokens_left > 0 and self.logits_left > 0

    def chunk_for(self, row: Row) -> int:
        """How many of the row's tokens fit. Scoring a prompt takes logits for each of them."""
        if not self.has_budget:
            return 0
        room = min(self.tokens_left, self.logits_left) if row.is_scoring else self.tokens_left
        return min(row.length - row.scheduled, room)

    def add_chunk(self, row: Row, count: int, gained: Allocation) -> None:
        self.chunks[row.id] = count
        self.rows_left -= 1
        self.tokens_left -= count
        self.logits_left -= count if row.is_scoring else 1
        self.add_allocation(row, gained)

    def add_drafts(self, row: Row, drafts: list[int], gained: Allocation) -> None:
        self.drafts[row.id] = drafts
        self.reserve_drafts(row, len(drafts), gained)

    def reserve_drafts(self, row: Row, count: int, gained: Allocation) -> None:
        self.tokens_left -= count
        self.logits_left -= count
        self.add_allocation(row, gained)

    def add_allocation(self, row: Row, gained: Allocation) -> None:
        if gained.blocks:
            self.new_blocks.setdefault(row.id, []).extend(gained.blocks)
        if gained.window_blocks:
            self.new_window_blocks.setdefault(row.id, []).extend(gained.window_blocks)
        if gained.states:
            self.new_states.setdefault(row.id, []).extend(gained.states)


@dataclass
class PendingChanges:
    """What has happened since the last step, for the next one to tell the shards. See `Step`."""

    left: list[int] = field(default_factory=list)
    new_grammars: dict[int, "StructuredOutputsParams"] = field(default_factory=dict)
    dropped_grammars: list[int] = field(default_factory=list)
    retried: list[int] = field(default_factory=list)
    rewound: dict[int, int] = field(default_factory=dict)
    drawn: dict[int, Sequence[int]] = field(default_factory=dict)


class RowInFlight(NamedTuple):
    """One row's part of a step in flight."""

    row: Row
    end: int  # How many of its tokens are in the KV cache after the step.
    score_from: int  # The first token of the prompt that the step scores.
    samples: bool


class StepInFlight(NamedTuple):
    number: int
    decoding: list[Row]
    others: list[RowInFlight]
    tokens: int
    has_model_drafts: bool
