"""Tell a slow step from a frozen or unreachable worker, which cannot even answer a ping."""

from collections.abc import Mapping

import ray

from samplepool.cluster.errors import PoolError
from samplepool.cluster.runtime.calls import POLL_SECONDS, Actor, Reply, value_of

_PING_EVERY_SECONDS = 1


class Heartbeat:
    """Pings `actors`, which are keyed by name. Each has `timeout` seconds to answer."""

    def __init__(self, actors: Mapping[str, Actor], timeout: float) -> None:
        self._actors = actors
        self._timeout = timeout
        self._unanswered: dict[Reply, str] = {}
        self._polls = 0  # Since the last round of pings.

    def poll(self) -> None:
        """Call it every POLL_SECONDS of a wait. Raises PoolError for a dead or silent actor."""
        self._polls += 1
        seconds = self._polls * POLL_SECONDS
        if self._unanswered:
            self._take_answers(seconds)
        elif seconds >= _PING_EVERY_SECONDS:
            self._unanswered = {actor.pid.remote(): name for name, actor in self._actors.items()}
            self._polls = 0

    def _take_answers(self, seconds: float) -> None:
        pings = list(self._unanswered)
        answered, _ = ray.wait(pings, num_returns=len(pings), timeout=0)
        for ping in answered:
            value_of(ping, self._unanswered.pop(ping))
        if self._unanswered and seconds >= self._timeout:
            silent = ", ".join(self._unanswered.values())
            raise PoolError(f"no answer from {silent} within {self._timeout:g} s of a ping")
