"""The state that the pool wants of its replicas, whether they run now or start later."""

import hashlib
import pickle
from dataclasses import replace
from typing import Any, NamedTuple

from samplepool.cluster.messages import Stamp
from samplepool.cluster.model.served import Provenance, Served, WeightVersion
from samplepool.workers.messages import Control


def with_model(control: Control, served: Served) -> Control:
    adapters = {slot: own.spooled for slot, own in served.adapters.values() if own.spooled}
    return replace(control, weights=served.weights.spooled, adapters=adapters)


class StampContent(NamedTuple):
    """What has computed the tokens that a driver sends to a front end."""

    replica: int
    device_kind: str
    since: int  # Newer weights have a higher one.
    provenances: dict[str | None, Provenance]


class WantedState:
    """`control` is the message for it. Each change makes a new one, with a higher number."""

    def __init__(self, weights_digest: str) -> None:
        self.served = Served(WeightVersion(digest=weights_digest))
        self._earlier = self.served.provenances
        self._served_since = 0  # The number of the first message that had `served`.
        self._cache_resets = 0
        self.control = Control(cache_salt=self._cache_salt())

    def set_paused(self, paused: bool) -> None:
        self._change(paused=paused)

    def set_sleep_level(self, level: int) -> None:
        if level:
            self._cache_resets += 1
        self._change(sleep_level=level)

    def reset_prefix_cache(self) -> None:
        self._cache_resets += 1
        self._change()

    def serve(self, served: Served) -> None:
        """Every replica must have acknowledged the change before this one."""
        self._earlier = self.served.provenances
        self.served = served
        self.control = with_model(self.control, served)
        self._change()
        self._served_since = self.control.number

    def provenances_under(self, control_number: int) -> dict[str | None, Provenance]:
        """Those of a step that ran under this message."""
        return self.served.provenances if control_number >= self._served_since else self._earlier

    def stamp(self, replica: int, device_kind: str) -> Stamp:
        content = StampContent(replica, device_kind, self._served_since, self.served.provenances)
        return Stamp(self._served_since, pickle.dumps(content))

    def _change(self, **fields: Any) -> None:
        number = self.control.number + 1
        self.control = replace(self.control, number=number, cache_salt=self._cache_salt(), **fields)

    def _cache_salt(self) -> bytes:
        """A cached block is good only for the weights that made it, and until the next reset."""
        digest = self.served.weights.digest
        return hashlib.sha256(f"{digest} {self._cache_resets}".encode()).digest()
