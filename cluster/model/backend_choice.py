"""Whether a group's back end can run a model, and what `auto` takes if ours cannot.

It reads only config.json, so a model is refused before its weights are downloaded.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from samplepool.cluster.config import PoolConfig
from samplepool.cluster.runtime.ray_internals import count_accelerators
from samplepool.cluster.runtime.session import SESSION
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.description import BackendDescription
from samplepool.workers.models import Outline, architecture_for
from samplepool.workers.models.split import Split
from samplepool.workers.registry import matching_backends


class BackendChoice(NamedTuple):
    config: PoolConfig  # Its back end stays `auto` if any that runs our models will do.
    outline: Outline


def choose_backend(model_config: Mapping[str, Any], config: PoolConfig) -> BackendChoice:
    preferred, *others = matching_backends(config.backend, config.device)
    try:
        return BackendChoice(config, _outline(preferred, model_config, config))
    except InvalidParameterError as refusal:
        fallback = next((backend for backend in others if backend.has_own_models), None)
        if refusal.field != "model" or fallback is None:
            raise
        return _fall_back(fallback, model_config, config, refusal.problem)


def describe_unapplied_options(model_config: Mapping[str, Any], config: PoolConfig) -> list[str]:
    """A warning for each option in the model's config that the chosen back end does not apply."""
    if matching_backends(config.backend, config.device)[0].has_own_models:
        return []
    return architecture_for(model_config)(model_config, frozenset(), Split()).config.warnings


def _outline(
    backend: BackendDescription, model_config: Mapping[str, Any], config: PoolConfig
) -> Outline:
    return backend.outline(model_config, config.tensor_parallel_size, config.pipeline_parallel_size)


def _fall_back(
    backend: BackendDescription, model_config: Mapping[str, Any], config: PoolConfig, reason: str
) -> BackendChoice:
    """`reason` is why our own models do not include this one. An error gives it too."""
    try:
        config = config.model_copy(update={"backend": backend.name})
        outline = _outline(backend, model_config, config)
    except InvalidParameterError as refusal:
        problem = f"{reason}. As for backend {backend.name}, {refusal}"
        raise InvalidParameterError("model", problem) from None
    if obstacle := backend.install_problem("cuda" if _may_have_gpus(config) else "cpu"):
        problem = f"{reason}; backend {backend.name} may serve it, but {obstacle}"
        raise InvalidParameterError("model", problem) from None
    return BackendChoice(config, outline)


def _may_have_gpus(config: PoolConfig) -> bool:
    # The head of a cluster often has no GPU while its workers do.
    return config.device != "cpu" and (not SESSION.is_local or count_accelerators("cuda") > 0)
