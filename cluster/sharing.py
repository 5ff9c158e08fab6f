"""A named pool's two ends: the host in its own process, and a link to it from another."""

import contextlib
import dataclasses
import itertools
import pickle
import threading
import uuid
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from samplepool.cluster.admission import Admission, Chat, Prompt
from samplepool.cluster.errors import PoolError
from samplepool.cluster.fleet import Fleet
from samplepool.cluster.mailbox import NAMESPACE, OWNER, PROTOCOL, Letter, Mailbox, Post
from samplepool.cluster.outputs import PoolStatus, RequestError, RequestOutput
from samplepool.cluster.ray_session import while_connected
from samplepool.cluster.records import Record
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.params import SamplingParams

_GONE = RequestError("pool_closed", "the pool is closed, or out of reach", retryable=True)
_CALLS_AT_ONCE = 32


def published() -> dict[str, str]:
    """Each pool's mailbox, and the pool's name. Several may have the same name."""
    actors: Any = ray.util.list_named_actors(all_namespaces=True)
    boxes = sorted(actor["name"] for actor in actors if actor["namespace"] == NAMESPACE)
    return {box: box.partition("/")[2] for box in boxes}


def find(name: str) -> str:
    pools = published()
    boxes = [box for box, pool in pools.items() if pool == name]
    if len(boxes) != 1:
        known = ", ".join(map(repr, pools.values())) or "none"
        count = "several pools have" if boxes else "no pool has"
        raise InvalidParameterError("name", f"{count} the name {name!r}; running: {known}")
    return boxes[0]


def _portable(record: Record) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(record) if field.init)
    return {name: getattr(record, name) for name in names} | {"tokenizer": None}


class Host:
    def __init__(self, name: str, admission: Admission, fleet: Fleet) -> None:
        self._admission, self._fleet, self._engine = admission, fleet, fleet.engine
        self._running: dict[str, dict[int, Record]] = defaultdict(dict)  # by client and number
        self._calls = ThreadPoolExecutor(_CALLS_AT_ONCE, "samplepool-host")
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        remote: Any = ray.remote(Mailbox)
        self._mailbox = remote.options(
            name=f"{uuid.uuid4().hex}/{name}",
            namespace=NAMESPACE,
            num_cpus=0,
            enable_task_events=False,
            scheduling_strategy=here,
        ).remote()
        self._post = Post(self._mailbox, OWNER, self._read, lambda: None)
        self._post.start()

    def close(self) -> None:
        self._calls.shutdown(wait=False, cancel_futures=True)
        while_connected(ray.kill, self._mailbox)
        self._post.close()

    def _read(self, letter: Letter) -> None:
        if letter.subject == "leave":
            self._engine.abandon(list(self._running.pop(letter.sender, {}).values()))
        elif letter.subject == "abandon":
            self._engine.abandon(filter(None, map(self._running[letter.sender].get, letter.body)))
        elif letter.subject == "submit":  # In order, since an `abandon` may follow.
            self._answer(letter)
        else:
            with contextlib.suppress(RuntimeError):  # The pool is closing.
                self._calls.submit(self._answer, letter)

    def _answer(self, letter: Letter) -> None:
        actions: dict[str, Any] = {
            "greet": lambda: PROTOCOL,
            "record": lambda *asked: _portable(self._admission.record(*asked)),
            "params": lambda fields: self._admission.params(**fields),
            "submit": partial(self._submit, letter.sender),
            "abort": self._engine.abort,
            "status": self._fleet.status,
            "scale": self._fleet.scale,
        }
        try:
            answer = actions[letter.subject](*pickle.loads(letter.body))
        except Exception as error:
            known = isinstance(error, InvalidParameterError | PoolError)
            answer = error if known else PoolError(f"the pool could not answer: {error!r}")
        self._post.send(letter.sender, "answer", letter.number, answer)

    def _submit(self, client: str, numbered: dict[int, dict[str, Any]], wait: bool) -> None:
        records, running = {}, self._running[client]

        def forward(number: int, output: RequestOutput) -> None:
            self._post.send(client, "output", number, output)
            if output.finished:
                running.pop(number, None)

        for number, fields in numbered.items():
            fields["tokenizer"] = self._admission.tokenizer
            records[number] = Record(**fields)
            records[number].listener = partial(forward, number)
        self._engine.submit(list(records.values()), wait)
        running.update({number: x for number, x in records.items() if x.unfinished})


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
        if self._ask("greet") != PROTOCOL:
            self.close()
            raise PoolError("the pool runs another release of samplepool; install the same one")

    def record(self, prompt: Prompt | Chat, params: object, request_id: str | None) -> Record:
        ours = None if params is None else SamplingParams.coerce(params)
        return Record(**self._ask("record", prompt, ours, request_id))

    def params(self, /, **fields: Any) -> SamplingParams:
        params: SamplingParams = self._ask("params", fields)
        return params

    def submit(self, records: Sequence[Record], wait: bool = True) -> None:
        numbered = dict(zip(self._numbers, records, strict=False))
        self._records.update(numbered)
        self._number_of.update({record: number for number, record in numbered.items()})
        try:
            self._ask("submit", {number: _portable(x) for number, x in numbered.items()}, wait)
        except PoolError:
            for number in numbered:
                self._forget(number)
            raise

    def abandon(self, records: Iterable[Record]) -> None:
        if numbers := [n for record in records if (n := self._number_of.get(record)) is not None]:
            self._post.send(OWNER, "abandon", body=numbers)

    def abort(self, request_id: str) -> bool:
        return bool(self._ask("abort", request_id))

    def status(self) -> PoolStatus:
        status: PoolStatus = self._ask("status")
        return status

    def scale(self, replicas: int, wait: bool) -> None:
        self._ask("scale", replicas, wait)

    def close(self) -> None:
        self._post.send(OWNER, "leave")
        self._post.close()

    def _ask(self, subject: str, *arguments: object) -> Any:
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
        if isinstance(value := answer.result(), Exception):
            raise value
        return value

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
