"""The HTTP server as a Ray Serve application."""

from collections.abc import Mapping
from typing import Any

from ray.serve import Application

from samplepool.cluster.server.deployment import application
from samplepool.cluster.server.settings import ServerSettings
from samplepool.flags import check_names, split_values
from samplepool.sampling.errors import InvalidParameterError

__all__ = ["build_app"]


def build_app(args: Mapping[str, Any]) -> Application:
    """The application for `serve run` or a RayService. Its pool starts when it is deployed.

    `args` must have `model`, a hub name or a folder. It may have `served_model_name`, `api_key`,
    `api_keys_file`, `api_server_count`, `otlp_traces_endpoint`, `drain_timeout`,
    `enable_admin_routes`, `allowed_weights_dir`, `weight_transfer_timeout`, and any pool or
    sampling option by its YAML name. Sampling options apply where a request leaves the field out.

    Raises InvalidParameterError if `model` is missing, a name is unknown or given twice, or a value
    is not allowed.
    """
    check_names(args, "args", ServerSettings.model_fields)
    values = {name.replace("-", "_"): value for name, value in args.items()}
    if "model" not in values:
        raise InvalidParameterError("model", "is required: a hub name or a folder")
    server_values = {
        name: values.pop(name) for name in ServerSettings.model_fields if name in values
    }
    settings = ServerSettings(**server_values)
    options, sampling = split_values(values, seed_of="pool")
    settings.check_adapters(options.get("lora_modules"))
    return application(settings, options, sampling)
