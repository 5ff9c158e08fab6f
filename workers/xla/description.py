"""The `jax` back end: our models as XLA graphs, on TPUs or on XLA's CPU devices."""

from collections.abc import Mapping
from typing import ClassVar

from samplepool.sampling.errors import InvalidParameterError, needing_extra
from samplepool.sampling.sampler import Sampler
from samplepool.workers.description import BackendDescription, missing_package
from samplepool.workers.messages import ShardSpec


class Jax(BackendDescription):
    name = "jax"
    extras: ClassVar[Mapping[str, str | None]] = {"cpu": "jax", "tpu": "tpu"}
    packages = ("jax", "jaxlib")
    shard_module = "samplepool.workers.xla.shard"
    checked_as: ClassVar[Mapping[str, str]] = {"tpu": "tpu", "xla": "cpu"}
    missing_families = ("qwen3_5_text", "qwen3_5_moe_text")
    runs_quantized = False
    drives_many_devices = True

    def check_dtype(self, dtype: str) -> None:
        if dtype == "float16":
            raise InvalidParameterError("dtype", "the jax back end has bfloat16, and no float16")

    def accelerator_problem(self) -> str | None:
        return missing_package(("jax", "libtpu"), extra="tpu")

    def samplers_to_check(self, spec: ShardSpec) -> dict[str, Sampler]:
        on_tpu = spec.device == "tpu"
        with needing_extra("device", "tpu" if on_tpu else "jax", *self.packages):
            from samplepool.sampling.xla.sampler import XlaSampler
            from samplepool.workers.xla.devices import open_mesh

        devices = f"{spec.devices} device{'s' if spec.devices > 1 else ''}"
        return {f"{'tpu' if on_tpu else 'xla'} on {devices}": XlaSampler(open_mesh(spec, None))}
