"""The client of a pool that runs in another process. host.py is the other end."""

import functools
import itertools
import pickle
import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any, Self, cast

import ray

from samplepool.cluster.client import PoolInfo, Unchecked
from samplepool.cluster.errors import PoolError
from samplepool.cluster.model.identity import ModelIdentity
from samplepool.cluster.model.prompts import AnyPrompt
from samplepool.cluster.model.served import InFlight, VersionName
from samplepool.cluster.model.tokenizer import Tokenizer
from samplepool.cluster.outputs import PoolStatus, RequestError, RequestOutput
from samplepool.cluster.requests.state import RequestState
from samplepool.cluster.runtime.addresses import cluster_address
from samplepool.cluster.runtime.session import SESSION
from samplepool.cluster.sharing.admissions import PackedRequest, in_batches, pack
from samplepool.cluster.sharing.broker import (
    NAMESPACE,
    OWNER,
    Message,
    published_pools,
    speaks_our_protocol,
)
from samplepool.cluster.sharing.connection import Connection
from samplepool.cluster.sharing.host import portable
from samplepool.cluster.sharing.status_socket import local_pools
from samplepool.cluster.sharing.weights import offering
from samplepool.cluster.weights.sources import open_adapter_source, open_model_source
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.params import SamplingParams

_OUT_OF_REACH = RequestError("pool_closed", "the pool is closed, or out of reach", retryable=True)
_QUICK_CALL_SECONDS = 15  # The timeout of the calls that take the pool no time.


class ConnectedClient:
    """Connects to the broker of that name. See `client.PoolClient` for the methods.

    Each becomes a message, and the pool's process makes the same call on its own client.
    """

    def __init__(self, broker_name: str) -> None:
        if not speaks_our_protocol(broker_name):
            raise PoolError("the pool runs another release of samplepool; install the same one")
        try:
            broker = ray.get_actor(broker_name, NAMESPACE)
        except ValueError:
            raise PoolError(_OUT_OF_REACH.message) from None
        self.failure: RequestError | None = None
        self._lock = threading.Lock()
        self._numbers = itertools.count()  # For calls and requests alike.
        self._answers: dict[int, Future[Any]] = {}
        self._requests: dict[int, RequestState] = {}  # The unfinished ones.
        self._number_of: dict[RequestState, int] = {}
        self._session = ExitStack()
        self._connection = Connection(
            broker, uuid.uuid4().hex, on_message=self._handle, on_end=self._fail_all
        )
        self._connection.start()
        try:
            self.info: PoolInfo = self._call("info", timeout=_QUICK_CALL_SECONDS)
        except BaseException:
            self.close()
            raise

    @classmethod
    def by_name(cls, name: str, address: str | None) -> Self:
        """Join the cluster until `close`, and connect to its one pool of that name."""
        with ExitStack() as session:
            session.enter_context(SESSION.joined(address or _local_ray_of(name)))
            client = cls(_find_broker(name))
            client._session = session.pop_all()
        return client

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        return cast(Tokenizer | None, pickle.loads(self._call("tokenizer")))

    def identity(self) -> ModelIdentity:
        return cast(ModelIdentity, self._call("identity"))

    def sampling_params(self, /, **fields: Any) -> SamplingParams:
        return cast(SamplingParams, self._call("sampling_params", fields))

    def admit(
        self,
        prompt: AnyPrompt,
        params: object,
        request_id: str | None,
        arrived: float | None = None,
        cancelled: threading.Event | None = None,
    ) -> RequestState:
        own_params = None if params is None else SamplingParams.coerce(params)
        age = time.perf_counter() - arrived if arrived else 0.0
        return RequestState(**self._call("admit", prompt, own_params, request_id, age))

    def admit_each(
        self, requests: Iterable[Unchecked], batch_size: int
    ) -> Iterator[RequestState | Exception]:
        for batch in in_batches(requests, batch_size):
            packed = [item for item in batch if isinstance(item, PackedRequest)]
            for outcome in self._call("admit_each", packed):
                if isinstance(outcome, Exception):
                    yield outcome
                    return
                yield RequestState(**outcome)
            if isinstance(batch[-1], Exception):
                yield batch[-1]

    def submit(self, requests: Sequence[RequestState], wait: bool = True) -> None:
        numbered = {next(self._numbers): request for request in requests}
        self._requests.update(numbered)
        self._number_of.update({request: number for number, request in numbered.items()})
        portables = {number: portable(request) for number, request in numbered.items()}
        answer = self._start_call("submit", portables, wait)
        answer.add_done_callback(functools.partial(self._pass_on_refusal, numbered))

    def abandon(self, requests: Iterable[RequestState]) -> None:
        numbers = [number for number in map(self._number_of.get, requests) if number is not None]
        if numbers:
            self._connection.send(OWNER, "abandon", body=numbers)

    def abort(self, request_id: str) -> bool:
        return bool(self._call("abort", request_id))

    def status(self) -> PoolStatus:
        return cast(PoolStatus, self._call("status", timeout=_QUICK_CALL_SECONDS))

    def scale(self, replicas: int, wait: bool, group: str | None) -> None:
        self._call("scale", replicas, wait, group)

    def set_paused(self, paused: bool, in_flight: InFlight = "continue") -> None:
        self._call("set_paused", paused, in_flight)

    def update_weights(
        self, source: Any, version: VersionName, in_flight: InFlight, complete: bool
    ) -> str:
        with open_model_source(source) as incoming, offering(incoming) as offered:
            version = version() if callable(version) else version
            return str(self._call("update_weights", offered, version, in_flight, complete))

    def set_weight_version(self, version: str) -> None:
        self._call("set_weight_version", version)

    def load_lora(self, name: str, source: Any, config: Any, version: str | None) -> str:
        with open_adapter_source(source, config) as incoming, offering(incoming) as offered:
            return str(self._call("load_lora", name, offered, version))

    def unload_lora(self, name: str) -> None:
        self._call("unload_lora", name)

    def sleep(self, level: int) -> None:
        self._call("sleep", level)

    def wake_up(self, tags: Sequence[str] | None) -> None:
        self._call("wake_up", tags)

    def reset_prefix_cache(self) -> None:
        self._call("reset_prefix_cache")

    def render_metrics(self, accept: str) -> tuple[bytes, str]:
        return cast(tuple[bytes, str], self._call("render_metrics", accept))

    def count_refusal(self, reason: str) -> None:
        self._notify("count_refusal", reason)

    def observe_job(self, expected: int, done: int, failed: int) -> None:
        self._notify("observe_job", expected, done, failed)

    def close(self) -> None:
        """Disconnect. The pool goes on, and aborts this client's requests."""
        with self._session:
            self._connection.send(OWNER, "leave")
            self._connection.close()

    def _call(self, method: str, *arguments: object, timeout: float | None = None) -> Any:
        try:
            answer = self._start_call(method, *arguments).result(timeout)
        except TimeoutError:
            raise PoolError(f"the pool has not answered for {timeout} s") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _start_call(self, method: str, *arguments: object) -> Future[Any]:
        body = pack(arguments)
        number = next(self._numbers)
        answer = Future[Any]()
        with self._lock:
            if self.failure:
                raise PoolError(self.failure.message)
            self._answers[number] = answer
        self._connection.send(OWNER, method, number, body)
        return answer

    def _notify(self, method: str, *arguments: object) -> None:
        """A call whose answer nobody waits for."""
        self._connection.send(OWNER, method, next(self._numbers), pickle.dumps(arguments))

    def _handle(self, message: Message) -> None:
        if message.subject == "disconnected":
            self._fail_all()
            self._connection.close()
        elif message.subject == "answer":
            if answer := self._answers.pop(message.number, None):
                answer.set_result(message.body)
        else:
            self._deliver(message.number, message.body)

    def _deliver(self, number: int, output: RequestOutput) -> None:
        request = self._forget(number) if output.finished else self._requests.get(number)
        if request:
            request.listener(output)

    def _pass_on_refusal(self, numbers: Iterable[int], answer: Future[Any]) -> None:
        if isinstance(error := answer.result(), PoolError):
            for request in filter(None, map(self._forget, numbers)):
                request.listener(error)

    def _forget(self, number: int) -> RequestState | None:
        if request := self._requests.pop(number, None):
            self._number_of.pop(request, None)
        return request

    def _fail_all(self) -> None:
        with self._lock:
            self.failure = _OUT_OF_REACH
        for number in list(self._answers):
            if answer := self._answers.pop(number, None):
                answer.set_result(PoolError(_OUT_OF_REACH.message))
        for request in filter(None, map(self._forget, list(self._requests))):
            request.error = _OUT_OF_REACH
            request.unfinished = 0
            for choice in request.choices:
                choice.finish("error")
            request.listener(request.take_output(request.choices))


def _local_ray_of(pool_name: str) -> str | None:
    """Of several private Rays on this machine, `auto` could stand for any."""
    if ray.is_initialized() or cluster_address(None) or pool_name == "default":
        return None
    return next((pool.ray_address for pool in local_pools() if pool.name == pool_name), None)


def _find_broker(pool_name: str) -> str:
    pools = published_pools()
    brokers = [broker for broker, name in pools.items() if name == pool_name]
    if len(brokers) != 1:
        known = ", ".join(map(repr, pools.values())) or "none"
        count = "several pools have" if brokers else "no pool has"
        raise InvalidParameterError("name", f"{count} the name {pool_name!r}; running: {known}")
    return brokers[0]
