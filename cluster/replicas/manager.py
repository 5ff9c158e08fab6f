"""The pool's replicas as a whole: how many there should be, and whether the pool can serve."""

import contextlib
import itertools
import logging
import threading
from collections.abc import Iterator, Sequence

from samplepool.cluster.config import MAX_REPLICAS, PoolConfig
from samplepool.cluster.errors import PoolError, RayGoneError
from samplepool.cluster.metrics import Metrics
from samplepool.cluster.outputs import PoolStatus, RequestError
from samplepool.cluster.replicas.supervisor import Keeper, Replica
from samplepool.cluster.routing.engine import CLOSED, Engine
from samplepool.cluster.routing.groups import Group, blaming
from samplepool.sampling.errors import InvalidParameterError

logger = logging.getLogger("samplepool")


class Fleet:
    def __init__(
        self,
        model: str,
        config: PoolConfig,
        engine: Engine,
        metrics: Metrics,
        groups: Sequence[Group],
    ) -> None:
        self.engine, self.metrics = engine, metrics
        self.max_model_len = 0  # The first replicas settle it, and later ones have to hold it.
        self._model, self._config = model, config
        self._wanted = dict.fromkeys(groups, 0)
        self._lock = threading.Condition()
        self._keepers: list[Keeper] = []

    def start(self, model_len: int) -> None:
        """Wait for each group's `min_replicas`. The others go on trying."""
        config = self._config
        with self._lock:
            for group in self._wanted:
                self._resize(group, group.config.data_parallel_size)
            keepers = list(self._keepers)
            needed = {x: x.config.min_replicas or count for x, count in self._wanted.items()}
            self._await(keepers, needed)
            # A request must always fit in the cache alone, or it could never finish.
            rooms = {keeper.replica.cache_tokens: keeper for keeper in keepers if keeper.replica}
            room = min(rooms)
            if (config.max_model_len or 0) > room:
                problem = f"{model_len} is more than the KV cache's {room} tokens"
                group = rooms[room].group
                with blaming(group.name, len(self._wanted)):
                    raise InvalidParameterError("max_model_len", f"{problem}; {_more_room(group)}")
            self.max_model_len = min(model_len, room)

    def scale(self, replicas: int, wait: bool, name: str | None = None) -> None:
        group = self._named(name)
        if type(replicas) is not int or not 0 <= replicas <= MAX_REPLICAS:
            raise InvalidParameterError(
                "replicas", f"should be an integer from 0 to {MAX_REPLICAS}"
            )
        with self._lock:
            if self.engine.failure:
                raise PoolError(self.engine.failure.message)
            keepers = self._resize(group, replicas)
            if wait:
                leaving = [x for x in self._keepers if x.retired and x.group is group]
                self._await(keepers, {group: len(keepers)})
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

    def check_fit(self, replica: Replica, group: Group) -> None:
        """Requests move between replicas, so each must hold any of them and give the same bits."""
        group.kind = group.kind or replica.device_kind
        if replica.device_kind != group.kind:
            kinds = f"{replica.device_kind}, and those of its group are {group.kind}"
            remedy = (
                "install the same samplepool on every node, and give unlike devices a group each"
            )
            raise PoolError(f"its kernels are {kinds}; {remedy}")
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
            if self.max_model_len:
                self._note_lost_kinds()

    def _note_lost_kinds(self) -> None:
        alive = {keeper.group.kind for keeper in self._keepers if keeper.state != "failed"}
        # A pool that is scaled to nothing at all keeps its requests for later.
        lost = {group.kind for group in self._wanted} - alive if alive else ()
        self.engine.lose_kinds(frozenset(lost))

    def _named(self, name: str | None) -> Group:
        found = [group for group in self._wanted if name in (None, group.name)]
        if len(found) != 1:
            names = " or ".join(repr(group.name) for group in self._wanted)
            raise InvalidParameterError("group", f"should be {names}")
        return found[0]

    def _resize(self, group: Group, replicas: int) -> list[Keeper]:
        """Returns the keepers that stay. New ones take the place of any that have given up."""
        self._wanted[group] = replicas
        self.metrics.wanted.set(sum(self._wanted.values()))
        with self.changing():
            self._keepers = [x for x in self._keepers if (x.group, x.state) != (group, "failed")]
            staying = [x for x in self._keepers if x.group is group and not x.retired]
            staying.sort(key=lambda keeper: (keeper.state != "healthy", keeper.number))
            for keeper in staying[replicas:]:
                keeper.retire()
            taken = {keeper.number for keeper in self._keepers}
            free = (number for number in itertools.count() if number not in taken)
            added = [
                Keeper(number, self, group)
                for number in itertools.islice(free, max(replicas - len(staying), 0))
            ]
            for keeper in added:
                self._keepers.append(keeper)
                keeper.thread.start()
        return staying[:replicas] + added

    def _await(self, keepers: list[Keeper], needed: dict[Group, int]) -> None:
        """Raises the first error once too many have failed a start for `needed` to be healthy."""
        before = {keeper: keeper.failed_starts for keeper in keepers}
        members = {group: [x for x in keepers if x.group is group] for group in needed}
        while short := [
            group
            for group, count in needed.items()
            if sum(bool(x.replica or x.retired) for x in members[group]) < count
        ]:
            if self.engine.failure:
                raise PoolError(self.engine.failure.message)
            for group in short:
                own = members[group]
                failing = [x for x in own if x.failed_starts > before[x] or x.state == "failed"]
                errors = [keeper.error for keeper in failing if keeper.error and not keeper.retired]
                if len(errors) > len(own) - needed[group]:
                    with blaming(group.name, len(self._wanted)):
                        raise errors[0]
            self._lock.wait()

    def _stop(self, failure: RequestError) -> None:
        self.engine.shut_down(failure)
        with self._lock:
            for keeper in self._keepers:
                keeper.stop.set()
            self._lock.notify_all()


def _more_room(group: Group) -> str:
    if group.config.kv_cache_tokens or group.config.device not in ("cuda", "tpu"):
        return "raise kv_cache_tokens"
    return "lower it, or raise gpu_memory_utilization or tensor_parallel_size"
