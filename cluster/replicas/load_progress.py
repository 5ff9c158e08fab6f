"""Follow a replica's start, which can take long: log how far it is, and notice when it hangs."""

import logging
import resource
from collections.abc import Mapping
from typing import NamedTuple

import ray
from ray.exceptions import RayError

from samplepool.cluster.errors import PoolError
from samplepool.cluster.runtime.calls import POLL_SECONDS, Actor, Reply
from samplepool.workers.progress import latest_progress

logger = logging.getLogger("samplepool.progress")

_DISK_BLOCK_BYTES = 512
_PROGRESS_BYTES = 16 << 20  # Far more than the logs that Ray writes in a process that hangs.


class ShardActivity(NamedTuple):
    """What a starting shard is busy with, and a count that rises while it downloads or reads."""

    text: str = ""
    moved_bytes: int = 0


def own_activity() -> ShardActivity:
    """It runs in the shard's process. Weights pass through its disk, its memory or both."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    disk_bytes = (usage.ru_inblock + usage.ru_oublock) * _DISK_BLOCK_BYTES
    return ShardActivity(latest_progress(), disk_bytes + usage.ru_maxrss * 1024)


class LoadProgress:
    """Asks `shards`, which are keyed by name. One of them has to move on every `timeout` seconds.

    One is enough, since the others may be waiting for it.
    """

    def __init__(self, shards: Mapping[str, Actor], timeout: float) -> None:
        self._shards = shards
        self._timeout = timeout
        self._seen = dict.fromkeys(shards, ShardActivity())  # As of each one's last progress.
        self._asked: dict[Reply, str] = {}
        self._idle_polls = 0
        for name in shards:
            self._ask(name)

    def poll(self) -> None:
        """Call it every POLL_SECONDS of a wait. Raises PoolError once the start has hung."""
        self._idle_polls += 1
        asked = list(self._asked)
        answered, _ = ray.wait(asked, num_returns=len(asked), timeout=0)
        for reply in answered:
            name = self._asked.pop(reply)
            self._ask(name)
            try:
                activity = ray.get(reply)
            except RayError:  # The call that is waited for tells why a shard died.
                continue
            self._note(name, activity)
        if self._idle_polls * POLL_SECONDS >= self._timeout:
            raise PoolError(self._describe_hang())

    def _ask(self, name: str) -> None:
        self._asked[self._shards[name].activity.remote()] = name

    def _note(self, name: str, activity: ShardActivity) -> None:
        seen = self._seen[name]
        has_new_text = activity.text != seen.text
        if has_new_text and name == next(iter(self._shards)):  # The others say much the same.
            logger.info("%s", activity.text)
        if has_new_text or activity.moved_bytes >= seen.moved_bytes + _PROGRESS_BYTES:
            self._seen[name] = activity
            self._idle_polls = 0

    def _describe_hang(self) -> str:
        doing = [f"{name} was {seen.text}" for name, seen in self._seen.items() if seen.text]
        problem = f"a replica's start made no progress within load_timeout ({self._timeout:g} s)"
        return "; ".join([problem, *doing])
