"""The pool's record of a request that a front end in another process owns.

It waits, runs and moves as any other, but it gets no tokens: the driver sends those to the front
end. So that tells the pool when a choice ends, and its history when it has to move.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from samplepool.cluster.messages import Admit, RowOwner
from samplepool.cluster.requests.given import GivenOutput
from samplepool.cluster.requests.state import Choice, RequestState, ResumePoint, Tenant
from samplepool.sampling.params import SamplingParams
from samplepool.workers.transport.links import LinkAddress


class Resumption(NamedTuple):
    key: int  # New for each run of a choice, so that the front end ignores an earlier run's tokens.
    point: ResumePoint


class Submission(NamedTuple):
    """All that the pool needs of a request. See `RequestState` for the fields."""

    number: int  # The front end's for it.
    request_id: str
    prompt_token_ids: list[int]
    params: SamplingParams
    max_tokens: int
    end_token_ids: frozenset[int]
    given: GivenOutput | None
    fingerprint_by_kind: Mapping[str, str] | None
    required_digest: str | None
    begun_with: str | None  # The digest of the weights that have made its results so far.
    caller: str
    call: int
    tenant: Tenant | None
    age: float  # In seconds, since the front end's clock may be another machine's.
    choices: dict[int, Resumption]  # The unfinished ones, by index.

    @classmethod
    def of(cls, request: RequestState, number: int) -> "Submission":
        """Each unfinished choice has its key as its `row`."""
        params = request.shard_params or request.params
        kinds = request.fingerprint_by_kind
        return cls(
            number=number,
            request_id=request.request_id,
            prompt_token_ids=request.prompt_token_ids,
            params=params._replace(stop=()) if params.stop else params,
            max_tokens=request.max_tokens,
            end_token_ids=request.end_token_ids,
            given=request.given,
            fingerprint_by_kind=kinds and {kind: kinds[kind] for kind in request.kinds or ()},
            required_digest=request.required_digest,
            begun_with=request.weights.digest if request.weights and request.digests else None,
            caller=request.caller,
            call=request.call,
            tenant=request.tenant,
            age=time.perf_counter() - request.arrived,
            choices={
                choice.index: Resumption(choice.row, choice.resume_point())
                for choice in request.choices
                if not choice.finish_reason
            },
        )


class RequestOwner(Protocol):
    """The engine calls it with its lock held, so it must not block."""

    address: LinkAddress  # Where drivers send the tokens.

    def recall(self, choice: "RemoteChoice") -> None:
        """Ask for its history."""

    def finish(self, request: "RemoteRequest", reason: str) -> None:
        """Its last choices have ended, by the pool's decision or by the owner's."""


@dataclass(eq=False, kw_only=True)
class RemoteRequest(RequestState):
    owner: RequestOwner
    number: int
    resumptions: Mapping[int, Resumption]

    @classmethod
    def of(cls, given: Submission, owner: RequestOwner) -> "RemoteRequest":
        request = cls(
            owner=owner,
            number=given.number,
            resumptions=given.choices,
            request_id=given.request_id,
            prompt_token_ids=given.prompt_token_ids,
            params=given.params,
            seed=given.params.seed or 0,
            max_tokens=given.max_tokens,
            end_token_ids=given.end_token_ids,
            given=given.given,
            fingerprint_by_kind=given.fingerprint_by_kind,
            required_digest=given.required_digest,
            caller=given.caller,
            call=given.call,
            tenant=given.tenant,
            arrived=time.perf_counter() - given.age,
        )
        request.has_begun = given.begun_with is not None
        return request

    def _make_choices(self) -> list[Choice]:
        self.by_index = {
            index: RemoteChoice(self, index, resumption)
            for index, resumption in self.resumptions.items()
        }
        return list(self.by_index.values())

    def usage(self) -> None:
        """Its front end counts it."""

    def deliver(self, changed: list[Choice]) -> None:
        if not self.unfinished:
            self.owner.finish(self, str(changed[-1].finish_reason))


class RemoteChoice(Choice):
    request: RemoteRequest

    def __init__(self, request: RemoteRequest, index: int, resumption: Resumption) -> None:
        super().__init__(request, index)
        self.resume_from(resumption)

    @property
    def length(self) -> int:
        return self.reported_length

    def resume_from(self, resumption: Resumption) -> None:
        self.lacks_history = False
        self.token_ids = resumption.point.token_ids
        # After a crash its driver keeps this up to date, for the search for the cause.
        self.reported_length = len(self.token_ids)
        self._resumption = resumption

    def recall(self) -> None:
        self.request.owner.recall(self)

    def resume_point(self) -> ResumePoint:
        return self._resumption.point

    def start_on(self, row: int, epoch: int) -> Admit:
        self.lacks_history = True
        request = self.request
        owner = RowOwner(
            request.owner.address, self._resumption.key, self.sent_at - request.arrived
        )
        return replace(super().start_on(row, epoch), owner=owner)
