"""When a draft model is worth its time. Costs are in steps of the target that have no drafts.

The policy reads no clock, so a busy machine does not change what it decides.
"""

from collections.abc import Collection
from typing import NamedTuple

from samplepool.cluster.driver.rows import Row

_TOKEN_COST = 0.04  # What a token adds to a step that is bound by reading the weights.
# A further draft has to bring tokens faster than the step does without it. This is that speed,
# divided by how often the next draft of a good run is kept.
_ODDS_PER_COST = 2.4
_HIGHEST_LEAST_ODDS = 0.8
# The draft model first has to read a row's history. A token of output repays about this many.
_HISTORY_PER_OUTPUT = 32

_ROW_CREDIT = 2.0
_REPLICA_CREDIT = 6.0  # It is larger, so that one hopeless row does not stop the others' drafts.
_TRIAL_CREDIT = 0.4  # After a pause.
_FIRST_PAUSE = 16  # In steps, as are the next two.
_LONGEST_ROW_PAUSE = 256
_LONGEST_REPLICA_PAUSE = 1024


class DraftModelLimits(NamedTuple):
    max_drafts: int  # For a row in one step.
    max_step_tokens: int  # Drafts fill a step only up to this many tokens.
    max_length: int  # The most tokens that the draft model can read.
    cost: float  # Of one step of the draft model.


class Backoff:
    """Pauses drafting when it has lost more than `credit`, for twice as long each time."""

    def __init__(self, credit: float, longest_pause: int) -> None:
        self.resumes_at = 0  # A step's number.
        self._full_credit = credit
        self._credit = credit
        self._longest_pause = longest_pause
        self._pause = _FIRST_PAUSE

    def record(self, gain: float, step: int) -> None:
        self._credit = min(self._credit + gain, self._full_credit)
        if self._credit == self._full_credit:
            self._pause = _FIRST_PAUSE
        elif self._credit < 0:
            self.resumes_at = step + 1 + self._pause
            self._pause = min(2 * self._pause, self._longest_pause)
            self._credit = _TRIAL_CREDIT


class DraftPolicy:
    def __init__(self, limits: DraftModelLimits) -> None:
        self._limits = limits
        # Without this one, every new request would find out anew that the draft model is useless.
        self._replica = Backoff(_REPLICA_CREDIT, _LONGEST_REPLICA_PAUSE)
        self._rows: dict[int, Backoff] = {}  # Those that have had drafts.

    def choose_rows(self, running: Collection[Row], step: int) -> set[int]:
        """The rows that should get drafts. In a full batch none does, and none is looked at."""
        # The draft model's step serves all rows at once, and pays only if each gets a draft.
        is_full = 2 * len(running) > self._limits.max_step_tokens
        if is_full or step < self._replica.resumes_at:
            return set()
        return {row.id for row in running if self._would_gain(row, step)}

    def share(self, row: Row, rows: int, step_tokens: int) -> int:
        """The most drafts for one of `rows`, in a step that has `step_tokens` without them."""
        spare = self._limits.max_step_tokens - step_tokens
        return min(spare // rows, self._limits.max_drafts, self._room(row))

    def least_odds(self, rows: int) -> float:
        """See `DraftOrder`. Every row waits for a step of the draft model, and for each token."""
        cost = self._limits.cost + _TOKEN_COST * rows
        return min(_ODDS_PER_COST * cost, _HIGHEST_LEAST_ODDS)

    def learn(self, row_id: int, drafted: int, accepted: int, step: int) -> None:
        gain = accepted - drafted * (self._limits.cost + _TOKEN_COST)
        if row_id not in self._rows:
            self._rows[row_id] = Backoff(_ROW_CREDIT, _LONGEST_ROW_PAUSE)
        self._rows[row_id].record(gain, step)
        self._replica.record(gain, step)

    def forget(self, row_id: int) -> None:
        self._rows.pop(row_id, None)

    def _room(self, row: Row) -> int:
        return min(row.room_for_drafts, self._limits.max_length - row.length)

    def _would_gain(self, row: Row, step: int) -> bool:
        # The first token does not wait for the draft model to read the prompt.
        has_begun = row.length > row.prompt_length
        if not has_begun or row.replays or row.is_stalled or self._room(row) <= 0:
            return False
        if backoff := self._rows.get(row.id):
            return step >= backoff.resumes_at
        return row.length <= _HISTORY_PER_OUTPUT * self._room(row)
