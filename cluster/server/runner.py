"""The life of `samplepool serve`. The main thread has the pool and signals, another has HTTP."""

import contextlib
import gc
import ipaddress
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator

import uvicorn
from starlette.types import ASGIApp

from samplepool.cluster.errors import PoolError
from samplepool.cluster.limits import allow_many_open_files
from samplepool.cluster.server.isolation.protocol import BoundedProtocol
from samplepool.cluster.server.service import Service
from samplepool.sampling.errors import InvalidParameterError

logger = logging.getLogger("samplepool.server")

_BACKLOG = 4096
_KEEP_ALIVE_SECONDS = 75  # Longer than clients and load balancers keep an idle connection.
_SHUTDOWN_SECONDS = 2  # After a drain, for sending errors to requests that were cut short.
POLL_SECONDS = 0.05


def listen(host: str, port: int, is_shared: bool = False) -> socket.socket:
    """Raises InvalidParameterError if the host is unknown or the port cannot be had.

    The kernel deals a port's connections out among the sockets for which it `is_shared`.
    """
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise InvalidParameterError("host", f"cannot resolve {host!r}: {error}") from None
    dual_stack = family == socket.AF_INET6 and address[0] == "::" and socket.has_dualstack_ipv6()
    try:
        return socket.create_server(
            address,
            family=family,
            backlog=_BACKLOG,
            reuse_port=is_shared,
            dualstack_ipv6=dual_stack,
        )
    except OSError as error:
        problem = f"cannot listen on {host}:{port}: {os.strerror(error.errno or 0)}"
        raise InvalidParameterError("port", problem) from None


def hold_for_sharing(listener: socket.socket) -> socket.socket:
    """Swap the listener for a socket that takes no connections, and keeps the port for our own.

    Shared sockets can bind beside it. Another server's first `listen` cannot.
    """
    address = listener.getsockname()
    holder = socket.socket(listener.family)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.close()
    holder.bind(address)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    return holder


def start_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s: %(message)s", force=True)
    logger.setLevel(logging.INFO)
    logging.getLogger("samplepool.advice").setLevel(logging.INFO)
    logging.getLogger("samplepool.scaling").setLevel(logging.INFO)


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextlib.contextmanager
def serving_http(app: ASGIApp, listener: socket.socket) -> Iterator[None]:
    """Serve `app` from another thread for as long as the block lasts."""
    allow_many_open_files()
    config = uvicorn.Config(
        app,
        http=BoundedProtocol,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="samplepool-http")
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


def serve_until_stopped(service: Service, url: str, drain_timeout: float) -> None:
    """Wait for a signal, and then drain. A second signal ends the drain early.

    Raises PoolError if the pool fails for good before that.
    """
    signals = catch_signals()
    gc.freeze()  # A full collection would walk all the libraries' objects, while streams wait.
    logger.info("The model is ready. Serving %r at %s", service.model_name, url)
    while not signals:
        if failure := service.failure:
            raise PoolError(failure)
        time.sleep(POLL_SECONDS)
    drain(service, drain_timeout, must_end=lambda: len(signals) > 1)


def catch_signals() -> list[int]:
    """The list grows with each SIGTERM and Ctrl-C from here on."""
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: signals.append(number))
    return signals


def drain(service: Service, drain_timeout: float, must_end: Callable[[], bool]) -> None:
    service.draining = True
    deadline = time.monotonic() + drain_timeout
    logger.info("Draining %d requests for up to %g s", service.in_flight, drain_timeout)
    while service.in_flight and not must_end() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    if service.in_flight:
        logger.warning("Cutting %d requests short", service.in_flight)
