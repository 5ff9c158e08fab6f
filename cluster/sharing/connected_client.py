"""A link to a named pool that runs in another process. host.py is the other end."""

import itertools
import pickle
import threading
import uuid
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import ray

from samplepool.cluster.errors import PoolError
from samplepool.cluster.outputs import PoolStatus, RequestError
from samplepool.cluster.requests.admission import Chat, Prompt, Text
from samplepool.cluster.requests.state import Record
from samplepool.cluster.sharing.broker import NAMESPACE, OWNER, PROTOCOL, Letter, Post, published
from samplepool.cluster.sharing.host import portable
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.params import SamplingParams

_GONE = RequestError("pool_closed", "the pool is closed, or out of reach", retryable=True)
_PROMPT_SECONDS = 15  # For the calls that take the pool no time.


def find(name: str) -> str:
    pools = published()
    boxes = [box for box, pool in pools.items() if pool == name]
    if len(boxes) != 1:
        known = ", ".join(map(repr, pools.values())) or "none"
        count = "several pools have" if boxes else "no pool has"
        raise InvalidParameterError("name", f"{count} the name {name!r}; running: {known}")
    return boxes[0]


class Link:
    """Stands in for the admission, the engine and the fleet of a pool in another process."""

    tokenizer = None

    def __init__(self, box: str) -> None:
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._closed = False
        self._answers: dict[int, Future[Any]] = {}
        self._records: dict[int, Record] = {}
        self._number_of: dict[Record, int] = {}
        try:
            mailbox = ray.get_actor(box, NAMESPACE)
        except ValueError:
            raise PoolError(_GONE.message) from None
        self._post = Post(mailbox, uuid.uuid4().hex, self._read, self._fail_all)
        self._post.start()
        try:
            if self._ask("greet", timeout=_PROMPT_SECONDS) != PROTOCOL:
                raise PoolError("the pool runs another release of samplepool; install the same one")
        except BaseException:
            self.close()
            raise

    def record(
        self, prompt: Prompt | Chat | Text, params: object, request_id: str | None
    ) -> Record:
        ours = None if params is None else SamplingParams.coerce(params)
        return Record(**self._ask("record", prompt, ours, request_id))

    def params(self, /, **fields: Any) -> SamplingParams:
        params: SamplingParams = self._ask("params", fields)
        return params

    def submit(self, records: Sequence[Record], wait: bool = True) -> None:
        numbered = {next(self._numbers): record for record in records}
        self._records.update(numbered)
        self._number_of.update({record: number for number, record in numbered.items()})
        # It does not wait, since it may be on an event loop. A refusal goes to the listeners.
        fields = {number: portable(record) for number, record in numbered.items()}
        self._send("submit", fields, wait).add_done_callback(partial(self._refuse, numbered))

    def _refuse(self, numbers: Iterable[int], answer: Future[Any]) -> None:
        if isinstance(error := answer.result(), PoolError):
            for record in filter(None, map(self._forget, numbers)):
                record.listener(error)

    def abandon(self, records: Iterable[Record]) -> None:
        if numbers := [n for record in records if (n := self._number_of.get(record)) is not None]:
            self._post.send(OWNER, "abandon", body=numbers)

    def abort(self, request_id: str) -> bool:
        return bool(self._ask("abort", request_id))

    def status(self) -> PoolStatus:
        status: PoolStatus = self._ask("status", timeout=_PROMPT_SECONDS)
        return status

    def scale(self, replicas: int, wait: bool, name: str | None) -> None:
        self._ask("scale", replicas, wait, name)

    def close(self) -> None:
        self._post.send(OWNER, "leave")
        self._post.close()

    def _ask(self, subject: str, *arguments: object, timeout: float | None = None) -> Any:
        try:
            value = self._send(subject, *arguments).result(timeout)
        except TimeoutError:
            raise PoolError(f"the pool has not answered for {timeout} s") from None
        if isinstance(value, Exception):
            raise value
        return value

    def _send(self, subject: str, *arguments: object) -> Future[Any]:
        try:  # As bytes, so that what one side cannot pack or unpack fails this call alone.
            body = pickle.dumps(arguments)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise InvalidParameterError("request", f"should be plain data: {error}") from None
        number, answer = next(self._numbers), Future[Any]()
        with self._lock:
            if self._closed:
                raise PoolError(_GONE.message)
            self._answers[number] = answer
        self._post.send(OWNER, subject, number, body)
        return answer

    def _read(self, letter: Letter) -> None:
        if letter.subject == "dismissed":
            self._fail_all()
            self._post.close()
        elif letter.subject == "answer":
            if answer := self._answers.pop(letter.number, None):
                answer.set_result(letter.body)
        elif record := (self._forget if letter.body.finished else self._records.get)(letter.number):
            record.listener(letter.body)

    def _forget(self, number: int) -> Record | None:
        if record := self._records.pop(number, None):
            self._number_of.pop(record, None)
        return record

    def _fail_all(self) -> None:
        with self._lock:
            self._closed = True
        for number in list(self._answers):
            if answer := self._answers.pop(number, None):
                answer.set_result(PoolError(_GONE.message))
        for record in filter(None, map(self._forget, list(self._records))):
            record.error, record.unfinished = _GONE, 0
            for choice in record.choices:
                choice.finish("error")
            record.listener(record.output(record.choices))
