"""Samplers as a library of their own: no Ray and no model."""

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
