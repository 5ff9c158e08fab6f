"""Lay weights out for tile.py, in the precision that they were stored in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samplepool.sampling.cpu.simd import LANES
from samplepool.workers.cpu.tile import BFLOAT16, FLOAT16, FLOAT32, PANEL

_WEIGHT_TYPES = {"float32": FLOAT32, "bfloat16": BFLOAT16, "float16": FLOAT16}
_CHUNK_BYTES = 64 << 20


class Arena:
    """Zeroed, cache-aligned memory, cut from chunks so large that NumPy asks for huge pages."""

    def __init__(self) -> None:
        self.used = 0
        self._chunks: list[NDArray[np.uint8]] = []
        self._rest = np.zeros(0, np.uint8)

    def allocate(self, size: int) -> NDArray[np.uint8]:
        self.used += size
        padded = -(-size // 64) * 64
        if padded > len(self._rest):
            chunk = np.zeros(max(padded, _CHUNK_BYTES) + 64, np.uint8)
            self._chunks.append(chunk)
            self._rest = chunk[-chunk.ctypes.data % 64 :]
        piece, self._rest = self._rest[:size], self._rest[padded:]
        return piece

    def keep(self, array: NDArray[Any]) -> int:
        """Copy `array` in, and return its address."""
        piece = self.allocate(array.nbytes)
        piece.view(array.dtype)[:] = array.ravel()
        return int(piece.ctypes.data)


@dataclass(frozen=True)
class Packed:
    address: int
    weight_type: int


def pack(matrix: NDArray[Any], arena: Arena) -> Packed:
    """[outputs, depth] becomes [panels, depth, 32], padded with zeros.

    In bfloat16, columns c and c + 16 share a 32-bit word, so a shift and a mask widen a line.
    """
    weight_type, depth = _WEIGHT_TYPES[matrix.dtype.name], matrix.shape[1]
    words = pad_rows(matrix, PANEL).view(f"u{matrix.itemsize}").reshape(-1, 2, LANES, depth)
    lines = words.transpose((0, 3, 2, 1) if weight_type == BFLOAT16 else (0, 3, 1, 2))
    packed = arena.allocate(words.nbytes)
    packed.view(words.dtype).reshape(lines.shape)[:] = lines
    return Packed(packed.ctypes.data, weight_type)


def stack(parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
    if len(parts) == 1:
        return parts[0]
    alike = len({part.dtype for part in parts}) == 1
    return np.concatenate([part if alike else part.astype(np.float32) for part in parts])


def interleave(parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Sixteen rows of the gate, then sixteen of up, so that one panel yields finished outputs."""
    both = stack([pad_rows(part, LANES) for part in parts])
    return both.reshape(2, -1, LANES, *both.shape[1:]).swapaxes(0, 1).reshape(both.shape)


def pad_rows(array: NDArray[Any], multiple: int) -> NDArray[Any]:
    missing = -len(array) % multiple
    padding = np.zeros((missing, *array.shape[1:]), array.dtype)
    return np.concatenate([array, padding]) if missing else array
