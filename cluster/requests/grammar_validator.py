"""Try each new grammar in a process that can be lost.

A grammar within every size limit can still overflow llguidance's stack, or keep it busy for
minutes. In the pool's process or a shard's, that would end everyone's requests.
"""

import functools
import importlib.metadata
import pickle
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

from samplepool.cluster.errors import PoolError
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.structured import StructuredOutputsParams
from samplepool.sampling.vocabulary import Vocabulary

CPU_SECONDS = 5
MEMORY_BYTES = 2 << 30
_STACK_BYTES = 1 << 20  # Less than any thread of a shard has.
_MOST_AT_ONCE = 8

Helper = subprocess.Popen[bytes]


@functools.cache
def grammar_library() -> str:
    """The library and its version, as a fingerprint spells them."""
    return f"llguidance{importlib.metadata.version('llguidance')}"


class GrammarValidator:
    """Keeps a few helper processes, each of which runs `serve`, and the latest verdicts."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._idle: list[Helper] = []
        self._closed = False
        self._free_helpers = threading.Semaphore(_MOST_AT_ONCE)
        self._problem_with = functools.lru_cache(128)(self._try)

    def check(
        self,
        spec: StructuredOutputsParams,
        choices: int = 1,
        cancelled: threading.Event | None = None,
    ) -> None:
        """Raises InvalidParameterError if it is unusable. Only the calling thread waits."""
        self._vocabulary.require_grammars()
        if problem := self._problem_with(pickle.dumps(spec)):
            raise InvalidParameterError("structured_outputs", problem)

    def close(self) -> None:
        self._closed = True
        with suppress(IndexError):
            while True:
                _stop(self._idle.pop())

    def _try(self, spec: bytes) -> str | None:
        with self._free_helpers:
            helper, preamble = self._take_helper()
            assert helper.stdin
            assert helper.stdout
            try:
                helper.stdin.write(preamble + spec)
                helper.stdin.flush()
                problem: str | None = pickle.load(helper.stdout)
            except (EOFError, BrokenPipeError):
                return _cause_of_death(helper)
            except BaseException:
                _stop(helper)
                raise
            self._idle.append(helper)
            if self._closed:
                self.close()
            return problem

    def _take_helper(self) -> tuple[Helper, bytes]:
        """An idle helper or a new one, and what it has to be sent before its next grammar."""
        with suppress(IndexError):
            while (helper := self._idle.pop()).poll() is not None:
                _stop(helper)
            return helper, b""
        path = list(map(str, sys.path))
        program = f"import sys; sys.path = {path!a}; from {__name__} import serve; serve()"
        # Its own session keeps Ctrl-C from it. It ends when its input closes.
        helper = subprocess.Popen(
            [sys.executable, "-P", "-c", program],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        return helper, pickle.dumps(self._vocabulary)


def _stop(helper: Helper) -> None:
    with suppress(BrokenPipeError), helper:
        helper.kill()


def _cause_of_death(helper: Helper) -> str:
    status = helper.wait()
    _stop(helper)
    if status == -signal.SIGPROF:
        return f"is too complex: compiling it takes more than {CPU_SECONDS} s"
    if -status in (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS):
        return "is too complex: its definitions chain too deeply, or need too much memory"
    raise PoolError(f"the process that checks grammars ended with status {status}")


def serve() -> None:
    """A helper's life: read a vocabulary, then answer each grammar with its problem or None."""
    vocabulary: Vocabulary = pickle.load(sys.stdin.buffer)
    with suppress(InvalidParameterError):  # Each grammar then gets that as its answer.
        _ = vocabulary.grammars
    room = psutil.Process().memory_info().vms + MEMORY_BYTES
    for kind, limit in ((resource.RLIMIT_AS, room), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError):  # A lower limit is in force already.
            resource.setrlimit(kind, (limit, limit))
    threading.stack_size(_STACK_BYTES)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    with ThreadPoolExecutor(1) as thread, suppress(EOFError):
        while True:
            spec = pickle.load(sys.stdin.buffer)
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
            error = thread.submit(lambda spec: vocabulary.grammars.build(spec), spec).exception()
            signal.setitimer(signal.ITIMER_PROF, 0)
            pickle.dump(error and getattr(error, "problem", repr(error)), sys.stdout.buffer)
            sys.stdout.flush()
