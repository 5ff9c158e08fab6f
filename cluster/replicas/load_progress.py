"""Pass on what a loading shard says of its warm-up, which can take minutes on an accelerator."""

import contextlib
import logging

import ray
from ray.exceptions import RayError

from samplepool.cluster.runtime.calls import Actor, Reply

logger = logging.getLogger("samplepool.progress")


class Progress:
    def __init__(self, shard: Actor) -> None:
        self._shard, self._said = shard, ""
        self._reply: Reply = shard.progress.remote()

    def log(self) -> None:
        """It never waits."""
        if ray.wait([self._reply], timeout=0)[0]:
            with contextlib.suppress(RayError):  # The load itself tells why a shard died.
                if (text := str(ray.get(self._reply))) != self._said:
                    logger.info("%s", text)
                    self._said = text
            self._reply = self._shard.progress.remote()
