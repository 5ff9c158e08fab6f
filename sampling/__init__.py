"""Samplers as a library of their own: no Ray and no model.

The modules here hold what all devices share: the parameters, the batch, the noise and the reference
sampler. cpu/, cuda/ and xla/ each hold one device's sampler, and do not import each other.
primitives.py defines the terms that they use.
"""

from typing import TYPE_CHECKING

from samplepool._lazy import lazy_names

if TYPE_CHECKING:
    from samplepool.sampling.batch import SamplingBatch, SamplingRequest
    from samplepool.sampling.devices import create_sampler
    from samplepool.sampling.errors import InvalidParameterError
    from samplepool.sampling.params import SamplingParams
    from samplepool.sampling.structured import StructuredOutputsParams

__all__ = [
    "InvalidParameterError",
    "SamplingBatch",
    "SamplingParams",
    "SamplingRequest",
    "StructuredOutputsParams",
    "create_sampler",
]

if not TYPE_CHECKING:
    __getattr__ = lazy_names(
        __name__,
        InvalidParameterError="errors",
        SamplingBatch="batch",
        SamplingParams="params",
        SamplingRequest="batch",
        StructuredOutputsParams="structured",
        create_sampler="devices",
    )
