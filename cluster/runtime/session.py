"""This process's connection to Ray. Its pools share it, and the last one to close ends it."""

import contextlib
import logging
import os
import signal
import site
import sys
import threading
from collections.abc import Callable, Iterator

import ray

from samplepool.cluster.errors import PoolError
from samplepool.cluster.runtime import ray_internals
from samplepool.cluster.runtime.addresses import cluster_address, find_head, refuse_ray_client
from samplepool.cluster.runtime.local_head import LocalHead

_WITHOUT_UV = "Or, if every node has samplepool installed, set RAY_ENABLE_UV_RUN_RUNTIME_ENV=0."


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

    @property
    def local_address(self) -> str | None:
        """The address of our own Ray, once it is up. It never waits."""
        head = self._head
        return head.known_address if head else None

    def acquire(self, address: str | None) -> None:
        """Start a local Ray if one is needed. It boots while the caller does other work."""
        refuse_ray_client(address)
        with self._lock:
            if not (self._head or ray.is_initialized() or cluster_address(address)):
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
                    _join_cluster(cluster_address(address) or "auto")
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
        if not address or address == "local":
            address = "auto"
        self.acquire(address)
        try:
            self.connect(address)
            yield
        finally:
            self.release()


SESSION = RaySession()


def own_host() -> str:
    """The address at which the cluster's nodes reach this one."""
    here = ray.get_runtime_context().get_node_id()
    return str(next(node["NodeManagerAddress"] for node in ray.nodes() if node["NodeID"] == here))


def while_connected(action: Callable[..., object], *arguments: object) -> None:
    """Skip a clean-up once Ray is gone. Calling Ray then would start a new one."""
    if ray.is_initialized():
        action(*arguments)


def join_local(address: str) -> None:
    """Connect to a head that listens on loopback only. Its workers have this machine's packages."""
    # This process may have found samplepool in a folder that it put on its path itself.
    parent = os.path.dirname(sys.modules["samplepool"].__path__[0])
    is_added = _is_searched(parent) and parent not in site.getsitepackages()
    with ray_internals.staying_on_loopback(), ray_internals.without_uv_hook():
        _init(address, [parent] if is_added else [], log_to_driver=False, level=logging.ERROR)


def _join_cluster(address: str) -> None:
    try:
        head = find_head(address)
        with ray_internals.connecting_once():
            if head.is_loopback:
                join_local(head.address)
            else:
                _init(head.address, [], log_to_driver=True, level=logging.WARNING)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        reason = " ".join(str(error).split())
        if "pyproject.toml" in reason or "'uv run'" in reason:
            reason += f" {_WITHOUT_UV}"
        raise PoolError(f"cannot join the Ray cluster at {address}: {reason}") from error


def _init(address: str, search_also: list[str], *, log_to_driver: bool, level: int) -> None:
    # A user's tokenizers.py in the working directory would break Ray's workers. So they search
    # that folder only if this process does.
    job = ray_internals.job_config(_is_searched(os.getcwd()), search_also)
    with _keeping_sigterm_handler():
        ray.init(address, job_config=job, log_to_driver=log_to_driver, logging_level=level)


def _is_searched(folder: str) -> bool:
    return folder in map(os.path.abspath, sys.path)


@contextlib.contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    """ray.init replaces the program's own."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
