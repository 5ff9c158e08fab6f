"""One call of `update_weights` that spans several HTTP requests, so that it is atomic."""

import queue
import threading
import traceback
from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from samplepool.cluster.client import PoolClient
from samplepool.cluster.server.admin.receiver import transfer_failed

NamedArray = tuple[str, NDArray[Any]]


class OpenUpdate:
    """The pool reads it on a thread of its own. One other thread at a time may call it.

    It fails by itself once nothing has come for `timeout` seconds, and the pool then lets go of
    the tensors. As in vLLM, running requests go on under the new weights.
    """

    def __init__(self, pool: PoolClient, timeout: float) -> None:
        self._timeout = timeout
        self._version: str | None = None
        self._failure: Exception | None = None  # The first one.
        self._arrays = queue.SimpleQueue[NamedArray | None]()  # None is the end.
        self._taken = threading.Semaphore(0)
        self._thread = threading.Thread(
            target=self._run, args=(pool,), name="samplepool-update", daemon=True
        )
        self._thread.start()

    def add(self, name: str, values: NDArray[Any]) -> None:
        """Returns when the pool has checked and kept it. After a failure it does nothing."""
        if not self._failure:
            self._arrays.put((name, values))
            self._taken.acquire()

    def raise_if_failed(self) -> None:
        if self._failure:
            raise self._failure

    def finish(self, version: str | None) -> None:
        """Returns when the new weights serve."""
        self._version = version
        self._end()
        self.raise_if_failed()

    def cancel(self, cause: Exception) -> None:
        self._failure = self._failure or cause
        self._end()

    def _end(self) -> None:
        self._arrays.put(None)
        self._thread.join()

    def _run(self, pool: PoolClient) -> None:
        try:
            pool.update_weights(self._read(), lambda: self._version, "continue", False)
        except Exception as error:
            self._failure = self._failure or error
        finally:
            self._taken.release()
        # Through their frames, tracebacks would keep the tensors until the next update.
        cause: BaseException | None = self._failure
        while cause:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__

    def _read(self) -> Iterator[NamedArray]:
        try:
            while item := self._arrays.get(timeout=self._timeout):
                yield item
                self._taken.release()
        except queue.Empty:
            problem = f"the update was dropped, since nothing came for {self._timeout:g} s"
            self._failure = self._failure or transfer_failed(problem)
        if self._failure:
            raise RuntimeError("the update has failed")
