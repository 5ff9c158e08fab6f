"""The life of `samplepool serve`. The main thread has the pool and signals, another has HTTP."""

import contextlib
import gc
import ipaddress
import logging
import os
import resource
import signal
import socket
import threading
import time
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp

from samplepool.cluster.errors import PoolError
from samplepool.cluster.server.service import Service
from samplepool.sampling.errors import InvalidParameterError

logger = logging.getLogger("samplepool.server")

_BACKLOG = 4096
_KEEP_ALIVE_SECONDS = 75  # Longer than clients and load balancers keep an idle connection.
_LAST_WORDS_SECONDS = 2
_POLL_SECONDS = 0.05


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise InvalidParameterError("host", f"cannot resolve {host!r}: {error}") from None
    both = family == socket.AF_INET6 and address[0] == "::" and socket.has_dualstack_ipv6()
    try:
        return socket.create_server(address, family=family, backlog=_BACKLOG, dualstack_ipv6=both)
    except OSError as error:
        problem = f"cannot listen on {host}:{port}: {os.strerror(error.errno or 0)}"
        raise InvalidParameterError("port", problem) from None


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextlib.contextmanager
def answering(app: ASGIApp, listener: socket.socket) -> Iterator[None]:
    with contextlib.suppress(ValueError, OSError):  # Each connection takes a file descriptor.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    config = uvicorn.Config(
        app,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_LAST_WORDS_SECONDS,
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
    """Returns once the requests in flight at a signal have ended, or have had their time."""
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: signals.append(number))
    gc.freeze()  # A full collection would walk all the libraries' objects, while streams wait.
    logger.info("Serving %r at %s", service.model_name, url)
    while not signals:
        if failure := service.failure:
            raise PoolError(failure)
        time.sleep(_POLL_SECONDS)

    service.draining, deadline = True, time.monotonic() + drain_timeout
    logger.info("Draining %d requests for up to %g s", service.in_flight, drain_timeout)
    while service.in_flight and len(signals) == 1 and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    if service.in_flight:
        logger.warning("Cutting %d requests short", service.in_flight)
