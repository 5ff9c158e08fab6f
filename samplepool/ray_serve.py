"""The HTTP server as a Ray Serve application."""

from collections.abc import Mapping
from typing import Any

from ray.serve import Application

from samplepool.cluster.server.deployment import application
from samplepool.cluster.server.settings import Settings
from samplepool.flags import check_names, split_values
from samplepool.sampling.errors import InvalidParameterError

__all__ = ["build_app"]


def build_app(args: Mapping[str, Any]) -> Application:
    """`args` has `model`, and any server, pool or sampling option by its YAML name."""
    check_names(args, "args", Settings.model_fields)
    values = {name.replace("-", "_"): value for name, value in args.items()}
    if "model" not in values:
        raise InvalidParameterError("model", "is required: a hub name or a folder")
    own = {name: values.pop(name) for name in Settings.model_fields if name in values}
    return application(Settings(**own), *split_values(values, seed_of="pool"))
