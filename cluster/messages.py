"""Everything that passes between the pool and a replica's driver."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from samplepool.sampling.batch import SamplingRequest
from samplepool.sampling.results import Failure, Logprobs
from samplepool.workers.messages import Details


@dataclass(frozen=True)
class Admit:
    """Run one choice onward from its history. The pool never uses a row number twice."""

    row: int
    request: SamplingRequest
    max_tokens: int  # counting the output that it already has
    end_token_ids: frozenset[int]
    scored: int | None = None  # The first token of the prompt that still needs its logprob.


@dataclass(frozen=True)
class Release:
    row: int


class Progress(NamedTuple):
    """A row's output from `index` on, and perhaps the reason why it has no more."""

    row: int
    index: int  # type: ignore[assignment]
    token_ids: Sequence[int] = ()
    error: Failure | None = None
    details: Sequence[Details] = ()  # One for each token, or none.
    prompt_index: int = 0
    prompt_logprobs: Sequence[Logprobs] = ()  # For the prompt's tokens from `prompt_index` on.
    prompt_done: bool = True


@dataclass(frozen=True)
class Load:
    running: int = 0
    waiting: int = 0
    blocks_in_use: int = 0
    blocks: int = 1
    # Totals since the driver started.
    preemptions: int = 0
    prefix_queries: int = 0
    prefix_hits: int = 0
    drafted: int = 0
    accepted: int = 0
    compilations: int = 0


@dataclass(frozen=True)
class Report:
    epoch: int
    progress: Sequence[Progress]
    waited: Mapping[int, float]  # Seconds in the driver's queue, for rows that have just started.
    seconds: Mapping[str, float]  # The step's time, by phase.
    load: Load
    busy: bool
    tokens: int = 0  # How many the step ran.

    def __reduce__(self) -> tuple[Any, ...]:
        """Plain tuples pickle ten times as fast as named ones, and there is one for every row."""
        rest = self.waited, self.seconds, self.load, self.busy, self.tokens
        return _report, (self.epoch, list(map(tuple, self.progress)), *rest)


def _report(epoch: int, progress: list[tuple[Any, ...]], *rest: Any) -> Report:
    return Report(epoch, list(map(Progress._make, progress)), *rest)
