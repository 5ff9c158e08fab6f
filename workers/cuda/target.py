"""The GPU that kernels are planned for, and the type that they compute in."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import triton

from samplepool.sampling.errors import InvalidParameterError

INTERPRETED: bool = triton.knobs.runtime.interpret
_KERNELS = 1  # Raise it with any change to the kernels' bits.
_DTYPES = {
    "auto": torch.bfloat16,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
}


@dataclass(frozen=True)
class Target:
    device: torch.device
    dtype: torch.dtype
    capability: int  # 90 for sm_90, and 0 under the interpreter.
    processors: int
    shared_bytes: int  # The most that one program may have.
    # Programmatic dependent launch: a kernel starts while the one before it ends, and so must
    # touch no memory before its `gdc_wait`.
    chained: bool = False
    ptxas: str | None = None  # The assembler's version, if it is not the one that Triton brings.

    @property
    def kind(self) -> str:
        """See `ShardInfo.device_kind`. It has Triton's version, whose compiler orders some sums."""
        chip = f"sm{self.capability}" if self.capability else "interpreted"
        dtype = str(self.dtype).removeprefix("torch.")
        compiler = f"triton{triton.__version__}" + (f"-ptxas{self.ptxas}" if self.ptxas else "")
        return f"cuda-{chip}-{dtype}-{compiler}-kernels{_KERNELS}"

    @property
    def options(self) -> dict[str, Any]:
        """For every launch. Left free, the compiler may fuse arithmetic in some tiles only."""
        return {"CHAINED": self.chained, "launch_pdl": self.chained, "enable_fp_fusion": False}

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self.empty(*shape, dtype=dtype).zero_()


def find_target(dtype: str) -> Target:
    """The first visible GPU, or the CPU under Triton's interpreter."""
    if dtype not in _DTYPES:
        raise InvalidParameterError("dtype", f"{dtype!r} is not one of {', '.join(_DTYPES)}")
    if INTERPRETED:
        return Target(
            device=torch.device("cpu"),
            dtype=_DTYPES[dtype],
            capability=0,
            processors=4,
            shared_bytes=227 * 1024,
        )
    if not torch.cuda.is_available():
        problem = f"torch {torch.__version__} finds no GPU; check the driver and torch's CUDA build"
        raise InvalidParameterError("device", problem)
    gpu = torch.cuda.get_device_properties(0)
    capability = 10 * gpu.major + gpu.minor
    if capability < 80:
        problem = f"{gpu.name} has compute capability {capability / 10}; the kernels need 8.0"
        raise InvalidParameterError("device", problem)
    return Target(
        device=torch.device("cuda", 0),
        dtype=_DTYPES[dtype],
        capability=capability,
        processors=gpu.multi_processor_count,
        shared_bytes=triton.runtime.driver.active.utils.get_device_properties(0)["max_shared_mem"],
        chained=capability >= 90 and os.environ.get("SAMPLEPOOL_CUDA_PDL") != "0",
        ptxas=other_ptxas(capability),
    )


def other_ptxas(capability: int) -> str | None:
    """The version of the assembler that a variable such as TRITON_PTXAS_PATH has put in use."""
    from triton.backends.nvidia.compiler import get_ptxas

    ptxas = get_ptxas(capability)
    is_bundled = Path(ptxas.path).resolve().is_relative_to(Path(triton.__file__).resolve().parent)
    return None if is_bundled else str(ptxas.version)
