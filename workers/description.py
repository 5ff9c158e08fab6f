"""How a back end describes itself to the pool. registry.py lists the descriptions.

The pool's process reads them, so a description imports its framework only inside its methods.
"""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any, ClassVar

from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.sampler import Sampler
from samplepool.workers.messages import ShardSpec
from samplepool.workers.models import Outline, architecture_for
from samplepool.workers.models.split import Split

CHECKED_SLICES = 3  # `samplepool check` also tries a sampler on a vocabulary cut into this many.


class BackendDescription:
    """All that the pool knows of a back end. The defaults suit one that runs `workers/models/`."""

    name: ClassVar[str]  # What the `backend` option calls it.
    aliases: ClassVar[tuple[str, ...]] = ()
    # Each device that it runs on, and the pip extra that installs it there, if one is needed.
    extras: ClassVar[Mapping[str, str | None]]
    packages: ClassVar[tuple[str, ...]] = ()  # What those extras install.
    shard_module: ClassVar[str]  # It has `load(spec, rank, peers, stage)`, which makes a runner.
    # The names that `samplepool check --device` has for it, and the device that each stands for.
    checked_as: ClassVar[Mapping[str, str]] = {}

    # Of the models in `workers/models/`: the types that it has no kernels for.
    missing_families: ClassVar[tuple[str, ...]] = ()
    runs_quantized: ClassVar[bool] = True

    drives_many_devices: ClassVar[bool] = False  # Whether `devices_per_shard` may exceed 1.
    shares_memory: ClassVar[bool] = False  # Whether shards on one node exchange data that way.
    # Whether it takes `compute_dtype`, `kv_cache_dtype` and `quantization`.
    has_narrow_arithmetic: ClassVar[bool] = False
    has_adapters: ClassVar[bool] = True
    runs_draft_models: ClassVar[bool] = False  # Whether it loads `ShardSpec.draft`.
    reports_experts: ClassVar[bool] = True  # Whether it has `Backend.routed_experts`.
    has_own_models: ClassVar[bool] = False  # If so, `auto` offers it the models that we lack.

    def check_dtype(self, dtype: str) -> None:
        """Raise InvalidParameterError if it cannot compute in `dtype`."""

    def outline(self, model_config: Mapping[str, Any], shards: int, stages: int) -> Outline:
        """The model's sizes. Raises InvalidParameterError if it cannot run it with this split."""
        architecture = architecture_for(model_config)
        model = architecture(model_config, frozenset(), Split(0, shards))
        if architecture.model_type in self.missing_families:
            raise self._lacks(architecture.model_type)
        if is_quantized(model_config) and not self.runs_quantized:
            raise self._lacks(f"a quantized checkpoint of {architecture.model_type}")
        model.stage_layers(0, stages)
        return Outline(
            vocab_size=model.shape.vocab_size,
            max_positions=model.shape.max_positions,
            layers=model.shape.layers,
            short_positions=model.short_positions,
        )

    def install_problem(self, device: str) -> str | None:
        """What is wrong with its installation here, if the pool can tell before a shard starts."""
        return None

    def update_problem(self, model_config: Mapping[str, Any]) -> str | None:
        """Why its shards could not take new weights."""
        return None

    def sleep_problem(self, device: str, model_config: Mapping[str, Any]) -> str | None:
        """Why its shards could not give their memory back, and take it again."""
        return None

    def accelerator_problem(self) -> str | None:
        """Why it cannot use this machine's GPUs or TPUs. It must leave them free for a shard."""
        return None

    def emulates_device(self) -> bool:
        """Whether it has been told to run its accelerator's kernels on the CPU."""
        return False

    def samplers_to_check(self, spec: ShardSpec) -> dict[str, Sampler]:
        """The samplers that `samplepool check` tries, by the names that it shows for them."""
        return {}

    def _lacks(self, model: str) -> InvalidParameterError:
        problem = f"backend {self.name} on {' or '.join(self.extras)} cannot run {model}"
        return InvalidParameterError("model", f"{problem}, which needs backend native on cpu")


def is_quantized(model_config: Mapping[str, Any]) -> bool:
    """A multimodal checkpoint may say so in its text model's part."""
    parts = (model_config, model_config.get("text_config"))
    return any(isinstance(part, Mapping) and part.get("quantization_config") for part in parts)


def missing_package(packages: tuple[str, ...], extra: str) -> str | None:
    """Advice for the first of `packages` that is not installed."""
    for package in packages:
        if not find_spec(package):
            return f"{package} is not installed; from a clone, run pip install '.[{extra}]'"
    return None
