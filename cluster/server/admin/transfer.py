"""vLLM's weight transfer: join a trainer's group once, then start, receive and finish updates."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from samplepool.cluster.client import PoolClient
from samplepool.cluster.server.admin.arguments import InitInfo, UpdateInfo
from samplepool.cluster.server.admin.broadcasts import plan_broadcasts
from samplepool.cluster.server.admin.open_update import OpenUpdate
from samplepool.cluster.server.admin.receiver import Receiver
from samplepool.cluster.server.errors import ApiError
from samplepool.sampling.errors import InvalidParameterError

_POLL_SECONDS = 0.05


class WeightTransfer:
    """It lives beside the pool, since a trainer's calls may each come to another front end.

    Any thread may call it, and one call runs at a time. It raises InvalidParameterError for bad
    tensors, and ApiError for a call that is out of order or a trainer that is lost. `timeout`
    bounds each wait for the trainer.
    """

    def __init__(self, pool: PoolClient, timeout: float) -> None:
        self._pool = pool
        self._timeout = timeout
        self._lock = threading.Lock()
        self._receiver: Receiver | None = None
        self._update: OpenUpdate | None = None

    def join(self, info: InitInfo) -> None:
        """A trainer that has restarted takes over at once from the one before."""
        with self._taking_over():
            self._receiver = Receiver(info, self._timeout)
            try:
                self._receiver.join()
            except BaseException:
                self._leave_group()
                raise

    def close(self) -> None:
        """Leave the trainer's group. Another may be joined later."""
        with self._taking_over():
            pass

    def start(self) -> None:
        with self._one_at_a_time():
            self._require_receiver()
            self._drop_update()
            self._update = OpenUpdate(self._pool, self._timeout)

    def receive(self, update_info: object) -> None:
        """After a bad tensor it takes in the others too, so that the group stays in step."""
        with self._one_at_a_time():
            try:
                update = _read_update_info(update_info)
                receiver = self._require_receiver()
                for broadcast in plan_broadcasts(update, receiver.info):
                    for name, values in receiver.receive(broadcast):
                        if self._update:
                            self._update.add(name, values)
            except Exception as error:
                # The sender is in a broadcast that nobody will take. This makes it fail.
                self._leave_group()
                if self._update:
                    self._update.cancel(error)
                raise
            self._require_update().raise_if_failed()

    def finish(self, version: str | None) -> None:
        with self._one_at_a_time():
            update = self._require_update()
            self._update = None
            update.finish(version)

    @contextmanager
    def _one_at_a_time(self) -> Iterator[None]:
        if not self._lock.acquire(blocking=False):
            raise _out_of_order("another call of the weight transfer is under way")
        try:
            yield
        finally:
            self._lock.release()

    @contextmanager
    def _taking_over(self) -> Iterator[None]:
        while not self._lock.acquire(timeout=_POLL_SECONDS):
            if receiver := self._receiver:
                receiver.interrupt()
        try:
            self._drop_update()
            self._leave_group()
            yield
        finally:
            self._lock.release()

    def _require_receiver(self) -> Receiver:
        if self._receiver is None:
            raise _out_of_order("no trainer is connected; call /init_weight_transfer_engine")
        return self._receiver

    def _require_update(self) -> OpenUpdate:
        if self._update is None:
            raise _out_of_order("no update has been started; call /start_weight_update")
        return self._update

    def _drop_update(self) -> None:
        if self._update:
            self._update.cancel(_out_of_order("the update was never finished"))
            self._update = None

    def _leave_group(self) -> None:
        if self._receiver:
            self._receiver.close()
            self._receiver = None


def _read_update_info(given: object) -> UpdateInfo:
    if isinstance(given, list) and len(given) == 1:  # vLLM takes one for each of its workers.
        given = given[0]
    if not isinstance(given, dict):
        raise InvalidParameterError("update_info", "should be an object")
    return UpdateInfo(**given)


def _out_of_order(problem: str) -> ApiError:
    return ApiError(409, "out_of_order", problem)
