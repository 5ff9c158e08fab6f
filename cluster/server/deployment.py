"""The same app as a Ray Serve deployment. Serve does the listening and the draining.

Each Serve replica is a front end. They share one pool, which the first of them starts and which
ends when the last has gone.
"""

import logging
import os
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from fastapi import FastAPI
from ray import serve

from samplepool.cluster.config import PoolConfig
from samplepool.cluster.detached import PoolRecipe
from samplepool.cluster.errors import PoolError
from samplepool.cluster.runtime.ray_internals import head_node_resource
from samplepool.cluster.server.app import build_server
from samplepool.cluster.server.settings import API_KEY_VARIABLE, ServerSettings
from samplepool.sampling.errors import InvalidParameterError

_LINGER_SECONDS = 120  # Serve has this long to replace a pool's last front end.


class ServerDeployment:
    """One front end. `defaults` are for its requests."""

    def __init__(
        self, settings: ServerSettings, recipe: PoolRecipe, defaults: dict[str, Any]
    ) -> None:
        _log_to_replica_file()
        if not settings.api_key:
            # It is read here, so that it need not be in Serve's configuration. The copy checks it.
            settings = settings.model_copy(update={"api_key": os.environ.get(API_KEY_VARIABLE)})
        if settings.enable_admin_routes and not settings.has_keys:
            # Serve's proxies may listen on any address, now or later.
            problem = f"needs api_key, api_keys_file or {API_KEY_VARIABLE} under Ray Serve"
            raise InvalidParameterError("enable_admin_routes", problem)
        with ExitStack() as cleanup:
            self._service, self._app = build_server(settings, defaults, cleanup, echo_id=False)
            # The application may have been built on another machine.
            pool = cleanup.enter_context(closing(replace(recipe, folder=os.getcwd()).connect()))
            self._service.open(pool, settings.api_server_count)
            self._cleanup = cleanup.pop_all()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    def check_health(self) -> None:
        """Serve replaces us when this raises. A pool that is rebuilding a replica is healthy."""
        if failure := self._service.failure:
            raise PoolError(failure)

    def __del__(self) -> None:
        if hasattr(self, "_cleanup"):
            self._cleanup.close()


def _log_to_replica_file() -> None:
    logger = logging.getLogger("samplepool")
    logger.handlers = list(logging.getLogger("ray.serve").handlers)
    logger.propagate = False
    logger.setLevel(logging.INFO)


def application(
    settings: ServerSettings, options: dict[str, Any], defaults: dict[str, Any]
) -> serve.Application:
    config = PoolConfig(**options)
    if config.lifetime:
        raise InvalidParameterError("lifetime", "follows the application under Ray Serve")
    recipe = PoolRecipe.of(settings.model, config, settings.name, _LINGER_SECONDS)
    deployment = serve.deployment(
        serve.ingress()(ServerDeployment),
        name="samplepool",
        num_replicas=settings.api_server_count,
        # In a rollout, an old front end and its pool go only once a new one serves.
        max_surge_percent=100,
        # Requests survive the loss of any node but this process's own. So it runs on the head,
        # whose loss ends the cluster anyway.
        ray_actor_options={"num_cpus": 0, "resources": {head_node_resource(): 0.001}},
        max_ongoing_requests=2**20,  # The pool has its own queue, and answers 429 when it is full.
        graceful_shutdown_timeout_s=settings.drain_timeout,
    )
    bound: serve.Application = deployment.bind(settings, recipe, defaults)
    return bound
