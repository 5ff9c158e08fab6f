"""The processes in which a pool tries new grammars. `serve` is their main function.

One process loads the tokenizer, which takes a second, and then only forks workers, which takes
milliseconds. So a worker is cheap to kill, and that gives back all the memory that it took.
"""

import os
import pickle
import resource
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection

import psutil

from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.structured import StructuredOutputsParams
from samplepool.sampling.vocabulary import Vocabulary

MEMORY_BYTES = 2 << 30
_STACK_BYTES = 1 << 20  # Less than any thread of a shard has.


def serve() -> None:
    """Read a vocabulary from the socket that is standard input, and then obey it until it closes.

    The message ("fork", niceness) is followed by the new worker's socket, and is answered with its
    process id. The message ("reap", process id) is answered with that worker's exit status.
    """
    pool = Connection(0)
    with suppress(EOFError, ConnectionError):
        vocabulary: Vocabulary = pool.recv()
        with suppress(InvalidParameterError):  # Each grammar then gets that as its answer.
            _ = vocabulary.grammars
        while True:
            command, number = pool.recv()
            if command == "fork":
                pool.send(_fork_worker(pool, vocabulary, niceness=number))
            else:
                pool.send(os.waitstatus_to_exitcode(os.waitpid(number, 0)[1]))
    os.killpg(os.getpid(), signal.SIGKILL)  # The pool has gone, so the workers go too.


def _fork_worker(pool: Connection, vocabulary: Vocabulary, niceness: int) -> int:
    with socket.socket(fileno=os.dup(pool.fileno())) as channel:
        _, [descriptor], _, _ = socket.recv_fds(channel, 1, 1)
    with Connection(descriptor) as connection:
        if pid := os.fork():
            return pid
        try:
            pool.close()
            os.nice(niceness)
            _try_grammars(connection, vocabulary)
        finally:
            os._exit(1)


def _try_grammars(connection: Connection, vocabulary: Vocabulary) -> None:
    """Answer each grammar with its problem or None, or die of SIGPROF when its time is up."""
    room = psutil.Process().memory_info().vms + MEMORY_BYTES
    for kind, limit in ((resource.RLIMIT_AS, room), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError):  # A lower limit is in force already.
            resource.setrlimit(kind, (limit, limit))
    threading.stack_size(_STACK_BYTES)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    with ThreadPoolExecutor(1) as thread:
        while True:
            pickled, cpu_seconds = connection.recv()
            spec: StructuredOutputsParams = pickle.loads(pickled)
            signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
            error = thread.submit(lambda spec: vocabulary.grammars.build(spec), spec).exception()
            signal.setitimer(signal.ITIMER_PROF, 0)
            connection.send(error and getattr(error, "problem", repr(error)))
