"""Memory that the kernels know only by its address."""

import mmap
import threading
import weakref
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samplepool._integers import round_up

_CHUNK_BYTES = 64 << 20
_ALIGNMENT = 64  # A cache line.


class _Piece(NamedTuple):
    chunk: mmap.mmap
    start: int
    size: int


class Chunks:
    """Cuts pieces from mappings that are large enough for huge pages. Any thread may use it.

    A mapping goes when its last piece does.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._rest: _Piece | None = None  # What is left of the last chunk.

    def cut(self, size: int) -> _Piece:
        padded = round_up(size, _ALIGNMENT)
        with self._lock:
            if self._rest is None or padded > self._rest.size:
                self._rest = _new_chunk(max(padded, _CHUNK_BYTES))
            chunk, start, left = self._rest
            self._rest = _Piece(chunk, start + padded, left - padded)
        return _Piece(chunk, start, size)


class Arena:
    """Zeroed, cache-aligned memory, which lasts as long as the arena. Arenas may share `chunks`."""

    def __init__(self, chunks: Chunks | None = None) -> None:
        self.used = 0  # Bytes.
        self._chunks = chunks or Chunks()
        self._pieces: list[_Piece] = []
        # Another arena's piece may keep the chunk for much longer.
        weakref.finalize(self, _drop_pages, self._pieces).atexit = False

    def allocate(self, size: int) -> NDArray[np.uint8]:
        self.used += size
        piece = self._chunks.cut(size)
        self._pieces.append(piece)
        return np.frombuffer(piece.chunk, np.uint8, size, piece.start)

    def keep(self, array: NDArray[Any]) -> int:
        """Copy `array` in, and return its address."""
        piece = self.allocate(array.nbytes)
        piece.view(array.dtype).reshape(array.shape)[...] = array
        return int(piece.ctypes.data)

    def drop_pages(self) -> None:
        """Give the memory to the system. The addresses stay valid, and most bytes become 0."""
        _drop_pages(self._pieces)


def _new_chunk(size: int) -> _Piece:
    chunk = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):  # The system has no huge pages.
        chunk.madvise(mmap.MADV_HUGEPAGE)
    return _Piece(chunk, 0, size)


def _drop_pages(pieces: list[_Piece]) -> None:
    for chunk, start, size in pieces:
        first = round_up(start, mmap.PAGESIZE)
        stop = (start + size) // mmap.PAGESIZE * mmap.PAGESIZE
        if first < stop:
            chunk.madvise(mmap.MADV_DONTNEED, first, stop - first)
