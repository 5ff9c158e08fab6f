"""This process's connection to Ray, shared by its pools. The last ends what the first began."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import ray
from ray._private import ray_constants, services, worker
from ray.job_config import JobConfig

from samplepool.cluster.errors import PoolError

_STOP_SECONDS = 10


def while_connected(action: Callable[..., object], *arguments: object) -> None:
    """Skip a clean-up once Ray is gone. Calling Ray then would start a new one."""
    if ray.is_initialized():
        action(*arguments)


class LocalHead:
    """A running local_head.py."""

    def __init__(self) -> None:
        reader, writer = os.pipe()
        self._reply = os.fdopen(reader)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  Closed in stop().
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("local_head.py"), str(writer)],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[writer],
                start_new_session=True,  # Ctrl-C goes to the caller, which then closes in order.
            )
        finally:
            os.close(writer)

    def address(self) -> str:
        """Wait until the head is up."""
        address = self._reply.readline().strip()
        if not address:
            self._log.seek(0)
            last_words = self._log.read().decode(errors="replace").strip()[-600:]
            raise PoolError(f"the local Ray did not start: {last_words}")
        return address

    def stop(self) -> None:
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                # Closing the pipe is not enough, since a forked child may hold it open too.
                self._process.communicate(b"\n", timeout=_STOP_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._reply.close()
            self._log.close()


class RaySession:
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
                self._connection.enter_context(_ray_prints_to_stderr())
                self._connection.callback(ray.shutdown)
                if self._head:
                    join_local(self._head.address())
                else:
                    _join_cluster(_cluster_address(address))
            return self.is_local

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
def _keeping_sigterm() -> Iterator[None]:
    """ray.init replaces the program's own handler."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _cluster_address(address: str | None) -> str | None:
    address = address or os.environ.get("RAY_ADDRESS")
    return None if address == "local" else address


@contextlib.contextmanager
def _replacing(module: object, name: str, value: object) -> Iterator[None]:
    usual = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, usual)


def _ray_prints_to_stderr() -> contextlib.AbstractContextManager[None]:
    """Ray announces a dead worker on stdout, among the results, and has no option for that."""
    usual = worker.print_to_stdstream

    def to_stderr(data: dict[str, object], ignore_prefix: bool) -> None:
        usual({**data, "is_err": True}, ignore_prefix)

    return _replacing(worker, "print_to_stdstream", to_stderr)


def join_local(address: str) -> None:
    # Ray puts the working directory first on its workers' path, where a user's timeit.py would
    # break them, unless the job is a client's. Workers should search it only if this process does.
    job = JobConfig(_client_job=os.getcwd() not in map(os.path.abspath, sys.path))
    # Ray read this from the environment when it was imported; see local_head.py.
    with _keeping_sigterm(), _replacing(ray_constants, "ENABLE_RAY_CLUSTER", False):
        ray.init(address, job_config=job, log_to_driver=False, logging_level=logging.ERROR)


def _loopback_head(address: str) -> str | None:
    """Ray would look for such a head at the outward address, where it does not listen."""
    found = (
        services.get_ray_address_from_environment(address, None) if address == "auto" else address
    )
    heads = services.find_gcs_addresses()
    return str(found) if found in heads and found.startswith("127.") else None


def _join_cluster(address: str | None) -> None:
    try:
        if loopback := _loopback_head(address or "auto"):
            join_local(loopback)
            return
        with _keeping_sigterm():
            ray.init(address or "auto", logging_level=logging.WARNING)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise PoolError(f"cannot join the Ray cluster at {address}: {error}") from error


SESSION = RaySession()
