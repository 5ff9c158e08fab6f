"""What the scheduler knows of one row, and what it may still spend in a step."""

from dataclasses import dataclass, field

from samplepool.cluster.driver.speculation import Drafter
from samplepool.cluster.messages import Admit


@dataclass(eq=False, slots=True)
class Row:
    admit: Admit
    tokens: list[int]  # The prompt, and the output that has come back.
    prompt_length: int
    scored: int  # The first token of the prompt that no step has been asked to score.
    drafter: Drafter | None
    scheduled: int = 0  # Tokens whose keys and values are cached, or will be by a step in flight.
    awaited: int = 0  # Tokens that steps in flight are sure to sample.
    drafted: int = 0  # Drafts in flight, each of which may bring one more.
    steps_in_flight: int = 0
    blocks: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)
    remembered: int = 0  # Leading blocks that the prefix cache has been told of.
    id: int = field(init=False)
    final_length: int = field(init=False)

    def __post_init__(self) -> None:
        self.id, self.final_length = self.admit.row, self.prompt_length + self.admit.max_tokens

    @property
    def length(self) -> int:
        return len(self.tokens) + self.awaited

    @property
    def is_scoring(self) -> bool:
        return self.scored < self.prompt_length

    @property
    def skippable(self) -> int:
        """How many leading tokens need no logits, and so may come from the prefix cache."""
        return (self.scored if self.is_scoring else len(self.tokens)) - 1

    def guesses(self) -> list[int]:
        room = self.final_length - self.length - 1
        return self.drafter.propose(self.tokens)[:room] if self.drafter and room > 0 else []


@dataclass
class Budget:
    tokens: int
    logits: int

    def __bool__(self) -> bool:
        return self.tokens > 0 and self.logits > 0

    def chunk_for(self, row: Row) -> int:
        most = min(self.tokens, self.logits) if row.is_scoring else self.tokens
        return min(row.length - row.scheduled, most) if self else 0

    def spend(self, row: Row, count: int) -> None:
        self.tokens -= count
        self.logits -= count if row.is_scoring else 1
