"""`serve --api-server-count`: several processes answer on one port, and this one looks after them.

Each has a pipe to its parent. It gets a way to connect to the pool, and answers whether it could.
After that the first message means drain. A pipe that closes means end now, so none outlives us.
"""

import contextlib
import gc
import multiprocessing
import signal
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from typing import Any

from samplepool.cluster.client import PoolClient
from samplepool.cluster.errors import PoolError
from samplepool.cluster.server import runner
from samplepool.cluster.server.app import build_server
from samplepool.cluster.server.runner import POLL_SECONDS, logger
from samplepool.cluster.server.settings import ServerSettings
from samplepool.sampling.errors import InvalidParameterError

_RESTART_SECONDS = 1  # The least time between two starts in one place.
_EXIT_SECONDS = 10


@dataclass(frozen=True, kw_only=True)
class FrontEndSpec:
    settings: ServerSettings
    defaults: Mapping[str, Any]
    host: str
    port: int
    # The first ones answer probes while the model loads. A later one would only turn requests away.
    listens_at_once: bool = True


class _FrontEndProcess:
    def __init__(self, spec: FrontEndSpec) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, other_end = context.Pipe()
        self.process = context.Process(target=_run_front_end, args=(spec, other_end))
        self.started_at = time.monotonic()
        with other_end:
            self.process.start()

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # It has died.
            self.pipe.send(message)

    def await_ready(self) -> None:
        try:
            error = self.pipe.recv()
        except (EOFError, OSError):
            error = PoolError("a front end ended as it started")
        if error:
            raise error

    def close(self) -> None:
        self.pipe.close()
        self.process.join(_EXIT_SECONDS)
        self.process.kill()
        self.process.join()


class FrontEnds:
    """They start at once, and end with `close`."""

    def __init__(self, spec: FrontEndSpec) -> None:
        self._spec = spec
        self._all = [_FrontEndProcess(spec) for _ in range(spec.settings.api_server_count)]

    def connect(self, pool: PoolClient) -> None:
        """Returns when they all serve. Raises the error of one that cannot."""
        for front_end in self._all:
            front_end.send(pool.connector())
        for front_end in self._all:
            front_end.await_ready()

    def serve_until_stopped(self, pool: PoolClient, url: str) -> None:
        """As `runner.serve_until_stopped`. A front end that ends meanwhile is replaced."""
        self.connect(pool)
        connector = pool.connector()
        signals = runner.catch_signals()
        name = self._spec.settings.name
        logger.info(
            "The model is ready. Serving %r at %s with %d front ends", name, url, len(self._all)
        )
        while not signals:
            if failure := pool.failure:
                raise PoolError(failure.message)
            self._replace_ended(connector)
            time.sleep(POLL_SECONDS)

        for front_end in self._all:
            front_end.send("drain")
        deadline = time.monotonic() + self._spec.settings.drain_timeout + _EXIT_SECONDS
        while len(signals) == 1 and time.monotonic() < deadline:
            running = [one.process.sentinel for one in self._all if one.process.is_alive()]
            if not running:
                return
            wait(running, POLL_SECONDS)

    def close(self) -> None:
        for front_end in self._all:  # First, so that they end side by side.
            front_end.pipe.close()
        for front_end in self._all:
            front_end.close()

    def _replace_ended(self, connector: Callable[[], PoolClient]) -> None:
        for index, front_end in enumerate(self._all):
            process = front_end.process
            if process.is_alive() or time.monotonic() < front_end.started_at + _RESTART_SECONDS:
                continue
            logger.warning(
                "The front end with pid %s ended with status %s; starting another",
                process.pid,
                process.exitcode,
            )
            front_end.close()
            self._all[index] = _FrontEndProcess(replace(self._spec, listens_at_once=False))
            self._all[index].send(connector)


def _run_front_end(spec: FrontEndSpec, parent: Connection) -> None:
    """A child's life."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C goes to the parent too, which decides.
    runner.start_logging()
    with contextlib.ExitStack() as cleanup, contextlib.suppress(EOFError, ConnectionError):
        service, app = build_server(spec.settings, spec.defaults, cleanup)
        # It ends last, to tell cut streams why.
        http = cleanup.enter_context(contextlib.ExitStack())

        def listen() -> None:
            listener = runner.listen(spec.host, spec.port, is_shared=True)
            http.enter_context(runner.serving_http(app, listener))

        try:
            if spec.listens_at_once:
                listen()
            pool = cleanup.enter_context(contextlib.closing(parent.recv()()))
            service.open(pool, spec.settings.api_server_count)
            if not spec.listens_at_once:
                listen()
        except (InvalidParameterError, PoolError) as error:
            if not spec.listens_at_once:
                logger.error("A front end cannot start: %s", error)
            parent.send(error)
            return
        signals: list[int] = []
        signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
        gc.freeze()
        parent.send(None)
        while not (signals or parent.poll(POLL_SECONDS)):
            if service.failure:
                return
        runner.drain(service, spec.settings.drain_timeout, lambda: _has_closed(parent))


def _has_closed(parent: Connection) -> bool:
    try:
        while parent.poll():
            parent.recv()
    except (EOFError, ConnectionError):
        return True
    return False
