"""The pool's replicas as a whole: how many there should be, and whether the pool can serve."""

import contextlib
import itertools
import logging
import threading
from collections.abc import Iterator

from samplepool.cluster.config import MAX_REPLICAS, PoolConfig
from samplepool.cluster.engine import CLOSED, Engine
from samplepool.cluster.errors import PoolError, RayGoneError
from samplepool.cluster.keeper import Keeper, MakeReplica, Replica
from samplepool.cluster.metrics import Metrics
from samplepool.cluster.outputs import PoolStatus, RequestError
from samplepool.sampling.errors import InvalidParameterError

logger = logging.getLogger("samplepool")


class Fleet:
    def __init__(
        self, model: str, config: PoolConfig, engine: Engine, metrics: Metrics, make: MakeReplica
    ) -> None:
        self.engine, self.metrics = engine, metrics
        # The first replicas settle these two, and every later one has to agree.
        self.device_kind = ""
        self.max_model_len = 0
        self._model, self._config, self._make = model, config, make
        self._lock = threading.Condition()
        self._keepers: list[Keeper] = []

    def start(self, model_len: int) -> None:
        """Wait for `min_replicas`. The others go on trying."""
        config = self._config
        with self._lock:
            keepers = self._resize(config.data_parallel_size)
            self._await(keepers, config.min_replicas or len(keepers))
            # A request must always fit in the cache alone, or it could never finish.
            room = min(keeper.replica.cache_tokens for keeper in keepers if keeper.replica)
            if (config.max_model_len or 0) > room:
                problem = f"{model_len} is more than the KV cache's {room} tokens"
                raise InvalidParameterError("max_model_len", f"{problem}; raise kv_cache_tokens")
            self.max_model_len = min(model_len, room)

    def scale(self, replicas: int, wait: bool) -> None:
        if type(replicas) is not int or not 0 <= replicas <= MAX_REPLICAS:
            raise InvalidParameterError(
                "replicas", f"should be an integer from 0 to {MAX_REPLICAS}"
            )
        with self._lock:
            if self.engine.failure:
                raise PoolError(self.engine.failure.message)
            keepers = self._resize(replicas)
            if wait:
                leaving = [keeper for keeper in self._keepers if keeper.retired]
                self._await(keepers, len(keepers))
                while any(keeper.state not in ("gone", "failed") for keeper in leaving):
                    self._lock.wait()

    def status(self) -> PoolStatus:
        with self._lock:
            replicas = [keeper.status() for keeper in self._keepers]
        serving = [replica for replica in replicas if replica.driver_pid]
        failure, errors = self.engine.failure, [x.error for x in replicas if x.error]
        why_not = failure.message if failure else next(iter(errors), "no replica is running")
        ready = not failure and any(replica.state == "healthy" for replica in replicas)
        return PoolStatus(
            model=self._model,
            error=None if ready else why_not,
            driver_pid=serving[0].driver_pid or 0 if serving else 0,
            shards=serving[0].shards if serving else [],
            max_model_len=self.max_model_len,
            running=sum(replica.running for replica in replicas),
            waiting=self.engine.waiting,
            kv_blocks_in_use=sum(replica.kv_blocks_in_use for replica in replicas),
            kv_blocks=sum(replica.kv_blocks for replica in replicas),
            preemptions=sum(replica.preemptions for replica in replicas),
            metrics_port=self.metrics.port,
            name=self._config.name,
            ready=ready,
            replicas=replicas,
        )

    def close(self) -> None:
        self._stop(CLOSED)
        for keeper in list(self._keepers):
            keeper.thread.join()

    def abort(self, error: BaseException) -> None:
        """For what no restart can mend."""
        if not self.engine.failure:
            expected = isinstance(error, PoolError | RayGoneError)
            logger.error("The pool has failed: %s", error, exc_info=None if expected else error)
            self._stop(RequestError("worker_died", str(error) if expected else repr(error), True))

    def check_fit(self, replica: Replica) -> None:
        """Requests move between replicas, so each must hold any of them and give the same bits."""
        self.device_kind = self.device_kind or replica.device_kind
        if replica.device_kind != self.device_kind:
            kinds = f"{replica.device_kind}, and the pool's are {self.device_kind}"
            raise PoolError(f"its kernels are {kinds}; install the same samplepool on every node")
        if replica.cache_tokens < self.max_model_len:
            sizes = f"{replica.cache_tokens} tokens, and max_model_len is {self.max_model_len}"
            raise PoolError(f"its node has memory for a KV cache of {sizes}")

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Keepers change their state inside this."""
        with self._lock:
            try:
                yield
            finally:
                keepers = self._keepers = [x for x in self._keepers if x.state != "gone"]
                self.metrics.healthy.set(sum(keeper.state == "healthy" for keeper in keepers))
                self._lock.notify_all()
            if self.max_model_len and keepers and all(x.state == "failed" for x in keepers):
                self.abort(PoolError(f"no replica can be restarted: {keepers[-1].error}"))

    def _resize(self, replicas: int) -> list[Keeper]:
        """Returns the keepers that stay. New ones take the place of any that have given up."""
        self.metrics.wanted.set(replicas)
        self._keepers = [keeper for keeper in self._keepers if keeper.state != "failed"]
        staying = [keeper for keeper in self._keepers if not keeper.retired]
        staying.sort(key=lambda keeper: (keeper.state != "healthy", keeper.number))
        with self.changing():
            for keeper in staying[replicas:]:
                keeper.retire()
        taken = {keeper.number for keeper in self._keepers}
        free = (number for number in itertools.count() if number not in taken)
        added = [
            Keeper(number, self, self._make, self._config.max_restarts)
            for number in itertools.islice(free, max(replicas - len(staying), 0))
        ]
        for keeper in added:
            self._keepers.append(keeper)
            keeper.thread.start()
        return staying[:replicas] + added

    def _await(self, keepers: list[Keeper], needed: int) -> None:
        """Raises the first error once too many have failed a start for `needed` to be healthy."""
        before = {keeper: keeper.failed_starts for keeper in keepers}
        while sum(bool(keeper.replica or keeper.retired) for keeper in keepers) < needed:
            failing = [x for x in keepers if x.failed_starts > before[x] or x.state == "failed"]
            errors = [keeper.error for keeper in failing if keeper.error and not keeper.retired]
            if self.engine.failure:
                raise PoolError(self.engine.failure.message)
            if len(errors) > len(keepers) - needed:
                raise errors[0]
            self._lock.wait()

    def _stop(self, failure: RequestError) -> None:
        self.engine.shut_down(failure)
        with self._lock:
            for keeper in self._keepers:
                keeper.stop.set()
            self._lock.notify_all()
