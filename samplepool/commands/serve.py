"""samplepool serve"""

import logging
import os
from contextlib import closing, nullcontext
from typing import Annotated, Any

import typer

from samplepool.cluster.server.settings import (
    API_KEY_VARIABLE,
    DRAIN_SECONDS,
    TRANSFER_TIMEOUT_SECONDS,
    ServerSettings,
)
from samplepool.commands.common import ConfigFile, Model, open_client
from samplepool.flags import split_options, with_option_flags
from samplepool.sampling.errors import InvalidParameterError


@with_option_flags
def serve(
    model: Model,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65_535, help="0 picks a free port.")] = 8000,
    served_model_name: Annotated[
        str | None, typer.Option(help="What clients call the model; by default MODEL.")
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(help=f"The key that clients must send; else {API_KEY_VARIABLE}.")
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
    settings = ServerSettings(
        model=model,
        served_model_name=served_model_name,
        api_key=os.environ.get(API_KEY_VARIABLE) if api_key is None else api_key,
        drain_timeout=drain_timeout,
        enable_admin_routes=enable_admin_routes,
        allowed_weights_dir=tuple(allowed_weights_dir or ()),
        weight_transfer_timeout=weight_transfer_timeout,
    )
    settings.check_adapters(options.get("lora_modules"))
    from samplepool.cluster.server import runner
    from samplepool.cluster.server.admin.actions import Admin
    from samplepool.cluster.server.app import make_app
    from samplepool.cluster.server.service import Service

    logging.basicConfig(format="%(asctime)s %(levelname)s: %(message)s", force=True)
    runner.logger.setLevel(logging.INFO)
    logging.getLogger("samplepool.advice").setLevel(logging.INFO)
    service = Service(settings.name, sampling)
    admin = Admin(service, settings) if enable_admin_routes else None
    listener = runner.listen(host, port)
    if not (settings.api_key or runner.is_loopback(listener)):
        if admin:
            listener.close()
            problem = f"needs --api-key, since {host!r} is not a loopback address"
            raise InvalidParameterError("enable_admin_routes", problem)
        runner.logger.warning("Anyone who can reach %s may use the model; see --api-key", host)
    url = runner.url_of(listener)
    runner.logger.info("Listening at %s; requests get 503 until the model has loaded", url)
    # HTTP starts first and ends last, so that probes are answered and cut streams are told why.
    with (
        runner.serving_http(make_app(service, settings.api_key, admin=admin), listener),
        closing(admin) if admin else nullcontext(),
        open_client(model, options, settings.name) as pool,
    ):
        service.open(pool)
        runner.serve_until_stopped(service, url, settings.drain_timeout)
