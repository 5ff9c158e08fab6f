"""The same app as a Ray Serve deployment. Serve does the listening and the draining."""

import logging
import os
from typing import Any

from fastapi import FastAPI
from ray import serve

from samplepool.cluster.errors import PoolError
from samplepool.cluster.pool import client_of, start_pool
from samplepool.cluster.runtime.ray_internals import head_node_resource
from samplepool.cluster.server.admin.actions import Admin
from samplepool.cluster.server.app import make_app
from samplepool.cluster.server.service import Service
from samplepool.cluster.server.settings import API_KEY_VARIABLE, ServerSettings
from samplepool.sampling.errors import InvalidParameterError


class ServerDeployment:
    """The Serve replica that owns the pool. `options` are the pool's, `defaults` its requests'."""

    def __init__(
        self, settings: ServerSettings, options: dict[str, Any], defaults: dict[str, Any]
    ) -> None:
        _log_to_replica_file()
        if not settings.api_key:
            # It is read here, so that it need not be in Serve's configuration. The copy checks it.
            settings = settings.model_copy(update={"api_key": os.environ.get(API_KEY_VARIABLE)})
        self._api_key = settings.api_key
        self._service = Service(settings.name, defaults)
        if settings.enable_admin_routes and not settings.api_key:
            # Serve's proxies may listen on any address, now or later.
            problem = f"needs an api_key, or {API_KEY_VARIABLE}, under Ray Serve"
            raise InvalidParameterError("enable_admin_routes", problem)
        self._admin = Admin(self._service, settings) if settings.enable_admin_routes else None
        self._pool = start_pool(settings.model, options, settings.name)
        self._service.open(client_of(self._pool))

    def __serve_build_asgi_app__(self) -> FastAPI:
        return make_app(self._service, self._api_key, echo_id=False, admin=self._admin)

    def check_health(self) -> None:
        """Serve replaces us when this raises. A pool that is rebuilding a replica is healthy."""
        if failure := self._service.failure:
            raise PoolError(failure)

    def __del__(self) -> None:
        if hasattr(self, "_pool"):
            self._pool.close()
            if self._admin:
                self._admin.close()


def _log_to_replica_file() -> None:
    logger = logging.getLogger("samplepool")
    logger.handlers = list(logging.getLogger("ray.serve").handlers)
    logger.propagate = False
    logger.setLevel(logging.INFO)


def application(
    settings: ServerSettings, options: dict[str, Any], defaults: dict[str, Any]
) -> serve.Application:
    deployment = serve.deployment(
        serve.ingress()(ServerDeployment),
        name="samplepool",
        # Requests survive the loss of any node but this process's own. So it runs on the head,
        # whose loss ends the cluster anyway.
        ray_actor_options={"num_cpus": 0, "resources": {head_node_resource(): 0.001}},
        max_ongoing_requests=2**20,  # The pool has its own queue, and answers 429 when it is full.
        graceful_shutdown_timeout_s=settings.drain_timeout,
    )
    bound: serve.Application = deployment.bind(settings, options, defaults)
    return bound
