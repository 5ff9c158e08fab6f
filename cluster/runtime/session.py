"""This process's connection to Ray. Its pools share it, and the last one to close ends it."""

import contextlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator

import ray

from samplepool.cluster.errors import PoolError
from samplepool.cluster.runtime import ray_internals
from samplepool.cluster.runtime.local_head import LocalHead


class RaySession:
    """A user calls `acquire`, then `connect`, and at the end `release`."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._users = 0
        self._head: LocalHead | None = None
        self._connection = contextlib.ExitStack()  # Empty unless we made the connection.

    @property
    def is_local(self) -> bool:
        """Whether the Ray is our own one."""
        return self._head is not None

    def acquire(self, address: str | None) -> None:
        """Start a local Ray if one is needed. It boots while the caller does other work."""
        with self._lock:
            if not (self._head or ray.is_initialized() or _cluster_address(address)):
                self._head = LocalHead()
            self._users += 1

    def connect(self, address: str | None) -> bool:
        """Connect unless the process already has. Returns whether the Ray is our own local one."""
        with self._lock:
            if not ray.is_initialized():
                self._connection.enter_context(ray_internals.printing_to_stderr())
                self._connection.callback(ray.shutdown)
                if self._head:
                    join_local(self._head.address())
                else:
                    _join_cluster(_cluster_address(address))
            return self.is_local

    def release(self) -> None:
        with self._lock, contextlib.ExitStack() as cleanup:
            self._users -= 1
            if self._users:
                return
            if self._head:
                cleanup.callback(self._head.stop)
            cleanup.enter_context(self._connection.pop_all())
            self._head = None

    @contextlib.contextmanager
    def joined(self, address: str | None) -> Iterator[None]:
        """Be connected to a Ray that is running already. It never starts one."""
        address = _cluster_address(address) or "auto"
        self.acquire(address)
        try:
            self.connect(address)
            yield
        finally:
            self.release()


SESSION = RaySession()


def while_connected(action: Callable[..., object], *arguments: object) -> None:
    """Skip a clean-up once Ray is gone. Calling Ray then would start a new one."""
    if ray.is_initialized():
        action(*arguments)


def join_local(address: str) -> None:
    """Connect to a head that listens on loopback only."""
    # A user's timeit.py in the working directory would break Ray's workers. So they search that
    # folder only if this process does.
    job = ray_internals.job_config(os.getcwd() in map(os.path.abspath, sys.path))
    with _keeping_sigterm_handler(), ray_internals.staying_on_loopback():
        ray.init(address, job_config=job, log_to_driver=False, logging_level=logging.ERROR)


def _join_cluster(address: str | None) -> None:
    try:
        if loopback := _loopback_head(address or "auto"):
            join_local(loopback)
            return
        with _keeping_sigterm_handler():
            ray.init(address or "auto", logging_level=logging.WARNING)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise PoolError(f"cannot join the Ray cluster at {address}: {error}") from error


def _cluster_address(address: str | None) -> str | None:
    address = address or os.environ.get("RAY_ADDRESS")
    return None if address == "local" else address


def _loopback_head(address: str) -> str | None:
    """Ray would look for such a head at the outward address, where it does not listen."""
    found = ray_internals.address_of_auto() if address == "auto" else address
    if found and found in ray_internals.heads_on_this_machine() and found.startswith("127."):
        return found
    return None


@contextlib.contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    """ray.init replaces the program's own."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
