"""Lay weights out for kernels/matrices/tile.py, with no change to their values."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samplepool._integers import ceil_div
from samplepool.sampling.cpu.simd import LANES
from samplepool.workers.cpu.arena import Arena
from samplepool.workers.cpu.kernels.matrices.compaction import choose_bases, compact
from samplepool.workers.cpu.kernels.matrices.formats import (
    BFLOAT16,
    COMPACT,
    FLOAT16,
    FLOAT32,
    FP4,
    FP8,
    PANEL,
    PLANES,
    QUAD,
    VECTOR_BYTES,
    VECTORS,
)
from samplepool.workers.cpu.kernels.matrices.transposition import PAIRS, transpose_panels

_WEIGHT_TYPES = {"float32": FLOAT32, "bfloat16": BFLOAT16, "float16": FLOAT16}
_MOST_RARE = 0.15  # A rare quad is stored twice, so at a quarter COMPACT would save nothing.


class Packed(NamedTuple):
    """Where a packed matrix is. These are the fields of an instruction that reads it."""

    weights: int  # The address of the first plane.
    weight_type: int  # A format of kernels/matrices/formats.py.
    plane_bytes: int
    bases: int  # The address of the panels' least exponents, which only COMPACT uses.
    rare: int = 0  # The address of COMPACT's plain copies of its rare quads.


def pack(matrix: NDArray[Any], arena: Arena, in_pairs: bool = False) -> Packed:
    """Copy a matrix of [outputs, depth] into the arena, in the format that suits it."""
    weight_type = _WEIGHT_TYPES[matrix.dtype.name]
    quads = _quads(matrix, in_pairs)
    bases = np.zeros(len(quads), np.uint32)
    if weight_type == BFLOAT16:
        bases, rare_share = choose_bases(quads)
        weight_type = COMPACT if rare_share < _MOST_RARE else BFLOAT16
    planes = _allocate_planes(quads, weight_type, arena)
    packed = Packed(
        weights=planes.ctypes.data,
        weight_type=weight_type,
        plane_bytes=planes[0].nbytes,
        bases=arena.keep(bases),
    )
    if weight_type == COMPACT:
        is_rare = np.empty(quads.shape[:2], np.bool_)
        compact(quads, bases, planes, is_rare)
        return packed._replace(rare=arena.keep(quads[is_rare]))
    _deal(quads, planes)
    return packed


def pack_codes(codes: NDArray[np.uint8], weight_type: int, count: int, arena: Arena) -> Packed:
    """The same for [outputs, bytes] of quantized weights, which make `count` quads."""
    codes = pad_rows(codes, PANEL)
    if missing := -codes.shape[1] % VECTOR_BYTES:
        codes = np.pad(codes, [(0, 0), (0, missing)])
    panels = _transposed(codes, FLOAT16 if weight_type in (FP8, FP4) else BFLOAT16)
    shape = len(panels), -1, VECTORS[weight_type], LANES
    quads = np.ascontiguousarray(panels.reshape(shape)[:, :count])
    planes = _allocate_planes(quads, weight_type, arena)
    _deal(quads, planes)
    return Packed(
        weights=planes.ctypes.data, weight_type=weight_type, plane_bytes=planes[0].nbytes, bases=0
    )


def _allocate_planes(
    quads: NDArray[np.uint32], weight_type: int, arena: Arena
) -> NDArray[np.uint32]:
    count = PLANES[weight_type]
    vectors = math.prod(quads.shape[:2]) * VECTORS[weight_type]
    length = ceil_div(vectors, count) | 1  # An odd length keeps the planes in different cache sets.
    memory = arena.allocate(count * length * VECTOR_BYTES)
    return memory.view(np.uint32).reshape(count, length, LANES)


def _deal(quads: NDArray[np.uint32], planes: NDArray[np.uint32]) -> None:
    for index, plane in enumerate(planes):
        own_vectors = quads.reshape(-1, LANES)[index :: len(planes)]
        plane[: len(own_vectors)] = own_vectors


def _quads(matrix: NDArray[Any], in_pairs: bool) -> NDArray[np.uint32]:
    """[panels, quads, vectors, 16] words.

    In bfloat16, outputs c and c + 16 share a word, so a shift and a mask widen a line.
    With `in_pairs` two inputs do, as kernels/matrices/bfloat16.py describes.
    """
    matrix = pad_rows(matrix, PANEL)
    count = ceil_div(matrix.shape[1], QUAD)
    if missing := -matrix.shape[1] % (VECTOR_BYTES // matrix.itemsize):
        # The inputs there are 0, and a product of -0 is the one that changes no sum's bits.
        matrix = np.pad(matrix, [(0, 0), (0, missing)], constant_values=-0.0)
    weight_type = _WEIGHT_TYPES[matrix.dtype.name]
    panels = _transposed(matrix, PAIRS if in_pairs else weight_type)
    shape = len(panels), matrix.shape[1] // QUAD, VECTORS[weight_type], LANES
    return np.ascontiguousarray(panels.reshape(shape)[:, :count])


def _transposed(matrix: NDArray[Any], weight_type: int) -> NDArray[np.uint32]:
    # A read-only array has another type in Numba, and would be compiled for.
    words = np.require(matrix, requirements=["C", "W"]).view(np.uint32)
    panels = np.empty((len(words) // PANEL, PANEL * words.shape[1]), np.uint32)
    transpose_panels(words, weight_type, panels)
    return panels


def stack(parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """One part's rows after another's."""
    return parts[0] if len(parts) == 1 else np.concatenate(_alike(parts))


def interleave(parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Sixteen rows of the gate, then sixteen of up, so that one panel yields finished outputs."""
    inputs = parts[0].shape[1:]
    runs = [pad_rows(part, LANES).reshape(-1, LANES, *inputs) for part in _alike(parts)]
    return np.stack(runs, 1).reshape(-1, *inputs)


def _alike(parts: Sequence[NDArray[Any]]) -> Sequence[NDArray[Any]]:
    """Parts of different dtypes are all widened to float32."""
    if len({part.dtype for part in parts}) == 1:
        return parts
    return [part.astype(np.float32) for part in parts]


def pad_rows(array: NDArray[Any], multiple: int) -> NDArray[Any]:
    missing = -len(array) % multiple
    padding = np.zeros((missing, *array.shape[1:]), array.dtype)
    return np.concatenate([array, padding]) if missing else array
