"""Whether a group's back end can run a model, and what `auto` takes if ours cannot.

It reads only config.json, so a model is refused before its weights are downloaded.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from samplepool.cluster.config import PoolConfig
from samplepool.cluster.runtime.ray_internals import count_accelerators
from samplepool.cluster.runtime.session import SESSION
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.description import BackendDescription, is_quantized
from samplepool.workers.models import Outline, architecture_for
from samplepool.workers.models.split import Split
from samplepool.workers.registry import matching_backends, narrowing_backend

# It picks one of the cluster's devices for a group, and is told why some cannot run the model.
DevicePicker = Callable[[PoolConfig, Mapping[str, str]], str]

# With these, `auto` names an option that our kernels refuse, such as a CPU's 16-bit dtype. With any
# other model it turns to vLLM, since programs of earlier releases count on that.
_NEVER_ON_VLLM = ("gpt2", "llama", "mistral", "qwen2", "qwen3")


class BackendChoice(NamedTuple):
    config: PoolConfig  # Its back end stays `auto` if any that runs our models will do.
    outline: Outline
    warnings: tuple[str, ...] = ()

    @property
    def runs_our_model(self) -> bool:
        return not _candidates(self.config)[0].has_own_models


def choose_backend(
    model_config: Mapping[str, Any], config: PoolConfig, pick_device: DevicePicker | None = None
) -> BackendChoice:
    """It settles the device too, if the back end depends on it. With no picker that is the CPU."""
    if option := config.narrowing_option:
        return _choose_narrowing(model_config, config, option)
    if config.device != "auto" or not _differs_by_device(model_config, config):
        return _choose(model_config, config)
    choices = {}
    refusals = {}
    for device in _devices(config):
        try:
            choices[device] = _choose(model_config, config.model_copy(update={"device": device}))
        except InvalidParameterError as refusal:
            refusals[device] = refusal
    problems = {device: refusal.problem for device, refusal in refusals.items()}
    device = pick_device(config, problems) if pick_device and choices else "cpu"
    if device in refusals:
        raise refusals[device]
    return choices[device]


def describe_unapplied_options(model_config: Mapping[str, Any], config: PoolConfig) -> list[str]:
    """A warning for each option in the model's config that the chosen back end does not apply."""
    if _candidates(config)[0].has_own_models:
        return []
    return architecture_for(model_config)(model_config, frozenset(), Split()).config.warnings


def _candidates(config: PoolConfig, device: str | None = None) -> list[BackendDescription]:
    per_shard = config.devices_per_shard or 1
    return matching_backends(config.backend, device or config.device, devices_per_shard=per_shard)


def _devices(config: PoolConfig) -> list[str]:
    return list(dict.fromkeys(own for backend in _candidates(config) for own in backend.extras))


def _differs_by_device(model_config: Mapping[str, Any], config: PoolConfig) -> bool:
    """Whether only some devices' usual back ends can run it."""
    can_run = set()
    for device in _devices(config):
        try:
            _outline(_candidates(config, device)[0], model_config, config)
            can_run.add(True)
        except InvalidParameterError:
            can_run.add(False)
    return len(can_run) > 1


def _choose(model_config: Mapping[str, Any], config: PoolConfig) -> BackendChoice:
    preferred, *others = _candidates(config)
    fallback = next((backend for backend in others if backend.has_own_models), None)
    try:
        return BackendChoice(config, _outline(preferred, model_config, config))
    except InvalidParameterError as error:
        refusal = error
    if fallback is None or (refusal.field != "model" and _is_never_on_vllm(model_config)):
        raise refusal
    choice = _fall_back(fallback, model_config, config, refusal)
    if _has_architecture(model_config):
        warning = (
            f"Using backend {fallback.name}, whose bits depend on the batch: {refusal.problem}"
        )
        return choice._replace(warnings=(warning,))
    return choice


def _choose_narrowing(
    model_config: Mapping[str, Any], config: PoolConfig, option: str
) -> BackendChoice:
    """Only one back end has such options, so there is nothing to fall back on."""
    backend = narrowing_backend(option, config.backend, config.device)
    would_widen = is_quantized(model_config) and not config.quantization
    if would_widen and config.compute_dtype == "bfloat16":
        problem = (
            "bfloat16 would unpack this quantized checkpoint; set quantization too, or neither"
        )
        raise InvalidParameterError("compute_dtype", problem)
    (device,) = backend.extras
    config = config.model_copy(update={"backend": backend.name, "device": device})
    return BackendChoice(config, _outline(backend, model_config, config))


def _outline(
    backend: BackendDescription, model_config: Mapping[str, Any], config: PoolConfig
) -> Outline:
    stages = config.pipeline_parallel_size
    outline = backend.outline(model_config, config.tensor_parallel_size, stages)
    if not _is_never_on_vllm(model_config):  # Otherwise it is checked once the device is known.
        backend.check_dtype(config.dtype)
    return outline


def _has_architecture(model_config: Mapping[str, Any]) -> bool:
    try:
        architecture_for(model_config)
    except InvalidParameterError:
        return False
    return True


def _is_never_on_vllm(model_config: Mapping[str, Any]) -> bool:
    if is_quantized(model_config) or not _has_architecture(model_config):
        return False
    return architecture_for(model_config).model_type in _NEVER_ON_VLLM


def _fall_back(
    backend: BackendDescription,
    model_config: Mapping[str, Any],
    config: PoolConfig,
    ours: InvalidParameterError,
) -> BackendChoice:
    """`ours` is why our own kernels cannot run the model. An error gives that too."""
    try:
        config = config.model_copy(update={"backend": backend.name})
        outline = _outline(backend, model_config, config)
    except InvalidParameterError as refusal:
        problem = f"{ours.problem}. As for backend {backend.name}, {refusal}"
        raise InvalidParameterError(ours.field, problem) from None
    if obstacle := backend.install_problem("cuda" if _may_have_gpus(config) else "cpu"):
        problem = f"{ours.problem}; backend {backend.name} may serve it, but {obstacle}"
        raise InvalidParameterError(ours.field, problem) from None
    return BackendChoice(config, outline)


def _may_have_gpus(config: PoolConfig) -> bool:
    # The head of a cluster often has no GPU while its workers do.
    return config.device != "cpu" and (not SESSION.is_local or count_accelerators("cuda") > 0)
