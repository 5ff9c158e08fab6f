"""How other processes find a pool: by a named Ray actor, which tells where the pool listens."""

import threading
import time
import uuid
from dataclasses import dataclass
from typing import Any, Protocol

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from samplepool.cluster.errors import PoolError
from samplepool.cluster.runtime.calls import POLL_SECONDS, Actor
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.transport.links import LinkAddress

NAMESPACE = "samplepool"
PROTOCOL = 7  # Raise it when a message's contents change.
OUT_OF_REACH = "the pool is closed, or out of reach"
# A listing is restarted if it dies, and a call to it then waits.
LISTING_OPTIONS: dict[str, Any] = {
    "namespace": NAMESPACE,
    "num_cpus": 0,
    "max_restarts": -1,
    "max_task_retries": -1,
    "enable_task_events": False,
}
_CLOSING_SECONDS = 30

ListingAnswer = LinkAddress | str | Exception  # Text tells why it is not ready yet.


class Locator(Protocol):
    """It can be pickled."""

    def find(self, stop: threading.Event, timeout: float | None) -> LinkAddress:
        """Wait while the pool starts. Raises PoolError if it is gone, and once `stop` is set."""

    def shut_down(self) -> None:
        """End the pool. Raises InvalidParameterError unless it is detached."""


def new_listing_name(pool_name: str) -> str:
    """It shows the protocol, so that a client of another release can tell before it calls."""
    return f"{uuid.uuid4().hex}.{PROTOCOL}/{pool_name}"


def published_pools() -> dict[str, str]:
    """Each listing's name, and its pool's. Several pools may have the same name."""
    actors: Any = ray.util.list_named_actors(all_namespaces=True)
    listings = sorted(actor["name"] for actor in actors if actor["namespace"] == NAMESPACE)
    return {listing: listing.partition("/")[2] for listing in listings}


def publish(pool_name: str, address: LinkAddress) -> Actor:
    """List a pool of this process. The actor ends with the process."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor_class: Any = ray.remote(Listing)
    options = {"name": new_listing_name(pool_name), "scheduling_strategy": here}
    return actor_class.options(**LISTING_OPTIONS, **options).remote(address)


class Listing:
    """The actor of a pool that runs in its maker's process. A detached pool is its own listing."""

    def __init__(self, address: LinkAddress) -> None:
        self._address = address

    def address(self) -> ListingAnswer:
        return self._address

    def close(self) -> bool:
        """Returns whether the pool may be ended from outside."""
        return False


@dataclass(frozen=True)
class KnownAddress:
    """For a pool that never moves. It needs no Ray."""

    address: LinkAddress

    def find(self, stop: threading.Event, timeout: float | None) -> LinkAddress:
        return self.address

    def shut_down(self) -> None:
        raise _not_detached()


@dataclass(frozen=True)
class ListedPool:
    listing_name: str

    @classmethod
    def named(cls, pool_name: str) -> "ListedPool":
        """Raises InvalidParameterError unless exactly one pool of the cluster has that name."""
        pools = published_pools()
        listings = [listing for listing, name in pools.items() if name == pool_name]
        if len(listings) != 1:
            known = ", ".join(map(repr, pools.values())) or "none"
            count = "several pools have" if listings else "no pool has"
            raise InvalidParameterError("name", f"{count} the name {pool_name!r}; running: {known}")
        return cls(listings[0])

    def find(self, stop: threading.Event, timeout: float | None) -> LinkAddress:
        return await_address(self._actor(), stop, timeout)

    def shut_down(self) -> None:
        actor = self._actor()
        try:
            if not ray.get(actor.close.remote(), timeout=_CLOSING_SECONDS):
                raise _not_detached()
        except RayError:  # It hangs or has just gone. Ray ends a dead actor's replicas itself.
            pass
        ray.kill(actor)

    def _actor(self) -> Actor:
        if not self.listing_name.partition("/")[0].endswith(f".{PROTOCOL}"):
            raise PoolError("the pool runs another release of samplepool; install the same one")
        if not ray.is_initialized():  # Any other call would quietly start a new Ray.
            raise PoolError(OUT_OF_REACH)
        try:
            return ray.get_actor(self.listing_name, NAMESPACE)
        except ValueError:
            raise PoolError(OUT_OF_REACH) from None


class ListingGoneError(PoolError):
    """The actor is dead for good."""


def await_address(listing: Actor, stop: threading.Event, timeout: float | None) -> LinkAddress:
    """See `Locator.find`. It also raises the error with which a pool has failed to start."""
    started = time.monotonic()
    state = f"the pool has not answered for {timeout} s"
    reply = listing.address.remote()
    while ray.is_initialized() and not stop.is_set():
        if timeout is not None and time.monotonic() > started + timeout:
            raise PoolError(state)
        if not ray.wait([reply], timeout=POLL_SECONDS)[0]:
            continue
        try:
            answer: ListingAnswer = ray.get(reply)
        except RayError as error:
            raise ListingGoneError(OUT_OF_REACH) from error
        if isinstance(answer, LinkAddress):
            return answer
        if isinstance(answer, Exception):
            raise answer
        state = answer
        stop.wait(POLL_SECONDS)
        reply = listing.address.remote()
    raise PoolError(OUT_OF_REACH)


def _not_detached() -> InvalidParameterError:
    return InvalidParameterError(
        "pool", "is not detached, so only the process that made it can end it"
    )
