"""Everything that passes between a replica's driver and the pool, or one of its front ends."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from samplepool.sampling.batch import SamplingRequest
from samplepool.sampling.results import Failure, Logprobs
from samplepool.workers.messages import Control, RoutedExperts, TokenDetails
from samplepool.workers.transport.links import LinkAddress


class Flow(NamedTuple):
    """Whose a row is, when rows take turns. fair_queue.py has the rules."""

    priority: int = 0
    caller: str = ""
    call: int = 0


class RowOwner(NamedTuple):
    """A front end in another process than the pool's, to which the driver sends a row's tokens."""

    address: LinkAddress
    key: int  # Its own number for this run of the choice.
    queued: float  # Seconds from the request's arrival until the pool sent the row.
    is_suspect: bool = False  # It was in a crash, so the pool wants to know how far it gets.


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
    flow: Flow = Flow()  # noqa: RUF009 (it is immutable)
    owner: RowOwner | None = None


@dataclass(frozen=True)
class Release:
    """Stop running a row, and free its KV blocks."""

    row: int


@dataclass(frozen=True)
class GiveBack:
    """Return this many waiting rows to the pool, which has an idle replica."""

    rows: int


@dataclass(frozen=True)
class Stamp:
    """What front ends are told of the weights behind the steps from the `Control` `since` on."""

    since: int
    content: bytes  # A driver only passes it on.


Command = Admit | Release | GiveBack | Stamp | Control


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
    given_back: Sequence[int] = ()  # Rows.
    # These four are about rows that have an owner, and so are left out of `progress`.
    forwarded: int = 0  # How many made progress.
    ended: Sequence[int] = ()
    lengths: Mapping[int, int] = field(default_factory=dict)  # Of suspects' outputs, by row.
    unreachable: Sequence[LinkAddress] = ()  # Owners that some tokens could not be sent to.

    def __reduce__(self) -> tuple[Any, ...]:
        # Plain tuples pickle ten times as fast as named ones, and there is one for every row.
        return _unpickle_report, (vars(self) | {"progress": list(map(tuple, self.progress))},)


class OwnerReport(NamedTuple):
    """A front end's part of a step. It has the front end's keys in place of rows."""

    stamp: bytes | None  # None if it is that of the report before.
    progress: list[tuple[Any, ...]]  # The fields of each `Progress`.
    started: dict[int, RowStart]  # Here `waited` counts from the request's arrival.
    routed_experts: dict[int, RoutedExperts]


def _unpickle_report(fields: dict[str, Any]) -> Report:
    fields["progress"] = list(map(Progress._make, fields["progress"]))
    return Report(**fields)
