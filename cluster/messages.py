"""Everything that passes between the pool and a replica's driver."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from samplepool.sampling.batch import SamplingRequest
from samplepool.sampling.results import Failure, Logprobs
from samplepool.workers.messages import Control, RoutedExperts, TokenDetails


@dataclass(frozen=True)
class Admit:
    """Run one choice onward from its history. The pool never uses a row number twice."""

    row: int
    request: SamplingRequest
    max_tokens: int  # It counts the output that the choice already has.
    end_token_ids: frozenset[int]
    score_from: int | None = None  # The first token of the prompt that still needs its logprob.
    experts_from: int | None = None  # The first token whose routed experts the pool still needs.
    given_token_ids: Sequence[int] = ()  # What its output is said to be. They run as drafts.
    adapter: int = 0  # Its slot, or 0 for none.
    cache_salt: bytes = b""  # It shares cached blocks only with rows that have the same.


@dataclass(frozen=True)
class Release:
    """Stop running a row, and free its KV blocks."""

    row: int


Command = Admit | Release | Control


class Progress(NamedTuple):
    """What one step has produced for a row."""

    row: int
    index: int  # type: ignore[assignment]  # The place of the first new token in the output.
    token_ids: Sequence[int] = ()
    error: Failure | None = None  # Why the row has no tokens after these.
    details: Sequence[TokenDetails] = ()  # One for each token, or none at all.
    prompt_index: int = 0
    prompt_logprobs: Sequence[Logprobs] = ()  # For the prompt's tokens from `prompt_index` on.
    prompt_done: bool = True


class RowStart(NamedTuple):
    """A row has joined this replica's batch for the first time."""

    waited: float  # Seconds in the driver's queue.
    cached_tokens: int  # How much of its history the prefix cache had.


@dataclass(frozen=True, kw_only=True)
class Load:
    """How busy a replica is."""

    running: int = 0
    waiting: int = 0
    blocks_in_use: int = 0
    cache_usage: float = 0  # The share of the fullest pool, of blocks or of states, that rows hold.
    # The rest are totals since the driver started.
    preemptions: int = 0
    prefix_queries: int = 0
    prefix_hits: int = 0
    drafted: int = 0
    accepted: int = 0
    compilations: int = 0


@dataclass(frozen=True, kw_only=True)
class Report:
    """A driver's answer to a list of commands. It covers at most one step."""

    epoch: int
    progress: Sequence[Progress]
    started: Mapping[int, RowStart]  # By row, in the order in which they started.
    seconds: Mapping[str, float]  # The step's time, by phase.
    tokens: int  # How many the step ran.
    load: Load
    busy: bool  # Whether the driver has work to do without further commands.
    acknowledged: int  # The number of the last `Control` that every shard has taken on.
    ran_under: int = 0  # The number of the `Control` that was in force during the step.
    routed_experts: Mapping[int, RoutedExperts] = field(default_factory=dict)  # By row.

    def __reduce__(self) -> tuple[Any, ...]:
        # Plain tuples pickle ten times as fast as named ones, and there is one for every row.
        return _unpickle_report, (vars(self) | {"progress": list(map(tuple, self.progress))},)


def _unpickle_report(fields: dict[str, Any]) -> Report:
    fields["progress"] = list(map(Progress._make, fields["progress"]))
    return Report(**fields)
