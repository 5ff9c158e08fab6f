"""The `native` back end on CPUs: our own kernels, compiled by Numba."""

from collections.abc import Mapping
from typing import ClassVar

from samplepool.sampling.devices import create_sampler
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.sampler import Sampler
from samplepool.sampling.split import SplitSampler, even_cuts
from samplepool.workers.description import CHECKED_SLICES, BackendDescription
from samplepool.workers.messages import ShardSpec


class NativeCpu(BackendDescription):
    name = "native"
    aliases = ("torch",)
    extras: ClassVar[Mapping[str, str | None]] = {"cpu": None}
    shard_module = "samplepool.workers.cpu.shard"
    checked_as: ClassVar[Mapping[str, str]] = {"cpu": "cpu"}
    shares_memory = True
    runs_draft_models = True
    has_narrow_arithmetic = True

    def check_dtype(self, dtype: str) -> None:
        if dtype not in ("auto", "float32"):
            problem = f"samplepool's CPU kernels compute in float32, and not in {dtype}"
            raise InvalidParameterError("dtype", f"{problem}; compute_dtype has them use 16 bits")

    def samplers_to_check(self, spec: ShardSpec) -> dict[str, Sampler]:
        from samplepool.sampling.cpu.sampler import CpuSampler

        sliced = SplitSampler(CpuSampler.of_slice, even_cuts(CHECKED_SLICES))
        return {"cpu": create_sampler("cpu"), f"cpu in {CHECKED_SLICES} slices": sliced}
