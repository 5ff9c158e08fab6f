"""Lay weights out for kernels/tile.py, with no change to their values."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samplepool._integers import ceil_div
from samplepool.sampling.cpu.simd import LANES
from samplepool.workers.cpu.arena import Arena
from samplepool.workers.cpu.kernels.compaction import choose_bases, compact
from samplepool.workers.cpu.kernels.formats import (
    BFLOAT16,
    COMPACT,
    FLOAT16,
    FLOAT32,
    PANEL,
    PLANES,
    QUAD,
    VECTOR_BYTES,
    VECTORS,
)

_WEIGHT_TYPES = {"float32": FLOAT32, "bfloat16": BFLOAT16, "float16": FLOAT16}
_MOST_RARE = 0.15  # A rare quad is stored twice, so at a quarter COMPACT would save nothing.


class Packed(NamedTuple):
    """Where a packed matrix is. These are the fields of an instruction that reads it."""

    weights: int  # The address of the first plane.
    weight_type: int  # One of `formats.FORMATS`.
    plane_bytes: int
    bases: int  # The address of the panels' least exponents, which only COMPACT uses.
    rare: int = 0  # The address of COMPACT's plain copies of its rare quads.


def pack(matrix: NDArray[Any], arena: Arena) -> Packed:
    """Copy a matrix of [outputs, depth] into the arena, in a format of kernels/formats.py."""
    weight_type = _WEIGHT_TYPES[matrix.dtype.name]
    quads = _quads(matrix)
    bases = np.zeros(len(quads), np.uint32)
    if weight_type == BFLOAT16:
        bases, rare_share = choose_bases(quads)
        weight_type = COMPACT if rare_share < _MOST_RARE else BFLOAT16
    count = PLANES[weight_type]
    vectors = math.prod(quads.shape[:2]) * VECTORS[weight_type]
    length = ceil_div(vectors, count) | 1  # An odd length keeps the planes in different cache sets.
    memory = arena.allocate(count * length * VECTOR_BYTES)
    planes = memory.view(np.uint32).reshape(count, length, LANES)
    packed = Packed(
        weights=memory.ctypes.data,
        weight_type=weight_type,
        plane_bytes=length * VECTOR_BYTES,
        bases=arena.keep(bases),
    )
    if weight_type == COMPACT:
        is_rare = np.empty(quads.shape[:2], np.bool_)
        compact(quads, bases, planes, is_rare)
        return packed._replace(rare=arena.keep(quads[is_rare]))
    for index, plane in enumerate(planes):
        own_vectors = quads.reshape(-1, LANES)[index::count]
        plane[: len(own_vectors)] = own_vectors
    return packed


def _quads(matrix: NDArray[Any]) -> NDArray[np.uint32]:
    """[panels, quads, vectors, 16] words.

    In bfloat16, outputs c and c + 16 share a word, so a shift and a mask widen a line.
    """
    matrix = pad_rows(matrix, PANEL)
    if missing := -matrix.shape[1] % QUAD:
        # The inputs there are 0, and a product of -0 is the one that changes no sum's bits.
        matrix = np.pad(matrix, [(0, 0), (0, missing)], constant_values=-0.0)
    depth = matrix.shape[1]
    halves = matrix.view(f"u{matrix.itemsize}").reshape(-1, 2, LANES, depth)
    lines = halves.transpose((0, 3, 2, 1) if matrix.dtype.name == "bfloat16" else (0, 3, 1, 2))
    words = np.ascontiguousarray(lines).reshape(len(lines), depth // QUAD, -1).view(np.uint32)
    return words.reshape(*words.shape[:2], -1, LANES)


def stack(parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """One part's rows after another's. Parts of different dtypes are all widened to float32."""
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
