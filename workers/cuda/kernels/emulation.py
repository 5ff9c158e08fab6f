"""What numerics.py does, for Triton's interpreter.

The interpreter multiplies bfloat16 as integers, rounds to it by truncation, and leaves the order
of a product's sums to BLAS. These follow the GPU instead.
"""

from typing import Any

import numpy as np
import triton.language as tl
from ml_dtypes import bfloat16
from numpy.typing import NDArray
from triton.runtime.interpreter import TensorHandle

_STEP = 16  # The products that a tensor core adds to its sum at once.


def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    a = _values(left).astype(np.float64)
    b = _values(right).astype(np.float64)
    sums = _values(total)
    for start in range(0, len(b), _STEP):
        sums = (sums + a[:, start : start + _STEP] @ b[start : start + _STEP]).astype(np.float32)
    return _tensor(sums, tl.float32)


def widen(x: tl.tensor) -> tl.tensor:
    return _tensor(_values(x).astype(np.float32), tl.float32)


def narrow(x: tl.tensor, dtype: tl.dtype) -> tl.tensor:
    if dtype != tl.bfloat16:
        return x.to(dtype)
    return _tensor(_values(x).astype(bfloat16).view(np.uint16), dtype)


def _values(x: tl.tensor) -> NDArray[Any]:
    values: NDArray[Any] = x.handle.data
    return values.view(bfloat16) if x.dtype == tl.bfloat16 else values


def _tensor(values: NDArray[Any], dtype: tl.dtype) -> tl.tensor:
    return tl.tensor(TensorHandle(values, dtype), tl.block_type(dtype, list(values.shape)))
