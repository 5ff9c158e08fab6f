"""The pool's side of one front end in another process. own_requests.py is the other side."""

import pickle
import threading
import uuid

from samplepool.cluster.errors import PoolError
from samplepool.cluster.model.served import Served
from samplepool.cluster.outputs import RequestError
from samplepool.cluster.requests.remote import RemoteChoice, RemoteRequest, Submission
from samplepool.cluster.routing.engine import Engine
from samplepool.cluster.sharing.protocol import (
    ChoiceHistory,
    CutShort,
    Ended,
    Recall,
    Submit,
    Submitted,
    Tick,
    Tock,
)
from samplepool.workers.transport.links import Link, LinkAddress

_OTHER_WEIGHTS = RequestError(
    "no_weights", "the weights that it began with were replaced while it was cut off", False
)


class RemoteFrontEnd:
    """See `remote.RequestOwner`. One thread calls `handle`, and any may `send`."""

    def __init__(self, link: Link, address: LinkAddress, engine: Engine) -> None:
        self.address = address
        self.has_left = False
        self._link = link
        self._engine = engine
        self._caller = uuid.uuid4().hex
        self._requests: dict[int, RemoteRequest] = {}  # The unfinished ones, by their number.
        self._served: Served | None = None  # As it was last sent.
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        with self._sending:
            if (served := self._engine.served) is not self._served:
                self._served = served
                self._link.send(served.without_tensors())
            self._link.send(message)

    def handle(self, message: Submit | Ended | ChoiceHistory | Tick) -> None:
        if isinstance(message, Submit):
            self._submit(message)
        elif isinstance(message, Ended):
            self._engine.accept_tally(message.tally)
            find = self._requests.pop if message.is_last else self._requests.get
            if request := find(message.request, None):
                self._engine.accept_ends(request, message.reasons, message.error)
        elif isinstance(message, ChoiceHistory):
            if request := self._requests.get(message.request):
                self._engine.accept_history(request.by_index[message.choice], message.resumption)
        else:
            self._engine.accept_tally(message.tally)
            self.send(Tock(self._engine.failure))

    def leave(self) -> None:
        """Abort its requests."""
        self.has_left = True
        requests = self._requests
        self._requests = {}
        self._engine.abandon(list(requests.values()))

    def recall(self, choice: RemoteChoice) -> None:
        self.send(Recall(choice.request.number, choice.index))

    def finish(self, request: RemoteRequest, reason: str) -> None:
        if self._requests.pop(request.number, None):  # Otherwise the front end has ended it.
            self.send(CutShort(request.number, reason, request.error))

    def _submit(self, message: Submit) -> None:
        try:
            submissions: list[Submission] = pickle.loads(message.requests)
        except Exception as error:  # Unpickling may raise anything.
            problem = f"the pool cannot read the request, which should be plain data: {error!r}"
            self.send(Submitted(message.first_request, PoolError(problem)))
            return
        requests = [RemoteRequest.of(one, self) for one in submissions if self._may_go_on(one)]
        for request in requests:
            request.caller = request.caller or self._caller
            self._requests[request.number] = request
        refusal = None
        try:
            self._engine.submit(requests, message.wait)
        except PoolError as error:
            refusal = error
            for request in requests:
                del self._requests[request.number]
        self.send(Submitted(message.first_request, refusal))

    def _may_go_on(self, submission: Submission) -> bool:
        """An update that waits for running requests could not wait for one that was cut off."""
        weights = self._engine.served.provenances.get(submission.params.lora)
        if submission.begun_with in (None, weights and weights.digest):
            return True
        self.send(CutShort(submission.number, "error", _OTHER_WEIGHTS))
        return False
