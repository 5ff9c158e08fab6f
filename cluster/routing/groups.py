"""A pool's replicas come in groups that are alike. Most pools have one."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from samplepool.cluster.config import PoolConfig
from samplepool.cluster.routing.step_times import StepTimes


@dataclass(eq=False)
class Group:
    name: str
    config: PoolConfig
    kind: str = ""  # The first replica's device kind. Every later one has to have the same.
    step_times: StepTimes = field(default_factory=StepTimes)

    @property
    def max_assigned(self) -> int:
        """The most choices with one driver. The rest wait in the pool, free to go elsewhere."""
        # A little more than a batch, so that a row is at hand as soon as another ends.
        return self.config.max_num_seqs + self.config.max_num_seqs // 4 + 2

    def seconds_per_token(self, rows_by_replica: Sequence[int], queued: int) -> float:
        """What one more choice could expect on the group's least busy replica.

        A full group counts the wait behind the `queued` choices, since that can still beat starting
        at once on a slow group.
        """
        batch_size = self.config.max_num_seqs
        rows = min(rows_by_replica) + 1
        rows_ahead: float = rows
        if rows > self.max_assigned:
            rows_ahead += queued / len(rows_by_replica)
        steps_per_token = max(rows_ahead / batch_size, 1)
        return self.step_times.predict(min(rows, batch_size)) * steps_per_token
