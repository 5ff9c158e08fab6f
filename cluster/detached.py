"""A pool in a Ray actor of its own, which outlives the process that made it.

Ray restarts the actor if it dies. The pool then loads its model again, and its front ends send it
their unfinished requests.
"""

import contextlib
import logging
import os
import threading
import time
from dataclasses import dataclass, field
from typing import Any, Self

import ray

from samplepool.cluster.config import PoolConfig
from samplepool.cluster.errors import PoolError
from samplepool.cluster.local_client import LocalClient
from samplepool.cluster.runtime.addresses import cluster_address
from samplepool.cluster.runtime.calls import Actor
from samplepool.cluster.runtime.ray_internals import head_node_resource
from samplepool.cluster.runtime.session import SESSION, while_connected
from samplepool.cluster.sharing.connected_client import ConnectedClient
from samplepool.cluster.sharing.listing import (
    LISTING_OPTIONS,
    OUT_OF_REACH,
    ListedPool,
    ListingAnswer,
    ListingGoneError,
    await_address,
    new_listing_name,
    published_pools,
)
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.transport.links import LinkAddress
from samplepool.workers.weights.hub_access import HubAccess

logger = logging.getLogger("samplepool")

_POLL_SECONDS = 0.25
_RETRY_SECONDS = 10
# For a client that has been given the address to connect, or to hear why not.
_HANDOVER_SECONDS = 3


@dataclass(frozen=True, kw_only=True)
class PoolRecipe:
    """How to start a pool. As a `Locator`, it starts it for whichever client comes first.

    With `linger`, the pool ends when its last client leaves, or that many seconds after the last
    one was lost, which gives Ray time to replace it.
    """

    model: str
    config: PoolConfig
    served_name: str | None
    linger: float | None
    listing_name: str
    folder: str = field(default_factory=os.getcwd)  # Relative paths start here.

    @classmethod
    def of(
        cls, model: str, config: PoolConfig, served_name: str | None, linger: float | None
    ) -> Self:
        return cls(
            model=model,
            config=config,
            served_name=served_name,
            linger=linger,
            listing_name=new_listing_name(config.name),
        )

    def start(self) -> Actor:
        """The actor that there is already, or else a new one."""
        actor_class: Any = ray.remote(DetachedPool)
        return actor_class.options(
            **LISTING_OPTIONS,
            name=self.listing_name,
            get_if_exists=True,
            lifetime="detached",
            # The loss of the head node ends the cluster anyway.
            resources={head_node_resource(): 0.001},
        ).remote(self, HubAccess.of_this_process())

    def find(self, stop: threading.Event, timeout: float | None) -> LinkAddress:
        if not ray.is_initialized():  # Any other call would quietly start a new Ray.
            raise PoolError(OUT_OF_REACH)
        with contextlib.suppress(ListingGoneError):  # It was just ending.
            return await_address(self.start(), stop, timeout)
        return await_address(self.start(), stop, timeout)

    def shut_down(self) -> None:
        ListedPool(self.listing_name).shut_down()

    def connect(self) -> ConnectedClient:
        return ConnectedClient(self, waits_for_start=True)


class DetachedPool:
    """The actor. It is its own `listing.Listing`, and a thread has the pool."""

    def __init__(self, recipe: PoolRecipe, hub: HubAccess) -> None:
        self._recipe = recipe
        self._hub = hub
        self._answer: ListingAnswer = "the pool is starting"
        self._pool: LocalClient | None = None
        self._asked_at = time.monotonic()
        self._is_ending = threading.Event()
        context = ray.get_runtime_context()
        self._is_restart = context.was_current_actor_reconstructed
        self._own_actor = context.current_actor
        logging.basicConfig(format="%(asctime)s %(levelname)s: %(message)s")
        logger.setLevel(logging.INFO)
        threading.Thread(target=self._run, name="samplepool-detached", daemon=True).start()

    def address(self) -> ListingAnswer:
        self._asked_at = time.monotonic()
        return "the pool is closing" if self._is_ending.is_set() else self._answer

    def close(self) -> bool:
        """Whoever calls it kills the actor afterwards."""
        self._is_ending.set()
        if self._pool:
            self._pool.close()
        return True

    def _run(self) -> None:
        with contextlib.suppress(OSError):  # The maker's node may have other folders.
            os.chdir(self._recipe.folder)
        with self._hub.applied():  # Replicas that start later need it too.
            pool = self._start()
            if pool is None:
                time.sleep(_HANDOVER_SECONDS)
            else:
                self._pool = pool
                self._asked_at = time.monotonic()
                self._answer = pool.host.address
                while self._is_wanted(pool):
                    time.sleep(_POLL_SECONDS)
        self.close()
        ray.kill(self._own_actor)

    def _start(self) -> LocalClient | None:
        """A pool that has run before goes on trying, since its clients are waiting."""
        recipe = self._recipe
        if self._is_restart:
            logger.warning("The pool's process was lost. It starts again with its first weights")
        while True:
            try:
                return LocalClient(recipe.model, recipe.config, recipe.served_name, is_listed=False)
            except Exception as error:
                is_expected = isinstance(error, InvalidParameterError | PoolError)
                logger.error("The pool cannot start: %s", error, exc_info=not is_expected)
                if not self._is_restart:
                    self._answer = error if is_expected else PoolError(repr(error))
                    return None
                self._answer = f"the pool is starting again, and its last try failed: {error}"
            time.sleep(_RETRY_SECONDS)

    def _is_wanted(self, pool: LocalClient) -> bool:
        linger = self._recipe.linger
        if linger is None:  # Even one that has failed stays, so that `status` can tell why.
            return True
        if pool.failure:
            time.sleep(_HANDOVER_SECONDS)
            return False
        now = time.monotonic()
        is_awaited = now < max(self._asked_at + _HANDOVER_SECONDS, pool.host.last_lost_at + linger)
        return bool(pool.host.front_ends) or is_awaited


def start_detached(model: str, config: PoolConfig, served_name: str | None) -> ConnectedClient:
    """Returns once the pool is ready. If this is interrupted, the pool does not stay."""
    if SESSION.is_local or not (ray.is_initialized() or cluster_address(config.address)):
        problem = "needs a Ray cluster that outlives this process; give its address, or `auto`"
        raise InvalidParameterError("lifetime", problem)

    def start() -> ListedPool:
        if config.name in published_pools().values():
            problem = f"a pool named {config.name!r} is running; connect to it, or choose another"
            raise InvalidParameterError("name", problem)
        recipe = PoolRecipe.of(model, config, served_name, linger=None)
        actor = recipe.start()
        try:
            await_address(actor, threading.Event(), timeout=None)
        except BaseException:
            while_connected(ray.kill, actor)
            raise
        return ListedPool(recipe.listing_name)

    return ConnectedClient.joining(config.address, start)
