"""A sampling worker pool for language models: same request, same tokens."""

from pathlib import Path
from typing import TYPE_CHECKING

from samplepool._lazy import lazy_names

# Ray puts the working directory on its workers' path. In a checkout this folder then shadows the
# installed package, and its subpackages lie beside it.
_checkout = Path(__file__).parent.parent
if (_checkout / "pyproject.toml").is_file() and not (Path(__file__).parent / "cluster").is_dir():
    __path__.append(str(_checkout))

if TYPE_CHECKING:
    from samplepool.cluster.errors import PoolBusyError, PoolError
    from samplepool.cluster.outputs import CompletionOutput, RequestOutput
    from samplepool.cluster.pool import Pool
    from samplepool.sampling.errors import InvalidParameterError
    from samplepool.sampling.params import SamplingParams
    from samplepool.sampling.structured import StructuredOutputsParams

__all__ = [
    "CompletionOutput",
    "InvalidParameterError",
    "Pool",
    "PoolBusyError",
    "PoolError",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
]

if not TYPE_CHECKING:
    __getattr__ = lazy_names(
        __name__,
        CompletionOutput="cluster.outputs",
        InvalidParameterError="sampling.errors",
        Pool="cluster.pool",
        PoolBusyError="cluster.errors",
        PoolError="cluster.errors",
        RequestOutput="cluster.outputs",
        SamplingParams="sampling.params",
        StructuredOutputsParams="sampling.structured",
    )
