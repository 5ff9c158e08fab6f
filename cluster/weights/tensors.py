"""A caller's tensors, from torch, JAX or NumPy, as checked NumPy arrays."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.weights.source import FLOAT_TYPES, TYPES, TensorHeader, numpy_dtype

_STORED_NAMES = {own: stored for stored, own in TYPES.items()}
_VALUES_AT_ONCE = 1 << 17  # They stay in the cache between two passes.


def refusal(name: str, problem: str) -> InvalidParameterError:
    return InvalidParameterError("source", f"{name[:200]!r} {problem}")


def as_array(name: str, tensor: Any) -> NDArray[Any]:
    """It is contiguous, and shares the tensor's memory where it can."""
    torch = sys.modules.get("torch")  # A caller that has such a tensor has imported it.
    if torch and isinstance(tensor, torch.Tensor):
        tensor = _from_torch(name, tensor, torch)
    elif not hasattr(tensor, "__array__"):
        raise refusal(name, f"is a {type(tensor).__name__}, and no tensor of torch, NumPy or JAX")
    try:
        values = np.asarray(tensor)
    except RuntimeError as error:  # JAX, for an array that is deleted or partly on other hosts.
        raise refusal(name, f"cannot be read: {error}") from error
    if values.dtype.name not in _STORED_NAMES:
        raise unusable_dtype(name, values.dtype.name)
    return np.asarray(values, values.dtype.name, order="C")


def header_of(values: NDArray[Any]) -> TensorHeader:
    return TensorHeader(values.shape, _STORED_NAMES[values.dtype.name])


def is_float(values: NDArray[Any]) -> bool:
    return values.dtype.name in FLOAT_TYPES.values()


def unusable_dtype(name: str, dtype: object) -> InvalidParameterError:
    return refusal(name, f"has the dtype {dtype}; use {', '.join(FLOAT_TYPES.values())}")


def require_finite(name: str, values: NDArray[Any], held_as: str = "float32") -> None:
    """They must also stay finite in the narrowest type that a shard holds them as.

    It compares the bits as integers, which is many times faster for 16-bit floats.
    """
    if not is_float(values):
        return
    size = values.itemsize
    with np.errstate(over="ignore"):
        limit = np.nextafter(np.float64(np.finfo(held_as).max), np.inf)
        limits = np.array([limit, -limit]).astype(values.dtype)
    is_rounded_down = int(float(limits[0]) < limit)
    least_positive = limits.view(f"i{size}")[0] + is_rounded_down
    least_negative = limits.view(f"u{size}")[1] + is_rounded_down
    bits = values.reshape(-1).view(f"u{size}")
    for start in range(0, len(bits), _VALUES_AT_ONCE):
        part = bits[start : start + _VALUES_AT_ONCE]
        if part.max() >= least_negative or part.view(f"i{size}").max() >= least_positive:
            raise refusal(name, f"has a NaN or an infinity, or a value too large for {held_as}")


def _from_torch(name: str, tensor: Any, torch: Any) -> NDArray[Any]:
    if hasattr(tensor, "full_tensor"):  # All ranks have to call that, so we cannot.
        raise refusal(name, "is a DTensor, of which this rank has a part; pass its full_tensor()")
    if tensor.is_meta or tensor.layout != torch.strided:
        raise refusal(name, "has no dense values: it is sparse, or on the meta device")
    dtype = str(tensor.dtype).removeprefix("torch.")
    if dtype not in _STORED_NAMES:
        raise unusable_dtype(name, dtype)
    on_host = tensor.detach().cpu()
    if dtype.startswith(("bfloat", "float8")):  # torch does not know NumPy's.
        bits = on_host.view(torch.int16 if dtype == "bfloat16" else torch.int8)
        return np.asarray(bits).view(numpy_dtype(_STORED_NAMES[dtype]))
    return np.asarray(on_host)
