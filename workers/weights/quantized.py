"""A shard's rows of a quantized matrix, in one form for all kinds of checkpoint."""

from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from samplepool.workers.models.quantization import CodeType
from samplepool.workers.models.weight import Weight
from samplepool.workers.weights.source import WeightReader, numpy_dtype

CODE_BITS: dict[CodeType, int] = {"fp8": 8, "fp4": 4, "int8": 8, "int4": 4}
_FP4_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)


@dataclass(frozen=True, kw_only=True)
class Quantized:
    """Each row has its own scales, so any rows can be taken from it or joined to others.

    An integer code is stored with 8 or 128 added. Of two codes in a byte, the first is the low one.
    """

    code_type: CodeType
    inputs: int
    group: int  # This many consecutive inputs share a scale and a zero point.
    codes: NDArray[np.uint8]  # [rows, bytes]
    scales: NDArray[np.float32]  # [rows, groups]
    zero_points: NDArray[np.int8]  # [rows, groups]

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice) -> "Quantized":
        return replace(
            self,
            codes=self.codes[rows],
            scales=self.scales[rows],
            zero_points=self.zero_points[rows],
        )

    def dequantize(self) -> NDArray[np.float32]:
        """The weights, of [rows, inputs]. Only the product rounds. The kernels give these bits."""
        codes = self.codes if CODE_BITS[self.code_type] == 8 else split_nibbles(self.codes)
        values = _code_values(self.code_type)[codes[:, : self.inputs]]
        group_of = np.arange(self.inputs) // self.group
        values -= self.zero_points[:, group_of]
        values *= self.scales[:, group_of]
        return values


Matrix = NDArray[Any] | Quantized


@runtime_checkable
class MatrixReader(Protocol):
    """A `WeightReader` that may have quantized matrices. Its `read` dequantizes those."""

    def read_matrix(self, weight: Weight) -> Matrix: ...


def read_matrix(reader: WeightReader, weight: Weight) -> Matrix:
    """As `reader.read`, but a quantized matrix stays so."""
    return reader.read_matrix(weight) if isinstance(reader, MatrixReader) else reader.read(weight)


def as_floats(matrix: Matrix) -> NDArray[Any]:
    return matrix.dequantize() if isinstance(matrix, Quantized) else matrix


def split_nibbles(pairs: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """[rows, n] bytes as [rows, 2 * n] nibbles."""
    return np.stack([pairs & 0xF, pairs >> 4], -1).reshape(len(pairs), 2 * pairs.shape[1])


def _code_values(code_type: CodeType) -> NDArray[np.float32]:
    if code_type == "fp8":
        return np.arange(256, dtype=np.uint8).view(numpy_dtype("F8_E4M3")).astype(np.float32)
    if code_type == "fp4":
        return np.concatenate([_FP4_MAGNITUDES, -_FP4_MAGNITUDES])
    middle = 2 ** (CODE_BITS[code_type] - 1)
    return np.arange(-middle, middle, dtype=np.float32)
