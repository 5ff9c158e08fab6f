"""Memory that the kernels know only by its address."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from samplepool._integers import round_up

_CHUNK_BYTES = 64 << 20
_ALIGNMENT = 64  # A cache line.


class Arena:
    """Zeroed, cache-aligned memory, cut from chunks so large that NumPy asks for huge pages."""

    def __init__(self) -> None:
        self.used = 0  # Bytes.
        self._chunks: list[NDArray[np.uint8]] = []
        self._spare_chunks: list[NDArray[np.uint8]] = []
        self._rest = np.zeros(0, np.uint8)  # What is left of the last chunk.

    def allocate(self, size: int) -> NDArray[np.uint8]:
        self.used += size
        padded = round_up(size, _ALIGNMENT)
        if padded > len(self._rest):
            chunk = self._take_chunk(max(padded, _CHUNK_BYTES) + _ALIGNMENT)
            self._chunks.append(chunk)
            self._rest = chunk[-chunk.ctypes.data % _ALIGNMENT :]
        piece = self._rest[:size]
        self._rest = self._rest[padded:]
        return piece

    def keep(self, array: NDArray[Any]) -> int:
        """Copy `array` in, and return its address."""
        piece = self.allocate(array.nbytes)
        piece.view(array.dtype)[:] = array.ravel()
        return int(piece.ctypes.data)

    def rewind(self) -> None:
        """Give up every allocation. The next ones reuse that memory, and so are not zeroed."""
        self.used = 0
        self._spare_chunks = self._chunks + self._spare_chunks
        self._chunks = []
        self._rest = np.zeros(0, np.uint8)

    def trim(self) -> None:
        """Free the chunks that have not been reused since `rewind`."""
        self._spare_chunks.clear()

    def _take_chunk(self, size: int) -> NDArray[np.uint8]:
        for index in range(len(self._spare_chunks)):
            if len(self._spare_chunks[index]) == size:
                return self._spare_chunks.pop(index)
        # Free as much as the new chunk takes, so that old and new contents are never both held.
        freed = 0
        while self._spare_chunks and freed < size:
            freed += len(self._spare_chunks.pop(0))
        return np.zeros(size, np.uint8)
