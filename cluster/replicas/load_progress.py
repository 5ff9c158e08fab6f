"""Pass on what a loading shard says of its warm-up, which can take minutes on an accelerator."""

import contextlib
import logging

import ray
from ray.exceptions import RayError

from samplepool.cluster.runtime.calls import Actor, Reply

logger = logging.getLogger("samplepool.progress")


class LoadProgress:
    def __init__(self, shard: Actor) -> None:
        self._shard = shard
        self._last_logged = ""
        self._reply: Reply = shard.progress.remote()

    def log(self) -> None:
        """Log the shard's answer if it has come and is new, and ask again. It never waits."""
        ready, _ = ray.wait([self._reply], timeout=0)
        if not ready:
            return
        with contextlib.suppress(RayError):  # The load itself tells why a shard died.
            text = str(ray.get(self._reply))
            if text != self._last_logged:
                logger.info("%s", text)
                self._last_logged = text
        self._reply = self._shard.progress.remote()
