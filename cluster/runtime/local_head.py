"""A Ray head on loopback, in a child process that ends when its standard input does.

It has a process of its own so that the environment that it needs never touches the caller's, and
so that Ray ends with the caller however the caller ends.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from samplepool.cluster.errors import PoolError

_STOP_SECONDS = 10
_OBJECT_STORE_BYTES = 256 << 20
# A Unix socket's path has at most 107 bytes, of which Ray takes this many below its folder.
_LONGEST_TEMPORARY_FOLDER = 107 - len(
    "/ray/session_2000-01-01_00-00-00_000000_4194304/sockets/plasma_store.99"
)
# The child has to find this very samplepool, and nothing else of the folder that it is in.
_PROGRAM = """
import sys
sys.path.insert(0, {parent!a})
import samplepool
del sys.path[0]
from samplepool.cluster.runtime.local_head import run_head
run_head({reply_fd})
"""


class LocalHead:
    """The caller's handle. The head boots in the background, until `address` is asked for."""

    def __init__(self) -> None:
        self.known_address: str | None = None
        reader, writer = os.pipe()
        self._reply = os.fdopen(reader)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  Closed in stop().
        parent = Path(sys.modules["samplepool"].__path__[0]).parent
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM.format(parent=str(parent), reply_fd=writer)],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[writer],
                start_new_session=True,  # Ctrl-C goes to the caller, which then closes in order.
            )
        finally:
            os.close(writer)

    def address(self) -> str:
        """Wait until the head is up. Raises PoolError if it has failed."""
        address = self.known_address or self._reply.readline().strip()
        if not address:
            self._log.seek(0)
            log_tail = self._log.read().decode(errors="replace").strip()[-600:]
            raise PoolError(f"the local Ray did not start: {log_tail}")
        self.known_address = address
        return address

    def stop(self) -> None:
        """A head that nobody has joined is killed, so an early error does not wait for its boot."""
        try:
            seconds = _STOP_SECONDS if self.known_address else 0
            with contextlib.suppress(subprocess.TimeoutExpired):
                # Closing the pipe is not enough, since a forked child may hold it open too.
                self._process.communicate(b"\n", timeout=seconds)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._reply.close()
            self._log.close()


def refusing_port() -> socket.socket:
    """A port that is bound and never listens, so every connection to it is refused."""
    port = socket.socket()
    port.bind(("127.0.0.1", 0))
    return port


def loopback_environment(port: socket.socket) -> dict[str, str]:
    """The variables for a Ray whose processes stay on this machine, given a `refusing_port`."""
    # Every head asks cloud metadata addresses where it runs. A dead proxy stops those requests.
    proxy = f"http://127.0.0.1:{port.getsockname()[1]}"
    proxies = {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "127.0.0.1,localhost,::1"}
    return {
        **proxies,
        **{name.upper(): value for name, value in proxies.items()},
        "RAY_USAGE_STATS_ENABLED": "0",
        # Despite its name, this is what stops Ray from swapping 127.0.0.1 for the outward address.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_TMPDIR": os.environ.get("RAY_TMPDIR") or _temporary_folder(),
    }


def _temporary_folder() -> str:
    """Slurm, Bazel and Nix set a TMPDIR that is too long to hold Ray's sockets."""
    usual = tempfile.gettempdir()
    return usual if len(os.fsencode(usual)) <= _LONGEST_TEMPORARY_FOLDER else "/tmp"


def run_head(reply_fd: int) -> None:
    """The child's life: start Ray, write its address to `reply_fd`, and wait to be stopped."""
    sys.tracebacklimit = 0  # If Ray fails to start, the caller shows what this process printed.
    port = refusing_port()
    os.environ.update(loopback_environment(port))
    os.environ.pop("RAY_RUNTIME_ENV_HOOK", None)  # It is for the caller's job. This one runs none.
    # A raylet's first try to reach its own store comes too soon, and it would then sleep a second.
    os.environ["RAY_raylet_client_connect_timeout_milliseconds"] = "10"  # noqa: SIM112
    os.environ["RAY_raylet_client_num_connect_attempts"] = "1000"  # noqa: SIM112

    # Ray reads the environment as it is imported.
    import ray

    from samplepool.cluster.runtime.ray_internals import start_bare_head

    start_bare_head(
        include_dashboard=False, log_to_driver=False, object_store_memory=_OBJECT_STORE_BYTES
    )
    try:
        os.write(reply_fd, f"{ray.get_runtime_context().gcs_address}\n".encode())
        sys.stdin.buffer.read(1)
    finally:
        ray.shutdown()
