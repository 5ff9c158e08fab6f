"""The server's end of the process that is in a trainer's group. receiver_process.py is the other.

A collective cannot be cancelled, and Gloo aborts its process if a peer sends too much. A process
can be killed, and takes nothing with it.
"""

import json
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samplepool.cluster.server.admin.arguments import InitInfo
from samplepool.cluster.server.admin.broadcasts import Broadcast
from samplepool.cluster.server.errors import ApiError

_MODULE = "samplepool.cluster.server.admin.receiver_process"
_IMPORT_SECONDS = 300


def transfer_failed(problem: str) -> ApiError:
    # Not a 5xx, which TRL would send again though nobody is broadcasting any more.
    return ApiError(424, "transfer_failed", f"{problem}; the old weights go on serving")


class Receiver:
    """After it has raised ApiError, it can only be closed."""

    def __init__(self, info: InitInfo, timeout: float) -> None:
        self.info = info
        self._timeout = timeout
        self._is_interrupted = False
        self._socket, theirs = socket.socketpair()
        self._replies = self._socket.makefile("rb")
        path = list(map(str, sys.path))
        program = f"import sys; sys.path = {path!a}; from {_MODULE} import serve; "
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"{program}serve({theirs.fileno()})"],
                stdin=subprocess.PIPE,  # It exits when this closes, so it never outlives us.
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,  # That keeps Ctrl-C from it.
            )

    def join(self) -> None:
        """Returns when the trainer has joined the group too."""
        with self._waiting("starting the receiver", _IMPORT_SECONDS):
            backend = self._call(self.info.model_dump() | {"timeout": self._timeout})["backend"]
        with self._waiting(f"joining the trainer's {backend} group", self._timeout):
            self._reply()

    def receive(self, broadcast: Broadcast) -> Iterator[tuple[str, NDArray[Any]]]:
        """Read it to its end. The server holds only one of its tensors at a time."""
        with self._waiting(f"receiving {broadcast.tensors[0].name!r}", self._timeout):
            self._call({"dtype_name": broadcast.dtype_name, "nbytes": broadcast.nbytes})
            for tensor in broadcast.tensors:
                raw = np.empty(tensor.nbytes, np.uint8)
                if self._replies.readinto(raw.data) < tensor.nbytes:
                    raise EOFError
                yield tensor.name, raw.view(tensor.dtype).reshape(tensor.shape)

    def interrupt(self) -> None:
        """Make a call on another thread fail now."""
        self._is_interrupted = True
        self._process.kill()

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._replies.close()
        self._socket.close()

    def _call(self, command: dict[str, Any]) -> dict[str, Any]:
        self._socket.sendall(json.dumps(command).encode() + b"\n")
        return self._reply()

    def _reply(self) -> dict[str, Any]:
        line = self._replies.readline()
        if not line.endswith(b"\n"):
            raise EOFError
        reply: dict[str, Any] = json.loads(line)
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return reply

    @contextmanager
    def _waiting(self, activity: str, seconds: float) -> Iterator[None]:
        self._socket.settimeout(seconds)
        try:
            yield
        except TimeoutError:
            raise transfer_failed(f"{activity} timed out after {seconds:g} s") from None
        except RuntimeError as error:
            raise transfer_failed(f"{activity} failed: {error}") from None
        except (EOFError, OSError):
            cause = "the receiver died, as it does if more is sent than was announced"
            if self._is_interrupted:
                cause = "the transfer was shut down, or begun anew"
            raise transfer_failed(f"{activity} failed: {cause}") from None
