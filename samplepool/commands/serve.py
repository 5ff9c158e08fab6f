"""samplepool serve"""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from samplepool.cluster.server.settings import (
    API_KEY_VARIABLE,
    DRAIN_SECONDS,
    TRANSFER_TIMEOUT_SECONDS,
    ServerSettings,
)
from samplepool.commands.common import ConfigFile, open_client
from samplepool.flags import split_options, with_option_flags
from samplepool.sampling.errors import InvalidParameterError

if TYPE_CHECKING:
    from samplepool.cluster.client import PoolClient


@with_option_flags
def serve(
    model: Annotated[str | None, typer.Argument(help="A hub name or a folder.")] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65_535, help="0 picks a free port.")] = 8000,
    served_model_name: Annotated[
        str | None, typer.Option(help="What clients call the model; by default MODEL.")
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(help=f"The key that clients must send; else {API_KEY_VARIABLE}.")
    ] = None,
    api_keys_file: Annotated[
        str | None, typer.Option(help="A YAML list of keys with their tenants. It may change.")
    ] = None,
    otlp_traces_endpoint: Annotated[
        str | None, typer.Option(help="Send OpenTelemetry spans here, such as localhost:4317.")
    ] = None,
    api_server_count: Annotated[
        int, typer.Option(help="Front ends: processes that answer on the one port.")
    ] = 1,
    attach: Annotated[
        str | None, typer.Option(help="Serve the running pool of this name, in place of MODEL.")
    ] = None,
    drain_timeout: Annotated[
        float, typer.Option(help="Seconds that requests get to finish after SIGTERM or Ctrl-C.")
    ] = DRAIN_SECONDS,
    enable_admin_routes: Annotated[
        bool,
        typer.Option("--enable-admin-routes", help="Let clients pause, and change the weights."),
    ] = False,
    allowed_weights_dir: Annotated[
        list[str] | None,
        typer.Option(help="A folder that admin routes may read. Repeat it for more."),
    ] = None,
    weight_transfer_timeout: Annotated[
        float, typer.Option(help="Seconds to wait for a trainer at each step of a transfer.")
    ] = TRANSFER_TIMEOUT_SECONDS,
    config: ConfigFile = None,
    seed: Annotated[
        int | None, typer.Option(help="Derives the seeds of requests that have none.")
    ] = None,
    **flags: Any,
) -> None:
    """Serve OpenAI's API. Sampling flags apply where a request leaves the field out."""
    options, sampling = split_options(config, {**flags, "seed": seed}, seed_of="pool")
    _check_source(model, attach, options)
    settings = ServerSettings(
        model=model or attach or "",
        served_model_name=served_model_name,
        api_key=os.environ.get(API_KEY_VARIABLE) if api_key is None else api_key,
        api_keys_file=api_keys_file,
        otlp_traces_endpoint=otlp_traces_endpoint,
        api_server_count=api_server_count,
        drain_timeout=drain_timeout,
        enable_admin_routes=enable_admin_routes,
        allowed_weights_dir=tuple(allowed_weights_dir or ()),
        weight_transfer_timeout=weight_transfer_timeout,
    )
    settings.check_adapters(options.get("lora_modules"))
    if attach is None:
        _serve(
            settings,
            sampling,
            host,
            port,
            partial(open_client, settings.model, options, settings.name),
        )
        return
    from samplepool.cluster.pool import Pool, client_of

    with Pool.connect(attach, address=options.get("address")) as pool:
        client = client_of(pool)
        name = served_model_name or client.info.served_name
        settings = settings.model_copy(update={"model": pool.model, "served_model_name": name})
        _serve(settings, sampling, host, port, lambda: nullcontext(client))


def _check_source(model: str | None, attach: str | None, options: dict[str, Any]) -> None:
    if (model is None) == (attach is None):
        raise InvalidParameterError("model", "give either MODEL or --attach NAME")
    if attach is not None and (of_pool := sorted(options.keys() - {"address"})):
        raise InvalidParameterError(
            of_pool[0], "is the running pool's, and cannot go with --attach"
        )


def _serve(
    settings: ServerSettings,
    defaults: dict[str, Any],
    host: str,
    port: int,
    open_pool: Callable[[], AbstractContextManager["PoolClient"]],
) -> None:
    from samplepool.cluster.server import runner
    from samplepool.cluster.server.app import build_server
    from samplepool.cluster.server.front_ends import FrontEnds, FrontEndSpec

    runner.start_logging()
    with ExitStack() as cleanup:
        service, app = build_server(settings, defaults, cleanup)
        listener = cleanup.enter_context(runner.listen(host, port))
        if not (settings.has_keys or runner.is_loopback(listener)):
            if settings.enable_admin_routes:
                problem = f"needs --api-key or --api-keys-file, since {host!r} is not loopback"
                raise InvalidParameterError("enable_admin_routes", problem)
            runner.logger.warning("Anyone who can reach %s may use the model; see --api-key", host)
        url = runner.url_of(listener)
        runner.logger.info("Listening at %s; requests get 503 until the model has loaded", url)
        # HTTP starts first and ends last, so that probes are answered and cut streams are told why.
        if settings.api_server_count == 1:
            cleanup.enter_context(runner.serving_http(app, listener))
            service.open(cleanup.enter_context(open_pool()))
            runner.serve_until_stopped(service, url, settings.drain_timeout)
            return
        spec = FrontEndSpec(
            settings=settings, defaults=defaults, host=host, port=listener.getsockname()[1]
        )
        cleanup.enter_context(runner.hold_for_sharing(listener))
        front_ends = cleanup.enter_context(closing(FrontEnds(spec)))
        front_ends.serve_until_stopped(cleanup.enter_context(open_pool()), url)
