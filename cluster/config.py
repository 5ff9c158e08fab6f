"""A pool's options. The command line's flags and its YAML keys are made from these."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.validation import NAMED, Integer, Options, Real

MAX_REPLICAS = 1024

# For each option, the values that work, then those that are known and do not work yet.
_CHOICES: dict[str, tuple[tuple[object, ...], tuple[object, ...]]] = {
    "device": (("auto", "cpu"), ("cuda", "tpu")),
    "backend": (("auto", "torch"), ("jax", "vllm")),
    "dtype": (("auto", "float32"), ("bfloat16", "float16")),
    "generation_config": (("auto", "none"), ()),
}


class SpeculativeConfig(Options):
    """Prompt lookup: guess that what followed the last few tokens before will follow again."""

    method: Literal["ngram"] = "ngram"
    num_speculative_tokens: Integer = Field(8, ge=1, le=64)
    prompt_lookup_min: Integer = Field(3, ge=1, le=64)
    prompt_lookup_max: Integer = Field(5, ge=1, le=64)

    @model_validator(mode="before")
    @classmethod
    def _widen_defaults(cls, values: Any) -> Any:
        """A bound that is given alone never clashes with the other one's default."""
        if not isinstance(values, dict):
            return values
        least, most = (values.get(f"prompt_lookup_{end}") for end in ("min", "max"))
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


class PoolConfig(Options):
    tensor_parallel_size: Integer = Field(1, ge=1, description="Shards that split each layer.")
    pipeline_parallel_size: Integer = Field(
        1, ge=1, description="Stages that divide the layers, and may be on different nodes."
    )
    data_parallel_size: Integer = Field(
        1, ge=1, le=MAX_REPLICAS, description="Replicas: copies of the model."
    )
    min_replicas: Integer | None = Field(
        None, ge=1, description="Start as soon as this many are ready; by default all."
    )
    device: str = Field("auto", description="auto or cpu.")
    backend: str = Field("auto", description="auto or torch: samplepool's own kernels.")
    dtype: str = Field("auto", description="auto or float32: weights as stored, sums in float32.")
    address: str | None = Field(None, description="The Ray cluster to join; else a local one.")
    seed: Integer | None = Field(
        None, ge=-(2**63), lt=2**64, description="Derives the seeds of requests that have none."
    )
    max_model_len: Integer | None = Field(
        None, ge=2, description="The most tokens of prompt plus output; by default the model's."
    )
    max_num_seqs: Integer = Field(256, ge=1, le=4096, description="The most rows in a step.")
    max_num_batched_tokens: Integer = Field(
        512, ge=1, le=65_536, description="The most tokens in a step."
    )
    kv_cache_tokens: Integer | None = Field(
        None, ge=1, description="The KV cache's size; by default a quarter of free memory."
    )
    gpu_memory_utilization: Real = Field(0.9, gt=0, le=1, description="Has no effect on a CPU.")
    enable_prefix_caching: bool = Field(True, description="Reuse the KV blocks of shared prefixes.")
    tokenizer: str | None = Field(None, description="A hub name or folder; by default the model's.")
    revision: str | None = Field(None, description="The model's branch, tag or commit on the hub.")
    generation_config: str = Field(
        "auto", description="auto takes defaults from generation_config.json; none does not."
    )
    name: str = Field(
        "default", min_length=1, description="What Pool.connect, status and the metrics call it."
    )
    cpus_per_shard: Integer | None = Field(
        None, ge=1, le=1024, description="Each shard's threads, and the CPUs that it reserves."
    )
    resources_per_shard: dict[str, Annotated[Real, Field(gt=0)]] | None = Field(
        None, description="Other Ray resources that each shard reserves, such as GPU or TPU."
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
    step_timeout: Real = Field(
        600, gt=0, le=1e6, description="Seconds after which a step counts as hung."
    )
    metrics_port: Integer | None = Field(
        None, ge=0, le=65_535, description="Serve Prometheus metrics here; 0 picks a free port."
    )
    metrics_host: str = Field("127.0.0.1", description="The address that the metrics listen on.")
    speculative_config: Annotated[SpeculativeConfig, NAMED] | None = Field(
        None, description="Turns on prompt-lookup speculation; {} takes its defaults."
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

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        if (self.min_replicas or 0) > self.data_parallel_size:
            raise InvalidParameterError("min_replicas", "is more than data_parallel_size")
        if {"CPU", "memory", "object_store_memory", "bundle"} & {*(self.resources_per_shard or ())}:
            problem = "takes GPU, TPU and custom resources; for CPUs use cpus_per_shard"
            raise InvalidParameterError("resources_per_shard", problem)
        for name, (working, planned) in _CHOICES.items():
            value = getattr(self, name)
            if value not in working:
                problem = "is not supported yet" if value in planned else "is unknown"
                choices = " or ".join(map(str, working))
                raise InvalidParameterError(name, f"{value!r} {problem}; choose {choices}")
        return self
