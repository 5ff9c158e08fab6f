"""A pool's options. The command line's flags and its YAML keys are made from these."""

import datetime
import re
import reprlib
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.validation import NAMED, Integer, Options, Real, at_most, unknown_name
from samplepool.workers.registry import (
    backend_names,
    canonical_name,
    matching_backends,
    narrowing_backend,
)

MAX_REPLICAS = 1024
MAX_GROUPS = 16
MAX_LORAS = 256
MAX_LABEL_LENGTH = 200

_CHOICES = {
    "device": ("auto", "cpu", "cuda", "tpu"),
    "backend": ("auto", *backend_names()),
    "dtype": ("auto", "float32", "bfloat16", "float16"),
    "compute_dtype": ("auto", "float32", "bfloat16"),
    "kv_cache_dtype": ("auto", "float32", "bfloat16"),
    "quantization": ("int8", "int4"),
    "generation_config": ("auto", "none"),
    "lifetime": ("detached",),
}
_RAYS_OWN_RESOURCES = frozenset(["CPU", "memory", "object_store_memory", "bundle"])
# What may differ between the groups of one pool.
_GROUP_OPTIONS = (
    "device",
    "backend",
    "dtype",
    "compute_dtype",
    "kv_cache_dtype",
    "quantization",
    "data_parallel_size",
    "min_replicas",
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "devices_per_shard",
    "cpus_per_shard",
    "gpus_per_shard",
    "resources_per_shard",
    "placement_group",
    "placement_group_bundles",
    "max_num_seqs",
    "max_num_batched_tokens",
    "kv_cache_tokens",
    "gpu_memory_utilization",
)
_KEYS_OF_ONE_METHOD = {
    "model": "draft_model",
    "revision": "draft_model",
    "quantization": "draft_model",
    "max_step_tokens": "draft_model",
    "relative_cost": "draft_model",
    "prompt_lookup_min": "ngram",
    "prompt_lookup_max": "ngram",
}


def iso_date(value: object) -> str:
    """A date as YYYY-MM-DD, from that text or a `datetime.date`. Raises ValueError."""
    if isinstance(value, datetime.date) and not isinstance(value, datetime.datetime):
        return value.isoformat()
    if isinstance(value, str) and re.fullmatch(r"\d{4}-\d\d-\d\d", value):
        with suppress(ValueError):
            return datetime.date.fromisoformat(value).isoformat()
    raise ValueError("should be a date as YYYY-MM-DD, with no time")


def check_label(field: str, label: object) -> None:
    """A version or an adapter's name. It appears in results, logs and metrics."""
    if not (isinstance(label, str) and 0 < len(label) <= MAX_LABEL_LENGTH and label.isprintable()):
        problem = f"should be printable text of 1 to {MAX_LABEL_LENGTH} characters"
        raise InvalidParameterError(field, f"{problem}, got {reprlib.repr(label)}")


def _path_as_text(value: object) -> object:
    return str(value) if isinstance(value, Path) else value


class SpeculativeConfig(Options):
    """Where drafts come from: a lookup in the row's own tokens, or a smaller model."""

    method: Literal["ngram", "draft_model"] = "ngram"
    num_speculative_tokens: Integer = Field(8, ge=1, le=64)
    prompt_lookup_min: Integer = Field(3, ge=1, le=64)
    prompt_lookup_max: Integer = Field(5, ge=1, le=64)
    model: Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)] | None = None
    revision: str | None = None
    quantization: Literal["int8", "int4"] | None = None
    max_step_tokens: Integer | None = Field(None, ge=2, le=65_536)
    relative_cost: Real | None = Field(None, ge=0, le=1)

    @model_validator(mode="before")
    @classmethod
    def _infer_method(cls, values: Any) -> Any:
        """As in vLLM, a model needs no method beside it."""
        if isinstance(values, dict) and values.get("model") is not None:
            return {"method": "draft_model", **values}
        return values

    @model_validator(mode="before")
    @classmethod
    def _widen_defaults(cls, values: Any) -> Any:
        """A bound that is given alone never clashes with the other one's default."""
        if not isinstance(values, dict):
            return values
        least = values.get("prompt_lookup_min")
        most = values.get("prompt_lookup_max")
        if least is None and isinstance(most, int) and most >= 1:
            least = min(most, cls.model_fields["prompt_lookup_min"].default)
            return {**values, "prompt_lookup_min": least}
        if most is None and isinstance(least, int):
            most = max(least, cls.model_fields["prompt_lookup_max"].default)
            return {**values, "prompt_lookup_max": most}
        return values

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.prompt_lookup_min > self.prompt_lookup_max:
            raise InvalidParameterError("prompt_lookup_min", "is more than prompt_lookup_max")
        return self

    @model_validator(mode="after")
    def _check_keys_of_method(self) -> Self:
        if self.method == "draft_model" and self.model is None:
            raise InvalidParameterError("model", "is needed for the method draft_model")
        for key, method in _KEYS_OF_ONE_METHOD.items():
            if method != self.method and getattr(self, key) != type(self).model_fields[key].default:
                raise InvalidParameterError(key, f"applies only to the method {method}")
        return self


class PoolConfig(Options):
    """Raises InvalidParameterError, which names the option, for any that cannot work."""

    tensor_parallel_size: Integer = Field(1, ge=1, description="Devices that split each layer.")
    pipeline_parallel_size: Integer = Field(
        1, ge=1, description="Stages that divide the layers, and may be on different nodes."
    )
    data_parallel_size: Integer = Field(
        1, ge=1, le=MAX_REPLICAS, description="Replicas: copies of the model."
    )
    min_replicas: Integer | None = Field(
        None, ge=1, description="Start as soon as this many are ready; by default all."
    )
    max_replicas: Integer | None = Field(
        None, ge=1, le=MAX_REPLICAS, description="Scale between min_replicas and this, by the load."
    )
    scale_up_delay: Real = Field(
        5, gt=0, le=1e6, description="Seconds that a request waits before replicas are added."
    )
    scale_down_delay: Real = Field(
        300, gt=0, le=1e6, description="Seconds of light load before replicas are removed."
    )
    lifetime: str | None = Field(
        None, description="detached: the pool outlives this process, until it is shut down."
    )
    device: str = Field("auto", description="cpu, cuda or tpu; auto takes what the cluster has.")
    backend: str = Field(
        "auto", description=f"{', '.join(backend_names())}; auto takes the first that fits."
    )
    dtype: str = Field(
        "auto", description="float32, bfloat16 or float16; auto is float32 on a CPU, else bfloat16."
    )
    compute_dtype: str = Field(
        "auto", description="On CPUs, bfloat16 rounds the inputs of products; auto is float32."
    )
    kv_cache_dtype: str = Field(
        "auto", description="On CPUs, bfloat16 halves the KV cache; auto follows dtype."
    )
    quantization: str | None = Field(
        None, description="On CPUs, int8 or int4: quantize the weights as they load."
    )
    replica_groups: Annotated[tuple[dict[str, Any], ...], at_most(MAX_GROUPS)] | None = Field(
        None, description="Replicas on different devices: for each group, the options that differ."
    )
    address: str | None = Field(None, description="The Ray cluster to join; else a local one.")
    seed: Integer | None = Field(
        None, ge=-(2**63), lt=2**64, description="Derives the seeds of requests that have none."
    )
    max_model_len: Integer | None = Field(
        None, ge=2, description="The most tokens of prompt plus output; by default the model's."
    )
    max_num_seqs: Integer = Field(256, ge=1, le=4096, description="The most rows in a step.")
    max_num_batched_tokens: Integer = Field(
        512, ge=1, le=65_536, description="The most tokens in a step; on GPUs by default 4096."
    )
    kv_cache_tokens: Integer | None = Field(
        None, ge=1, description="The KV cache's size; by default it follows free memory."
    )
    gpu_memory_utilization: Real = Field(
        0.9, gt=0, le=1, description="The share of a GPU's or TPU's memory to fill."
    )
    enable_prefix_caching: bool = Field(True, description="Reuse the KV blocks of shared prefixes.")
    tokenizer: str | None = Field(None, description="A hub name or folder; by default the model's.")
    revision: str | None = Field(None, description="The model's branch, tag or commit on the hub.")
    generation_config: str = Field(
        "auto", description="auto takes defaults from generation_config.json; none does not."
    )
    chat_date: Annotated[str, BeforeValidator(iso_date)] | None = Field(
        None, description="The date that a chat template sees, as YYYY-MM-DD; by default today's."
    )
    chat_template: Annotated[str, BeforeValidator(_path_as_text)] | None = Field(
        None, description="A Jinja file to use in place of the model's chat template."
    )
    tool_call_parser: str | None = Field(
        None, description="The format of tool calls, such as hermes; by default the model's own."
    )
    reasoning_parser: str | None = Field(
        None, description="The format of reasoning, such as qwen3; by default the model's own."
    )
    name: str = Field(
        "default", min_length=1, description="What Pool.connect, status and the metrics call it."
    )
    devices_per_shard: Integer | None = Field(
        None, ge=1, le=64, description="JAX devices that one actor drives; by default a TPU host's."
    )
    cpus_per_shard: Integer | None = Field(
        None, ge=1, le=1024, description="Each shard's threads, and the CPUs that it reserves."
    )
    gpus_per_shard: Real | None = Field(
        None, ge=0.0001, le=1, description="The share of a GPU that each shard reserves in Ray."
    )
    placement_group: Any = Field(
        None, description="Run in this Ray placement group, such as a trainer's, or its name."
    )
    placement_group_bundles: tuple[Annotated[Integer, Field(ge=0)], ...] | None = Field(
        None, min_length=1, description="A bundle of that group to use; by default all."
    )
    resources_per_shard: dict[str, Annotated[Real, Field(gt=0)]] | None = Field(
        None, description="Other Ray resources that each shard reserves, beside its device."
    )
    max_queued_requests: Integer = Field(
        16_384, ge=1, description="Choices that may wait for a replica before a stream is refused."
    )
    max_request_retries: Integer = Field(
        3, ge=0, description="Crashes at one place of its output that a request survives."
    )
    max_restarts: Integer = Field(
        5, ge=0, description="Failed starts in a row that a replica survives; 0 never restarts one."
    )
    heartbeat_timeout: Real = Field(
        15, ge=1, le=1e6, description="Seconds after which a worker that answers no ping is lost."
    )
    max_steps_in_flight: Integer = Field(
        2, ge=1, le=8, description="Steps sent to the shards before the first has returned."
    )
    placement_timeout: Real = Field(60, gt=0, le=1e6, description="Seconds to wait for room.")
    load_timeout: Real = Field(
        3600, gt=0, le=1e6, description="Seconds after which a replica's start counts as hung."
    )
    step_timeout: Real = Field(
        600, gt=0, le=1e6, description="Seconds after which a step counts as hung."
    )
    check_recompilation: bool = Field(
        False, description="Fail the pool if anything is compiled after warm-up."
    )
    metrics_port: Integer | None = Field(
        None, ge=0, le=65_535, description="Serve Prometheus metrics here; 0 picks a free port."
    )
    metrics_host: str = Field("127.0.0.1", description="The address that the metrics listen on.")
    speculative_config: Annotated[SpeculativeConfig, NAMED] | None = Field(
        None, description="Turns on speculation: {} for prompt lookup, or with a draft model."
    )
    max_loras: Integer | None = Field(
        None, ge=0, le=MAX_LORAS, description="Adapters at once; by default those of lora_modules."
    )
    max_lora_rank: Integer = Field(16, ge=1, le=512, description="The highest rank of an adapter.")
    lora_modules: dict[str, str | Path] | None = Field(
        None, description="An adapter to load at the start, as NAME=PATH."
    )
    logits_processors: dict[str, Any] | None = Field(
        None, description="A logits processor for requests to name, as NAME=MODULE:FUNCTION."
    )
    observers: dict[str, Any] | None = Field(
        None, description="An observer for requests to name, as NAME=MODULE:FUNCTION."
    )

    @property
    def steps_in_flight(self) -> int:
        """Every further stage needs a step of its own to work on."""
        return self.max_steps_in_flight + self.pipeline_parallel_size - 1

    @property
    def fewest_replicas(self) -> int:
        """How many a start waits for, and autoscaling keeps."""
        return self.min_replicas or self.data_parallel_size

    @property
    def adapter_slots(self) -> int:
        return len(self.lora_modules or ()) if self.max_loras is None else self.max_loras

    @property
    def shards(self) -> int:
        """The actors of one stage."""
        return self.tensor_parallel_size // (self.devices_per_shard or 1)

    @property
    def narrowing_option(self) -> str | None:
        """The name of one that is set, among the options for a CPU's arithmetic."""
        names = ("quantization", "compute_dtype", "kv_cache_dtype")
        return next((name for name in names if getattr(self, name) not in ("auto", None)), None)

    def groups(self) -> dict[str, Self]:
        """Each group's options, by its name. That is its number unless it gives one."""
        if self.replica_groups is None:
            return {"0": self}
        groups: dict[str, Self] = {}
        for index, given in enumerate(self.replica_groups):
            own = {key.replace("-", "_"): value for key, value in given.items()}
            try:
                if len(own) < len(given):  # One was spelled both with dashes and without.
                    raise InvalidParameterError("options", "should each be given once")
                name = own.pop("name", str(index))
                config = self._with_group_options(own)
                if not isinstance(name, str) or not name or name in groups:
                    raise InvalidParameterError("name", "should be text that no other group has")
            except InvalidParameterError as error:
                raise InvalidParameterError("replica_groups", f"group {index}: {error}") from None
            groups[name] = config
        return groups

    def _with_group_options(self, own: dict[str, Any]) -> Self:
        for key in own.keys() - set(_GROUP_OPTIONS):
            if key in type(self).model_fields:
                raise InvalidParameterError(key, "is the whole pool's, and cannot differ by group")
            raise unknown_name(key, (*_GROUP_OPTIONS, "name"))
        return self.model_copy(update={**own, "replica_groups": None})

    def _check_draft_model(self) -> None:
        if not (self.speculative_config and self.speculative_config.model):
            return
        if self.pipeline_parallel_size > 1:
            problem = "a draft model cannot run with pipeline_parallel_size above 1"
            raise InvalidParameterError("speculative_config", problem)
        per_shard = self.devices_per_shard or 1
        backends = matching_backends(self.backend, self.device, devices_per_shard=per_shard)
        if not any(backend.runs_draft_models for backend in backends):
            problem = f"backend {backends[0].name} on device {self.device} runs no draft model"
            advice = "use backend native on cpu, or the method ngram"
            raise InvalidParameterError("speculative_config", f"{problem}; {advice}")

    def _check_replica_counts(self) -> None:
        if (self.min_replicas or 0) > self.data_parallel_size:
            raise InvalidParameterError("min_replicas", "is more than data_parallel_size")
        if self.max_replicas and self.max_replicas < self.data_parallel_size:
            larger = "min_replicas" if self.max_replicas < (self.min_replicas or 0) else None
            raise InvalidParameterError(
                "max_replicas", f"is less than {larger or 'data_parallel_size'}"
            )

    @model_validator(mode="before")
    @classmethod
    def _start_with_the_fewest(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("max_replicas") and values.get("min_replicas"):
            return {
                **values,
                "data_parallel_size": values.get("data_parallel_size", values["min_replicas"]),
            }
        return values

    @field_validator("backend")
    @classmethod
    def _resolve_alias(cls, name: str) -> str:
        return canonical_name(name)

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in (*choices, None):
                problem = f"{value[:100]!r} is unknown; choose {' or '.join(choices)}"
                raise InvalidParameterError(name, problem)
        for name in self.lora_modules or ():
            check_label("lora_modules", name)
        if len(self.lora_modules or ()) > min(self.adapter_slots, MAX_LORAS):
            raise InvalidParameterError("max_loras", "is less than the number of lora_modules")
        if self.replica_groups is not None:  # The other options are only the groups' defaults.
            if self.max_replicas:
                problem = "cannot go with replica_groups; use Pool.scale with a group"
                raise InvalidParameterError("max_replicas", problem)
            if not self.groups():
                raise InvalidParameterError("replica_groups", "should list at least one group")
            return self
        self._check_replica_counts()
        if not _RAYS_OWN_RESOURCES.isdisjoint(self.resources_per_shard or ()):
            problem = "takes GPU, TPU and custom resources; for CPUs use cpus_per_shard"
            raise InvalidParameterError("resources_per_shard", problem)
        if self.gpus_per_shard and "GPU" in (self.resources_per_shard or ()):
            raise InvalidParameterError("gpus_per_shard", "is given in resources_per_shard too")
        if self.placement_group_bundles and self.placement_group is None:
            raise InvalidParameterError("placement_group_bundles", "needs a placement_group")
        per_shard = self.devices_per_shard or 1
        # It raises if no back end can take these together.
        matching_backends(self.backend, self.device, dtype=self.dtype, devices_per_shard=per_shard)
        if option := self.narrowing_option:
            narrowing_backend(option, self.backend, self.device)
        if self.tensor_parallel_size % per_shard:
            raise InvalidParameterError("devices_per_shard", "should divide tensor_parallel_size")
        self._check_draft_model()
        return self
