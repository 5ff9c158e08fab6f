"""Round or quantize matrices as they load, and lay them out for their kernels."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samplepool._integers import ceil_div, round_up
from samplepool.sampling.cpu.simd import LANES
from samplepool.workers.cpu.arena import Arena
from samplepool.workers.cpu.kernels.matrices.bfloat16 import round_in_place
from samplepool.workers.cpu.kernels.matrices.features import AVX512_BF16
from samplepool.workers.cpu.kernels.matrices.formats import PANEL, VECTOR_BYTES
from samplepool.workers.cpu.kernels.matrices.integer_format import GROUP, LINE_PAIRS, count_planes
from samplepool.workers.cpu.kernels.matrices.quantization import QUANTIZER_SCRATCH, quantize_panels
from samplepool.workers.cpu.packing import Packed, interleave, pack, pad_rows, stack
from samplepool.workers.models.weight import Weight
from samplepool.workers.weights.source import WeightReader, numpy_dtype

_PIECE_WEIGHTS = 1 << 20  # Only so many are float32 at a time.
_STAGGER = 17  # Vectors between planes, which keep them in different cache sets.


def pack_rounded(
    source: WeightReader, parts: Sequence[Weight], gated: bool, arena: Arena
) -> Packed:
    """As `pack`, for the parts' rows one after another, or if `gated` in turn."""
    shape = _count_panels(parts, gated) * PANEL, parts[0].read_shape[1]
    matrix = np.empty(shape, numpy_dtype("BF16"))
    for first_row, piece in _pieces(source, parts, gated):
        round_in_place(piece.reshape(-1))
        matrix[first_row : first_row + len(piece)] = piece
    return pack(matrix, arena, in_pairs=AVX512_BF16)


def pack_integers(
    source: WeightReader, parts: Sequence[Weight], gated: bool, bits: int, arena: Arena
) -> dict[str, int]:
    """Likewise, as kernels/matrices/integer_format.py has it. Returns an instruction's fields."""
    groups = ceil_div(parts[0].read_shape[1], GROUP)
    all_groups = _count_panels(parts, gated) * groups
    count = count_planes.py_func(bits)  # type: ignore[attr-defined]
    length = all_groups * LINE_PAIRS + _STAGGER
    memory = arena.allocate((count * length + all_groups) * VECTOR_BYTES)
    vectors = memory.view(np.int32).reshape(-1, LANES)
    planes = vectors[: count * length].reshape(count, length, LANES)
    scales = vectors[count * length :]
    scratch = np.empty(QUANTIZER_SCRATCH, np.float32)
    for first_row, piece in _pieces(source, parts, gated):
        panels = np.zeros((len(piece) // PANEL, groups, 1 + count * LINE_PAIRS, LANES), np.int32)
        quantize_panels(piece, bits, panels, scratch)
        first = first_row // PANEL * groups
        stop = first + len(panels) * groups
        scales[first:stop] = panels[:, :, 0].reshape(-1, LANES)
        codes = panels[:, :, 1:].reshape(-1, count, LANES)
        planes[:, first * LINE_PAIRS : stop * LINE_PAIRS] = codes.swapaxes(0, 1)
    return {"weights": memory.ctypes.data, "plane_bytes": planes[0].nbytes}


def _count_panels(parts: Sequence[Weight], gated: bool) -> int:
    if gated:
        return ceil_div(len(parts[0].rows), LANES)
    return ceil_div(sum(len(part.rows) for part in parts), PANEL)


def _pieces(
    source: WeightReader, parts: Sequence[Weight], gated: bool
) -> Iterator[tuple[int, NDArray[np.float32]]]:
    """The joined matrix as new arrays of whole panels, each with the index of its first row."""
    step = round_up(ceil_div(_PIECE_WEIGHTS, parts[0].read_shape[1]), PANEL)
    starts = list(accumulate((len(part.rows) for part in parts), initial=0))

    def read(part: Weight, first: int, stop: int) -> list[NDArray[Any]]:
        rows = part.rows[max(first, 0) : max(stop, 0)]
        return [source.read(replace(part, rows=rows))] if rows else []

    for first in range(0, _count_panels(parts, gated) * PANEL, step):
        stop = first + step
        if gated:
            joined = interleave([x for part in parts for x in read(part, first // 2, stop // 2)])
        else:
            placed = zip(parts, starts, strict=False)
            joined = stack([x for part, at in placed for x in read(part, first - at, stop - at)])
        yield first, pad_rows(joined, PANEL).astype(np.float32, order="C")
