"""The pool's side of one running replica."""

from dataclasses import dataclass, field

from samplepool.cluster.messages import Command, Load
from samplepool.cluster.requests.state import Choice
from samplepool.cluster.routing.groups import Group
from samplepool.workers.messages import Control


@dataclass(eq=False, kw_only=True)
class ReplicaChannel:
    """What a replica has been given, and what it has yet to hear. A restart gets a new one."""

    replica: int  # The replica's number, which it keeps across restarts.
    group: Group
    epoch: int  # No other channel has the same, so a lost replica's tokens are never mistaken.
    first_control: Control  # The replica takes this on before its first step.
    acknowledged: int  # The number of the last `Control` that it has taken on.
    assigned: dict[int, Choice] = field(default_factory=dict)  # By row.
    # Those of them that the driver has finished. Their front ends have yet to say so.
    ended: set[int] = field(default_factory=set)
    commands: list[Command] = field(default_factory=list)  # For its driver's next step.
    load: Load = field(default_factory=Load)
    waiting_since: float | None = None  # Since when its driver has had waiting rows.
    draining: bool = False  # It takes no new requests, and closes once it has none.
    isolated: Choice | None = None  # A choice that has the replica to itself. See dispatcher.py.

    @property
    def rows(self) -> int:
        """How many its driver has, running or waiting."""
        return len(self.assigned) - len(self.ended)

    def can_run(self, choice: Choice) -> bool:
        return choice.request.kinds is None or self.group.kind in choice.request.kinds
