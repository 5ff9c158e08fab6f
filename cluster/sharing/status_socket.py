"""How `samplepool status` finds the pools that run on a private Ray, which no address names.

Each listens on an abstract Unix socket. That has no file, so it goes with its process however that
ends. Both ends talk only to a process of their own user.
"""

import contextlib
import os
import re
import secrets
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from samplepool.cluster.errors import PoolError
from samplepool.cluster.outputs import PoolStatus

_ANSWER_SECONDS = 3
_CREDENTIALS = struct.Struct("iII")  # A process's id, its user and its group.


class LocalReport(BaseModel):
    name: str
    ray_address: str | None  # None until it has joined its Ray.
    status: PoolStatus | None  # None while the model's files are fetched and read.


class LocalPool(NamedTuple):
    name: str
    ray_address: str | None
    status: PoolStatus | PoolError  # The error says why it gives none.


class StatusSocket:
    """Answers each connection with `report()`, as JSON, until `close`."""

    def __init__(self, report: Callable[[], LocalReport]) -> None:
        self._report = report
        self._closing = threading.Event()
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{_prefix()}{secrets.token_hex(16)}")
        self._listener.listen()
        self._thread = threading.Thread(target=self._serve, name="samplepool-status", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        with self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)  # This ends the thread's `accept`.
            self._thread.join()

    def _serve(self) -> None:
        while not self._closing.is_set():
            try:
                peer, _ = self._listener.accept()
            except OSError:  # A busy server may be out of file descriptors for a while.
                self._closing.wait(1)
                continue
            with peer, contextlib.suppress(OSError, ValueError):
                if _peer_of(peer)[1] == os.geteuid():
                    peer.settimeout(_ANSWER_SECONDS)
                    peer.sendall(self._report().model_dump_json().encode())


def local_pools() -> Iterator[LocalPool]:
    """This user's pools on this machine. One that is frozen takes a few seconds."""
    listed = Path("/proc/net/unix").read_text(errors="replace")
    for name in sorted(set(re.findall(f" @({_prefix()}[0-9a-f]+)$", listed, re.MULTILINE))):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_ANSWER_SECONDS)
            if connection.connect_ex(f"\0{name}"):  # It has closed since it was listed.
                continue
            pid, user = _peer_of(connection)
            if user == os.geteuid():
                yield _read_report(connection, pid)


def _read_report(connection: socket.socket, pid: int) -> LocalPool:
    try:
        with connection.makefile("rb") as answer:
            report = LocalReport.model_validate_json(answer.read())
    except (OSError, ValidationError):
        problem = "it does not answer, or it runs another release of samplepool"
        return LocalPool(f"process {pid}", None, PoolError(problem))
    return LocalPool(report.name, report.ray_address, report.status or PoolError("it is starting"))


def _prefix() -> str:
    return f"samplepool-status-{os.geteuid()}-"


def _peer_of(connection: socket.socket) -> tuple[int, int]:
    """The process at the other end and its user, as the kernel knows them."""
    packed = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, user, _ = _CREDENTIALS.unpack(packed)
    return pid, user
