"""Change the number of replicas with the load.

A replica that finds no room leaves a pending placement group, which is what makes Ray's autoscaler
add a node. One that goes drains first, and frees its group, so that Ray can take the node back.
"""

import logging
import math
import threading
import time
from contextlib import suppress

from samplepool._integers import ceil_div
from samplepool.cluster.config import PoolConfig
from samplepool.cluster.errors import PoolError
from samplepool.cluster.replicas.manager import ReplicaManager
from samplepool.cluster.routing.demand import Demand

logger = logging.getLogger("samplepool.scaling")

_CHECK_SECONDS = 0.5
_HEADROOM = 2  # After shrinking, the replicas are at most half full.
_MOST_PATIENCE = 16


class ScalingPolicy:
    """No Ray and no clock."""

    def __init__(self, config: PoolConfig, now: float) -> None:
        self._config = config
        self._least = config.fewest_replicas
        self._most = config.max_replicas or self._least
        self._steady_since = now  # No replica has been starting since then.
        self._changed_at = now
        self._shrunk_at: float | None = None  # If the last change was down.
        self._decided = config.data_parallel_size
        self._patience = 1  # Times scale_down_delay.
        self._needed_at: dict[int, float] = {}  # When each number of replicas was last needed.

    def wait(self, now: float) -> None:
        """What happens during a pause or a sleep says nothing of the load."""
        self._steady_since = now
        self._changed_at = now

    def decide(self, now: float, replicas: int, starting: int, demand: Demand) -> int:
        """How many replicas there should be. `replicas` includes those that are `starting`."""
        if replicas != self._decided:  # Someone has called `scale`, perhaps ahead of a burst.
            self.wait(now)
        delay = self._config.scale_up_delay
        self._needed_at[self._needed(replicas, demand)] = now
        if starting:  # More would come no sooner, and the wait that they will end is still there.
            self._steady_since = now
        if min(demand.longest_wait, now - self._steady_since) >= delay and replicas < self._most:
            self._decided = self._grow(now, replicas, demand)
        else:
            self._decided = self._shrink(now, replicas)
        return self._decided

    def _needed(self, replicas: int, demand: Demand) -> int:
        if demand.longest_wait >= self._config.scale_up_delay / _HEADROOM:
            return replicas
        for_rows = ceil_div(
            _HEADROOM * (demand.running + demand.waiting), self._config.max_num_seqs
        )
        return min(max(for_rows, math.ceil(_HEADROOM * demand.caches)), replicas)

    def _grow(self, now: float, replicas: int, demand: Demand) -> int:
        """By enough for the waiting choices, but at most to twice as many."""
        if self._shrunk_at is not None:
            # Long prompts can keep replicas busy with few rows. Such a load would make us flap.
            is_undone = now - self._shrunk_at < self._calm_seconds
            self._patience = min(2 * self._patience, _MOST_PATIENCE) if is_undone else 1
        self._shrunk_at = None
        self.wait(now)
        more = ceil_div(demand.waiting * replicas, max(demand.running, 1))
        return min(replicas + max(min(more, replicas), 1), self._most)

    def _shrink(self, now: float, replicas: int) -> int:
        """To the most that were needed of late, but at most to half as many."""
        since = now - self._calm_seconds
        if self._changed_at > since:
            return replicas
        needed = max(count for count, moment in self._needed_at.items() if moment >= since)
        fewer = max(needed, ceil_div(replicas, 2), self._least)
        if fewer >= replicas:
            return replicas
        self._shrunk_at = now
        self.wait(now)
        return fewer

    @property
    def _calm_seconds(self) -> float:
        return self._patience * self._config.scale_down_delay


class Autoscaler:
    """Its thread applies the policy until `close`."""

    def __init__(self, config: PoolConfig, manager: ReplicaManager) -> None:
        self._policy = ScalingPolicy(config, time.monotonic())
        self._manager = manager
        self._closing = threading.Event()
        manager.metrics.most.set(config.max_replicas)
        self._thread = threading.Thread(target=self._run, name="samplepool-scaling", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _run(self) -> None:
        with suppress(PoolError):  # The pool has failed or is closing.
            while not self._closing.wait(_CHECK_SECONDS):
                self._check(time.monotonic())

    def _check(self, now: float) -> None:
        engine = self._manager.engine
        if engine.paused or engine.sleep_level:
            self._policy.wait(now)
            return
        replicas, starting = self._manager.count_replicas()
        demand = engine.demand()
        wanted = self._policy.decide(now, replicas, starting, demand)
        if wanted != replicas:
            load = f"{demand.running} choices are running and {demand.waiting} waiting"
            logger.info("Scaling from %d to %d replicas: %s", replicas, wanted, load)
            self._manager.metrics.count_scaling("up" if wanted > replicas else "down")
            self._manager.scale(wanted, wait=False)
