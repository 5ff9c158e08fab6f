"""The `native` back end on NVIDIA's GPUs: our own kernels, compiled by Triton."""

import os
import shutil
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from samplepool.sampling.devices import create_sampler
from samplepool.sampling.sampler import Sampler
from samplepool.workers.description import CHECKED_SLICES, BackendDescription, missing_package
from samplepool.workers.messages import ShardSpec


class NativeCuda(BackendDescription):
    name = "native"
    aliases = ("torch",)
    extras: ClassVar[Mapping[str, str | None]] = {"cuda": "cuda"}
    packages = ("torch", "triton")
    shard_module = "samplepool.workers.cuda.shard"
    checked_as: ClassVar[Mapping[str, str]] = {"cuda": "cuda"}
    missing_families = ("deepseek_v3", "qwen3_5_text", "qwen3_5_moe_text")
    runs_quantized = False

    def accelerator_problem(self) -> str | None:
        if problem := missing_package(self.packages, extra="cuda"):
            return problem
        import torch

        if not torch.cuda.is_available():
            return f"torch {torch.__version__} cannot reach them"
        if torch.cuda.get_device_capability() < (8, 0):
            return "they are older than compute capability 8.0"
        return missing_build_tool()

    def emulates_device(self) -> bool:
        return os.environ.get("TRITON_INTERPRET") == "1"

    def samplers_to_check(self, spec: ShardSpec) -> dict[str, Sampler]:
        whole = create_sampler("cuda")  # First, since it says what to install.
        from samplepool.sampling.cuda.sampler import CudaSampler

        sliced = CudaSampler.in_slices(CHECKED_SLICES)
        return {"cuda": whole, f"cuda in {CHECKED_SLICES} slices": sliced}


def missing_build_tool() -> str | None:
    """Triton compiles a C module before it can launch a kernel."""
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler; install gcc"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Triton needs Python's C headers; install python3-dev"
    return None
