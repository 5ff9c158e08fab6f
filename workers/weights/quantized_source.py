"""Show a quantized checkpoint under the names and shapes that a float one has."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samplepool._integers import ceil_div
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.models.config import ModelConfig
from samplepool.workers.models.quantization import Scheme, read_quantization
from samplepool.workers.models.weight import Stacked, Weight
from samplepool.workers.weights.quantized import CODE_BITS, Matrix, Quantized, as_floats
from samplepool.workers.weights.quantized_layout import (
    EXPONENT_TYPES,
    QuantizedLayout,
    find_layout,
    float_names,
    quantized_matrices,
)
from samplepool.workers.weights.source import FLOAT_TYPES, TensorHeader, WeightSource

# No trained model comes near it. It leaves a kernel room to move a power of two into the scale.
_SCALE_LIMIT = 2.0**100
_FP8_NAN = 0x7F  # With either sign.

Rows = NDArray[np.int64]  # They ascend, and may repeat.


def as_float_source(config: Mapping[str, Any], stored: WeightSource) -> WeightSource:
    """The checkpoint with this config, as the architectures name it."""
    schemes = read_quantization(ModelConfig(config))
    return QuantizedSource(stored, schemes) if schemes else stored


class QuantizedSource:
    """A `WeightSource` and a `MatrixReader` over the tensors in `stored`.

    Its methods raise InvalidParameterError for a matrix whose tensors are damaged, or do not fit
    the schemes.
    """

    def __init__(self, stored: WeightSource, schemes: Sequence[Scheme]) -> None:
        self._matrices = quantized_matrices(stored.names)
        self._stored = stored
        self._schemes = schemes
        self._layouts: dict[str, QuantizedLayout] = {}
        self.names = float_names(stored.names)
        self.nbytes = stored.nbytes

    def header(self, name: str) -> TensorHeader:
        if name in self._matrices:
            return TensorHeader(self._layout(name).float_shape, "F32")
        header = self._stored.header(name)
        if header.dtype not in FLOAT_TYPES:
            problem = f"{name} is stored as {header.dtype}, and the checkpoint lacks its scales"
            raise InvalidParameterError("model", problem)
        return header

    def read(self, weight: Weight) -> NDArray[Any]:
        return as_floats(self.read_matrix(weight))

    def read_whole(self, name: str) -> NDArray[Any]:
        """Only for a tensor that is not quantized."""
        return self._stored.read_whole(name)

    def read_matrix(self, weight: Weight) -> Matrix:
        if weight.name not in self._matrices:
            return self._stored.read(weight)
        if not weight.rows:
            return np.zeros(weight.read_shape, np.float32)
        layout = self._layout(weight.name)
        columns = range(weight.shape[1]) if weight.columns is None else weight.columns
        rows = np.asarray(weight.stored_rows)
        if weight.transposed == layout.is_transposed:
            return self._read_part(layout, rows, columns, weight.stacked)
        # Its groups run along the outputs, where the kernels have none.
        span = _span(rows)
        part = self._read_part(layout, np.asarray(columns), span, weight.stacked)
        return np.asarray(as_floats(part).T[rows - span.start])

    def _layout(self, name: str) -> QuantizedLayout:
        if name not in self._layouts:
            self._layouts[name] = find_layout(self._stored, name, self._schemes)
        return self._layouts[name]

    def _read_part(
        self, layout: QuantizedLayout, rows: Rows, columns: range, stacked: Stacked | None
    ) -> Matrix:
        """It is dequantized if its columns begin within a word."""
        codes, first = self._read_codes(layout, rows, columns, stacked)
        inputs = columns.stop - first
        block_rows, block_inputs = layout.block
        # A part that begins within a group has smaller groups, of which several share a scale.
        is_one_group = first // block_inputs == (columns.stop - 1) // block_inputs
        group = inputs if is_one_group else math.gcd(first, block_inputs)
        groups = np.arange(first, columns.stop, group) // block_inputs
        scales = self._take(layout.scales, rows // block_rows, stacked)[:, groups]
        matrix = Quantized(
            code_type=layout.scheme.code_type,
            inputs=inputs,
            group=group,
            codes=codes,
            scales=checked_scales(layout.scales, scales, self._stored.header(layout.scales).dtype),
            zero_points=self._read_zero_points(layout, rows // block_rows, stacked)[:, groups],
        )
        return matrix.dequantize()[:, columns.start - first :] if first < columns.start else matrix

    def _read_codes(
        self, layout: QuantizedLayout, rows: Rows, columns: range, stacked: Stacked | None
    ) -> tuple[NDArray[np.uint8], int]:
        """Their bytes, and the column that those begin with."""
        scheme = layout.scheme
        elements = None
        first = 0
        if scheme.code_type != "fp4":  # Its tensor has another axis, and is read in whole rows.
            in_element = 32 // CODE_BITS[scheme.code_type] if scheme.in_words else 1
            elements = range(columns.start // in_element, ceil_div(columns.stop, in_element))
            first = elements.start * in_element
        codes = np.ascontiguousarray(self._take(layout.codes, rows, stacked, elements))
        check_codes(layout.codes, codes)
        stored = codes.view(np.uint8)
        return (stored ^ np.uint8(0x80) if codes.dtype == np.int8 else stored), first

    def _read_zero_points(
        self, layout: QuantizedLayout, rows: Rows, stacked: Stacked | None
    ) -> NDArray[np.int8]:
        name = layout.zero_points
        if name is None:
            return np.zeros((len(rows), layout.grid[1]), np.int8)
        if self._stored.header(name).dtype == "I8":
            return self._take(name, rows, stacked)
        bits = CODE_BITS[layout.scheme.code_type]
        word_rows, places = np.divmod(rows, 32 // bits)
        shifted = self._take(name, word_rows, stacked) >> (places[:, None] * bits)
        return np.asarray((shifted & (2**bits - 1)) - 2 ** (bits - 1), np.int8)

    def _take(
        self, name: str, rows: Rows, stacked: Stacked | None, columns: range | None = None
    ) -> NDArray[Any]:
        """These rows of a tensor, as a matrix. It reads only their span."""
        shape = self._stored.header(name).shape[1 if stacked else 0 :]
        span = _span(rows)
        if shape:
            values = self._stored.read(Weight(name, shape, span, stacked=stacked, columns=columns))
        else:  # One scale for each matrix.
            values = self._stored.read_whole(name).reshape(-1)[stacked.expert if stacked else 0]
        values = np.reshape(values, (len(span), -1))
        is_span = len(rows) == len(span) and bool(np.diff(rows).all())
        return values if is_span else values[rows - span.start]


def _span(rows: Rows) -> range:
    return range(int(rows[0]), int(rows[-1]) + 1)


def check_codes(name: str, codes: NDArray[Any]) -> None:
    if codes.dtype.name != "float8_e4m3fn":
        return
    if codes.view(np.int8).max() == _FP8_NAN or codes.view(np.uint8).max() == 0x80 | _FP8_NAN:
        raise InvalidParameterError("model", f"{name} has a NaN")


def checked_scales(name: str, stored: NDArray[Any], dtype: str) -> NDArray[np.float32]:
    """The scales as float32."""
    with np.errstate(over="ignore"):
        if dtype in EXPONENT_TYPES:
            powers = np.ldexp(np.float32(1), np.arange(-127, 129, dtype=np.int32))
            scales: NDArray[np.float32] = powers[stored.view(np.uint8)]
        else:
            scales = stored.astype(np.float32)
    if not np.abs(scales).max() < _SCALE_LIMIT:
        raise InvalidParameterError("model", f"{name} has a NaN, or a scale of 2**100 or more")
    return scales
