"""Pack the matrices of layers that run as one, of which some or all may be quantized."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samplepool._integers import ceil_div, round_up
from samplepool.workers.cpu.arena import Arena
from samplepool.workers.cpu.kernels.matrices import dequantization, formats
from samplepool.workers.cpu.kernels.matrices.formats import PANEL, QUAD, SEGMENTED, Segment
from samplepool.workers.cpu.packing import Packed, interleave, pack, pack_codes, pad_rows, stack
from samplepool.workers.weights.quantized import CODE_BITS, Matrix, Quantized, as_floats

_WEIGHT_TYPES = {"fp8": formats.FP8, "fp4": formats.FP4, "int8": formats.INT8, "int4": formats.INT4}

Join = Callable[[Sequence[NDArray[Any]]], NDArray[Any]]


def pack_parts(parts: Sequence[Matrix], gated: bool, arena: Arena) -> Packed:
    """As `pack`, for the parts' rows one after another, or if `gated` in turn.

    A panel that has rows of two different formats is dequantized.
    """
    if not any(isinstance(part, Quantized) for part in parts):
        return pack((interleave if gated else stack)(list(map(as_floats, parts))), arena)
    segments = []
    panels = 0
    for matrix in [_joined(parts, interleave)] if gated else _stacked_segments(parts):
        stop = panels + ceil_div(len(matrix), PANEL)
        segments.append(
            Segment(first_panel=panels, stop_panel=stop, **_pack_segment(matrix, arena))
        )
        panels = stop
    table = arena.keep(np.array(segments, np.int64))
    return Packed(weights=table, weight_type=SEGMENTED, plane_bytes=0, bases=0)


def _format_of(matrix: Matrix) -> Hashable:
    return (matrix.code_type, matrix.group) if isinstance(matrix, Quantized) else None


def _joined(parts: Sequence[Matrix], join: Join) -> Matrix:
    quantized = [part for part in parts if isinstance(part, Quantized)]
    if not quantized or len(set(map(_format_of, parts))) > 1:
        return join(list(map(as_floats, parts)))
    return replace(
        quantized[0],
        codes=join([part.codes for part in quantized]),
        scales=join([part.scales for part in quantized]),
        zero_points=join([part.zero_points for part in quantized]),
    )


def _stacked_segments(parts: Sequence[Matrix]) -> Iterator[Matrix]:
    """The parts' rows, cut before and after each panel in which the format changes."""
    parts = [part for part in parts if len(part)]
    starts = list(accumulate(map(len, parts), initial=0))
    cuts = {0, starts[-1]}
    for (before, after), start in zip(pairwise(parts), starts[1:], strict=False):
        if _format_of(before) != _format_of(after):
            cuts |= {start // PANEL * PANEL, min(round_up(start, PANEL), starts[-1])}
    for first, stop in pairwise(sorted(cuts)):
        pieces = (
            part[max(first - start, 0) : max(stop - start, 0)]
            for part, start in zip(parts, starts, strict=False)
        )
        yield _joined([piece for piece in pieces if len(piece)], stack)


def _pack_segment(matrix: Matrix, arena: Arena) -> dict[str, int]:
    # The kernel changes scales only between quads, and a partial quad needs zeros to fill it.
    if not isinstance(matrix, Quantized) or matrix.group % QUAD or matrix.inputs % QUAD:
        return pack(as_floats(matrix), arena)._asdict()
    weight_type = _WEIGHT_TYPES[matrix.code_type]
    codes = pack_codes(matrix.codes, weight_type, matrix.inputs // QUAD, arena)
    factor = np.float32(dequantization.SCALE_FACTORS[weight_type])
    scale_type, scales = _narrowest(matrix.scales * factor)
    has_zero_points = matrix.zero_points.any()
    return codes._asdict() | {
        "group": matrix.group,
        "groups": scales.shape[1],
        "scale_type": scale_type,
        "scales": arena.keep(_by_panel(scales)),
        "zero_points": arena.keep(_by_panel(matrix.zero_points)) if has_zero_points else 0,
        "middle_code": 2 ** (CODE_BITS[matrix.code_type] - 1),
    }


def _narrowest(scales: NDArray[np.float32]) -> tuple[int, NDArray[Any]]:
    """The scales in the smallest type that holds them all exactly."""
    bits = scales.view(np.uint32)
    used_bits = int(np.bitwise_or.reduce(bits, axis=None))
    if not used_bits & ~(0xFF << dequantization.MANTISSA_BITS):
        exponents = bits >> dequantization.MANTISSA_BITS
        return dequantization.EXPONENT_SCALES, exponents.astype(np.uint8)
    if not used_bits & 0xFFFF:
        return dequantization.BFLOAT16_SCALES, (bits >> 16).astype(np.uint16)
    with np.errstate(over="ignore"):
        halves = scales.astype(np.float16)
    if np.array_equal(halves, scales):
        return dequantization.FLOAT16_SCALES, halves
    return dequantization.FLOAT32_SCALES, scales


def _by_panel(values: NDArray[Any]) -> NDArray[Any]:
    """[outputs, groups] as [panels, groups, 32]."""
    return pad_rows(values, PANEL).reshape(-1, PANEL, values.shape[1]).swapaxes(1, 2)
