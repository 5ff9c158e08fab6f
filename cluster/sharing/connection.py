"""A front end's link to its pool. If it breaks while the pool lives, it is made again."""

import contextlib
import itertools
import logging
import pickle
import threading
import time
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any

from samplepool.cluster.errors import PoolError
from samplepool.cluster.model.served import Served
from samplepool.cluster.outputs import RequestError
from samplepool.cluster.sharing.listing import OUT_OF_REACH, Locator
from samplepool.cluster.sharing.own_requests import OwnRequests
from samplepool.cluster.sharing.protocol import (
    ABSENT_SECONDS,
    TICK_SECONDS,
    Call,
    CallAnswer,
    Hello,
    Tock,
    Welcome,
    pack,
)
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.transport.links import Link, LinkListener

logger = logging.getLogger("samplepool")

QUICK_CALL_SECONDS = 15  # The timeout of the calls that take the pool no time.
_LEAVING_SECONDS = 2
_RESTART_SECONDS = 3600  # The longest wait for a detached pool to load its model again.
_RECONNECTS = 4  # Ray may give a dead pool's address for a moment.
_RECONNECT_SECONDS = 0.5


class PoolConnection:
    """Any thread may call it. Raises PoolError if the pool is not ready within `timeout`."""

    def __init__(self, locator: Locator, timeout: float | None) -> None:
        self.failure: RequestError | None = None
        self.served: Served  # Without tensors. It may be a tick behind the pool's.
        self.requests = OwnRequests()
        self._locator = locator
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._answers: dict[int, Future[bytes]] = {}
        self._closing = threading.Event()
        self._early_ticks = SimpleQueue[None]()  # Unlike an Event, a finalizer may use it.
        self._link, self.welcome = self._connect(timeout)
        self.own_host = self._link.own_host
        self._drivers = LinkListener(self.own_host, self.requests.read_driver)
        self._attach(self._link)
        self._threads = [
            threading.Thread(target=work, name="samplepool-front-end", daemon=True)
            for work in (self._stay_connected, self._keep_ticking)
        ]
        for thread in self._threads:
            thread.start()

    def call(self, method: str, *arguments: object, timeout: float | None = None) -> Any:
        try:
            answer = pickle.loads(self.start_call(method, *arguments).result(timeout))
        except TimeoutError:
            raise PoolError(f"the pool has not answered for {timeout} s") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def start_call(self, method: str, *arguments: object) -> Future[bytes]:
        """It never blocks. The call fails with PoolError if the link breaks."""
        call = Call(next(self._numbers), method, pack(arguments))
        answer = Future[bytes]()
        self.requests.tick()  # So that the pool's answer reflects all that callers have seen.
        with self._lock:
            if self._link.is_closed:
                answer.set_exception(self._loss())
            else:
                self._answers[call.number] = answer
                self._link.send(call)
        return answer

    def tick_soon(self) -> None:
        self._early_ticks.put(None)

    def close(self) -> None:
        self._closing.set()
        with contextlib.suppress(PoolError):
            self.call("leave", timeout=_LEAVING_SECONDS)
        self._link.close()
        self.tick_soon()
        for thread in self._threads:
            thread.join()

    def _connect(self, timeout: float | None) -> tuple[Link, Welcome]:
        address = self._locator.find(self._closing, timeout)
        link = Link()
        try:
            link.connect(address, silence=QUICK_CALL_SECONDS)
            welcome: Welcome = link.receive()
        except OSError as error:
            if isinstance(error.__cause__, BlockingIOError):
                raise PoolError(f"the pool has not answered for {QUICK_CALL_SECONDS} s") from None
            raise ConnectionLostError(f"{OUT_OF_REACH} at {address.host}:{address.port}") from error
        link.allow_silence(ABSENT_SECONDS)
        return link, welcome

    def _attach(self, link: Link) -> None:
        link.send(Hello(self._drivers.address))
        self.requests.attach(link, self.welcome.max_queued)

    def _stay_connected(self) -> None:
        problem = OUT_OF_REACH
        try:
            while True:
                linked_at = time.monotonic()
                with contextlib.suppress(ConnectionError):
                    self._read_messages()
                self.requests.detach()
                self._fail_calls()
                self._closing.wait(linked_at + _RECONNECT_SECONDS - time.monotonic())
                self._reconnect()
        except (PoolError, InvalidParameterError) as error:
            problem = str(error)
        finally:
            self._link.close()
            self.failure = self.failure or RequestError("pool_closed", problem, retryable=True)
            self._fail_calls()
            self.requests.fail_all(self.failure)
            self._drivers.close()

    def _read_messages(self) -> None:
        while True:
            message = self._link.receive()
            if isinstance(message, Served):
                self.served = message
            elif isinstance(message, Tock):
                self.failure = message.failure
            elif not isinstance(message, CallAnswer):
                self.requests.handle(message)
            elif answer := self._answers.pop(message.number, None):
                answer.set_result(message.outcome)

    def _reconnect(self) -> None:
        for attempts_left in reversed(range(_RECONNECTS)):
            if self._closing.is_set() or self.failure:
                raise PoolError(OUT_OF_REACH)
            try:
                link, welcome = self._connect(_RESTART_SECONDS)
                break
            except ConnectionLostError:
                if not attempts_left:
                    raise
                self._closing.wait(_RECONNECT_SECONDS)
        if welcome.identity != self.welcome.identity:
            raise PoolError("the pool has come back with another model or device; connect again")
        logger.warning("The link to the pool broke; its requests go on over a new one")
        self._attach(link)
        self._link = link
        if self._closing.is_set():  # `close` may have seen only the old link.
            link.close()

    def _fail_calls(self) -> None:
        """They are not sent again, since the pool may have made them."""
        with self._lock:
            while self._answers:
                self._answers.popitem()[1].set_exception(self._loss())

    def _loss(self) -> PoolError:
        if self.failure:
            return PoolError(self.failure.message)
        return PoolError(f"{OUT_OF_REACH}; if it is restarting, try again")

    def _keep_ticking(self) -> None:
        while not (self._closing.is_set() or (self.failure and self._link.is_closed)):
            with contextlib.suppress(Empty):
                self._early_ticks.get(timeout=TICK_SECONDS)
            self.requests.tick()


class ConnectionLostError(PoolError):
    """Nothing listens where the pool was said to be."""
