"""The requests of a front end whose pool is in another process.

The pool queues them and picks their replicas, and those replicas' drivers send their tokens here.
All that a request needs to go on is here too, so it outlives the link and even the pool's process.
"""

import itertools
import pickle
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from samplepool.cluster.errors import PoolBusyError, PoolError
from samplepool.cluster.messages import OwnerReport, Progress
from samplepool.cluster.outputs import RequestError
from samplepool.cluster.requests.remote import Resumption, Submission
from samplepool.cluster.requests.state import Choice, RequestState
from samplepool.cluster.routing.request_table import RequestTable, StepNews, name_call
from samplepool.cluster.routing.wanted_state import StampContent
from samplepool.cluster.sharing.protocol import (
    ChoiceHistory,
    CutShort,
    Ended,
    Recall,
    Submit,
    Submitted,
    Tick,
    pack,
)
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.transport.links import Link

_EPOCH = 0  # Keys tell a choice's runs apart here.
_REQUESTS_A_MESSAGE = 256  # The pool can then start on the first while it reads the others.


class _Unanswered(NamedTuple):
    requests: Sequence[RequestState]
    answered: Future[None]


class OwnRequests:
    """Any thread may call it. See `client.PoolClient` for `submit` and `abandon`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._table = RequestTable(on_end=self._tell_of_end)
        self._link: Link | None = None  # To the pool.
        self._max_queued = 0
        self._failure: RequestError | None = None
        self._numbers = itertools.count()  # For requests and for choices' keys alike.
        self._number_of: dict[RequestState, int] = {}
        self._by_number: dict[int, RequestState] = {}
        self._by_key: dict[int, Choice] = {}
        self._unanswered: dict[int, _Unanswered] = {}  # By their first request's number.
        self._newest_weights = 0

    def submit(self, requests: Sequence[RequestState], wait: bool) -> Future[None] | None:
        name_call(requests)
        with self._lock:
            if self._failure:
                raise PoolError(self._failure.message)
            if not (wait or self._link) and len(self._by_key) >= self._max_queued:
                waiting = f"{len(self._by_key)} are waiting for it"
                raise PoolBusyError(f"the pool is restarting, and {waiting}")
            for request in requests:
                number = next(self._numbers)
                self._number_of[request] = number
                self._by_number[number] = request
                self._table.add(request)
            return self._send(requests, wait)

    def abandon(self, requests: Iterable[RequestState]) -> bool:
        """Returns whether there is any to end at the next `tick`."""
        return self._table.abandon(requests)

    def tick(self) -> None:
        """Tell the pool of all that has happened here."""
        with self._lock:
            self._table.end_abandoned()
            if self._link:
                self._link.send(Tick(self._table.take_tally()))

    def attach(self, link: Link, max_queued: int) -> None:
        """Go on over a new link. The pool knows nothing of what came over an earlier one."""
        with self._lock:
            self._table.end_abandoned()
            self._link = link
            self._max_queued = max_queued
            self._newest_weights = 0
            self._send(list(self._number_of), wait=True)

    def detach(self) -> None:
        with self._lock:
            self._link = None
            while self._unanswered:
                self._unanswered.popitem()[1].answered.set_result(None)

    def fail_all(self, failure: RequestError) -> None:
        self.detach()
        with self._lock:
            self._failure = failure
            for request in self._table.unfinished():
                self._table.end(request, "error", failure)

    def handle(self, message: Submitted | Recall | CutShort) -> None:
        with self._lock:
            if isinstance(message, Submitted):
                self._take_answer(message)
            elif request := self._by_number.get(message.request):
                if isinstance(message, Recall):
                    self._send_history(request, message)
                else:
                    self._table.end(request, message.reason, message.error)

    def read_driver(self, link: Link) -> None:
        """Take in one driver's reports, until it goes."""
        while True:
            report: OwnerReport = link.receive()
            if report.stamp:  # The first report has one.
                stamp: StampContent = pickle.loads(report.stamp)
            with self._lock:
                self._accept(report, stamp)

    # The rest run with the lock held.

    def _send(self, requests: Sequence[RequestState], wait: bool) -> Future[None] | None:
        for request in requests:
            for choice in request.choices:
                if not choice.finish_reason:
                    self._give_new_key(choice)
        if not (self._link and requests):
            return None
        size = _REQUESTS_A_MESSAGE if wait else len(requests)  # Else all or none are refused.
        for first in range(0, len(requests), size):
            batch = requests[first : first + size]
            answered = Future[None]()
            answered.set_running_or_notify_cancel()  # So that whoever waits cannot cancel it.
            number = self._number_of[batch[0]]
            self._unanswered[number] = _Unanswered(batch, answered)
            try:
                packed = pack([Submission.of(one, self._number_of[one]) for one in batch])
            except InvalidParameterError as error:
                self._take_answer(Submitted(number, PoolError(str(error))))
            else:
                self._link.send(Submit(number, packed, wait))
        return answered

    def _give_new_key(self, choice: Choice) -> None:
        """Tokens that are still on their way under the old one will be drawn again."""
        self._by_key.pop(choice.row, None)
        choice.row = next(self._numbers)
        choice.epoch = _EPOCH
        choice.sent_at = choice.request.arrived  # Drivers count the whole wait.
        self._by_key[choice.row] = choice

    def _take_answer(self, message: Submitted) -> None:
        unanswered = self._unanswered.pop(message.first_request, None)
        if unanswered is None:
            return
        if isinstance(message.refusal, PoolError):
            for request in unanswered.requests:
                if request.unfinished:
                    self._table.forget(request)
                    self._forget(request, request.choices, is_last=True)
                    request.listener(message.refusal)
        unanswered.answered.set_result(None)

    def _send_history(self, request: RequestState, recall: Recall) -> None:
        first_index = request.choices[0].index
        choice = request.choices[recall.choice - first_index]
        if self._link and not choice.finish_reason:
            self._give_new_key(choice)
            resumption = Resumption(choice.row, choice.resume_point())
            self._link.send(ChoiceHistory(recall.request, recall.choice, resumption))

    def _accept(self, report: OwnerReport, stamp: StampContent) -> None:
        self._table.end_abandoned()
        self._table.note_starts(self._by_key, report.started, stamp.replica)
        progress = list(map(Progress._make, report.progress))
        for one in progress:
            choice = self._by_key.get(one.row)
            if choice and choice.request.fingerprint_by_kind:
                choice.request.pin(stamp.device_kind)
        self._newest_weights = max(self._newest_weights, stamp.since)
        news = StepNews(
            epoch=_EPOCH,
            progress=progress,
            routed_experts=report.routed_experts,
            provenances=stamp.provenances,
            is_current=stamp.since >= self._newest_weights,
        )
        self._table.accept(self._by_key, news)

    def _tell_of_end(self, request: RequestState, ended: list[Choice]) -> None:
        is_last = not request.unfinished
        if self._link:
            message = Ended(
                request=self._number_of[request],
                reasons={choice.index: str(choice.finish_reason) for choice in ended},
                is_last=is_last,
                error=request.error,
                tally=self._table.take_tally(),
            )
            self._link.send(message)
        self._forget(request, ended, is_last)

    def _forget(self, request: RequestState, choices: list[Choice], is_last: bool) -> None:
        for choice in choices:
            self._by_key.pop(choice.row, None)
        if is_last:
            del self._by_number[self._number_of.pop(request)]
