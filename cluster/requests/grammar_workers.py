"""The pool's end of the processes in `grammar_trials`."""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

from samplepool.cluster.errors import AdmissionCancelledError, PoolError
from samplepool.cluster.requests import grammar_trials
from samplepool.sampling.vocabulary import Vocabulary

POLL_SECONDS = 0.02  # How soon it is noticed that a caller has left.


class WorkerDiedError(Exception):
    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status


class ForkServer:
    """The process that forks the workers. Any thread may use it.

    Raises:
        PoolError: From any method, if the process has ended.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._unsent: Vocabulary | None = vocabulary
        self._lock = threading.Lock()
        self._connection, theirs = Pipe()
        path = list(map(str, sys.path))
        module = grammar_trials.__name__
        program = f"import sys; sys.path = {path!a}; from {module} import serve; serve()"
        # Its own process group keeps Ctrl-C from it. A session of its own would also have its own
        # share of the CPU, whatever the workers' niceness.
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", program],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                process_group=0,
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def fork(self, niceness: int) -> tuple[int, Connection]:
        ours, theirs = Pipe()
        with theirs:
            return self._ask("fork", niceness, theirs), ours

    def reap(self, pid: int) -> int:
        return self._ask("reap", pid)

    def close(self) -> None:
        """End it and all its workers."""
        if self.is_alive:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        with self._lock:
            self._connection.close()

    def _ask(self, command: str, number: int, attached: Connection | None = None) -> int:
        with self._lock:
            try:
                if self._unsent:
                    self._connection.send(self._unsent)
                    self._unsent = None
                self._connection.send((command, number))
                if attached:
                    with socket.socket(fileno=os.dup(self._connection.fileno())) as channel:
                        socket.send_fds(channel, [b"."], [attached.fileno()])
                return int(self._connection.recv())
            except (EOFError, OSError):
                problem = f"ended with status {self._process.wait()}"
                raise PoolError(f"the process that checks grammars {problem}") from None


class TrialWorker:
    """A process that tries one grammar at a time."""

    def __init__(self, server: ForkServer, niceness: int) -> None:
        self._server = server
        self._pid, self._connection = server.fork(niceness)

    @property
    def is_alive(self) -> bool:
        """An idle worker sends nothing, so its socket is readable only once it has died."""
        return not self._connection.closed and not self._connection.poll() and self._server.is_alive

    def try_grammar(
        self, spec: bytes, cpu_seconds: float, is_wanted: Callable[[], bool]
    ) -> str | None:
        """The pickled grammar's problem, or None.

        Raises:
            WorkerDiedError: If the grammar killed the worker, or took too long.
            AdmissionCancelledError: Soon after `is_wanted` turns false. The worker is still busy.
        """
        try:
            self._connection.send((spec, cpu_seconds))
            while not self._connection.poll(POLL_SECONDS):
                if not is_wanted():
                    raise AdmissionCancelledError
            problem: str | None = self._connection.recv()
        except (EOFError, ConnectionError):
            self._connection.close()
            raise WorkerDiedError(self._server.reap(self._pid)) from None
        return problem

    def stop(self) -> None:
        if self._connection.closed:
            return
        with self._connection, suppress(PoolError, ProcessLookupError):
            # Until the server reaps it, no other process can have its id.
            if self._server.is_alive:
                os.kill(self._pid, signal.SIGKILL)
                self._connection.poll(None)  # Others need the server while its memory is freed.
                self._server.reap(self._pid)
