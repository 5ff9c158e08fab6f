"""The matrix kernel, with adapters, bias, activation, gate and residual.

Within a segment, an output is one chain of tensor-core steps over 16 inputs each, in input order.
A tile's size decides only how many chains run side by side.
"""

# mypy: disable-error-code="untyped-decorator"
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from samplepool._integers import ceil_div
from samplepool.workers.cuda.kernels.activations import activate
from samplepool.workers.cuda.kernels.numerics import arrives_last, dot, narrow, widen
from samplepool.workers.cuda.kernels.tiles import Segments, choose_tile
from samplepool.workers.cuda.target import Target
from samplepool.workers.models.ops import Activation

# Gate and up rows alternate in runs of 8, since one thread holds the sums of rows r and r + 8.
GATE_RUN = tl.constexpr(8)
_BAND_TOKENS = tl.constexpr(2048)  # Their inputs stay in the L2 cache while the weights pass.
RANK_STEP = tl.constexpr(16)  # The ranks in one tensor-core step.
NO_SLOT = tl.constexpr(2**30)


class LowRankTerm(NamedTuple):
    """What adds up @ low to the tokens that have an adapter. See lora.py, which makes it."""

    adapters: torch.Tensor  # [tokens] each one's slot, or 0
    ranks: torch.Tensor
    up: torch.Tensor
    low: torch.Tensor  # [tokens, ranks], or for experts [pairs, ranks]


@dataclass(frozen=True, kw_only=True)
class Matrix:
    """A linear layer, or several that are fused. A call picks a tile and launches `multiply`."""

    target: Target
    weights: torch.Tensor  # [rows, depth]
    bias: torch.Tensor | None
    width: int  # Of the result.
    segments: Segments
    activation: Activation | None
    gated: bool
    dtype: torch.dtype  # Of the result.
    arrivals: torch.Tensor  # Zeroed counters for `arrives_last`, one for each processor.

    def __call__(
        self,
        x: torch.Tensor,
        residual: torch.Tensor | None = None,
        low_rank: LowRankTerm | None = None,
    ) -> torch.Tensor:
        target = self.target
        tokens = len(x)
        rows, depth = self.weights.shape
        number, length = self.segments
        tile = choose_tile(target, tokens, rows, number)
        tiles = ceil_div(rows, tile.outputs) * ceil_div(tokens, tile.tokens)
        out = target.empty(tokens, self.width, dtype=self.dtype)
        partials = None
        if tile.parallel:
            partials = target.empty(tiles, number, tile.tokens, tile.outputs, dtype=torch.float32)
        multiply[tiles, number if tile.parallel else 1](
            x,
            self.weights,
            self.bias,
            residual,
            out,
            partials,
            self.arrivals,
            *(low_rank or [None] * len(LowRankTerm._fields)),
            tokens,
            rows,
            self.width,
            depth,
            length,
            x.stride(0),
            0 if residual is None else residual.stride(0),
            MAX_RANK=low_rank.low.shape[1] if low_rank else 0,
            SEGMENTS=number,
            RAGGED=depth % tile.depth != 0,
            ACTIVATION=self.activation,
            GATED=self.gated,
            ROWS=tile.outputs,
            TOKENS=tile.tokens,
            DEPTH=tile.depth,
            num_warps=tile.warps,
            num_stages=tile.stages,
            **target.options,
        )
        return out


@triton.jit(do_not_specialize=["tokens"])
def multiply(
    x: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    adapters: tl.tensor,
    ranks: tl.tensor,
    up_factors: tl.tensor,
    low: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    # Not a constant: Triton would unroll a loop of one round, and start its sum from the bias.
    length: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    MAX_RANK: tl.constexpr,
    SEGMENTS: tl.constexpr,
    RAGGED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One tile of out = activation(x @ weights.T + bias) + residual, gated if GATED.

    The sum over the inputs has SEGMENTS parts, which are added in order. Without `partials` one
    program computes them all. With it, each has a program, and the last to finish adds them up.
    """
    tile = tl.program_id(0)
    band_tiles = _BAND_TOKENS // TOKENS
    per_band = band_tiles * tl.cdiv(rows, ROWS)
    band_start = tile // per_band * band_tiles
    within = tile % per_band
    across = tl.minimum(band_tiles, tl.cdiv(tokens, TOKENS) - band_start)
    first_token = (band_start + within % across) * TOKENS
    token = first_token + tl.arange(0, TOKENS)
    first_row = within // across * ROWS
    row = tl.minimum(first_row + tl.arange(0, ROWS), rows - 1)
    real = (token < tokens)[None, :]
    token = token.to(tl.int64)[None, :]
    left = weights + row.to(tl.int64)[:, None] * depth
    right = x + token * x_stride
    if CHAINED:
        gdc_wait()

    total = tl.full((ROWS, TOKENS), 0, tl.float32)
    if partials is None:
        for segment in range(SEGMENTS):
            total += sum_segment(left, right, real, segment * length, length, depth, RAGGED, DEPTH)
        if CHAINED:
            gdc_launch_dependents()
    else:
        own = sum_segment(
            left, right, real, tl.program_id(1) * length, length, depth, RAGGED, DEPTH
        )
        if CHAINED:
            gdc_launch_dependents()
        cells = tl.arange(0, ROWS)[:, None] + tl.arange(0, TOKENS)[None, :] * ROWS
        cells = partials + tile * (SEGMENTS * ROWS * TOKENS) + cells
        tl.store(cells + tl.program_id(1) * (ROWS * TOKENS), own, real)
        if not arrives_last(arrivals + tile, SEGMENTS):
            return
        # A small tile loads all its parts at once. A large one has no registers for that.
        for segment in range(SEGMENTS if TOKENS <= 64 else tl.num_programs(1)):
            total += tl.load(cells + segment * (ROWS * TOKENS), real, 0, cache_modifier=".cg")

    if adapters is not None:
        line = first_token + tl.arange(0, TOKENS)
        slots = tl.load(adapters + line, line < tokens, 0)
        total = add_low_rank(total, slots, ranks, up_factors, 1, low, line, row, rows, MAX_RANK)
    if bias is not None:
        total += tl.load(bias + row)[:, None]
    if GATED:
        gate, up = split_gate(total)
        result = tl.reshape(activate(gate, ACTIVATION) * up, (ROWS // 2, TOKENS))
        column = first_row // 2 + tl.arange(0, ROWS // 2)[:, None]
    else:
        result = activate(total, ACTIVATION)
        column = first_row + tl.arange(0, ROWS)[:, None]
    inside = real & (column < width)
    if residual is not None:
        result += widen(tl.load(residual + token * residual_stride + column, inside))
    tl.store(out + token * width + column, narrow(result, out.dtype.element_ty), inside)


@triton.jit
def sum_segment(
    left: tl.tensor,
    right: tl.tensor,
    real: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    depth: tl.tensor,
    RAGGED: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """The tile's sums over `length` inputs from `start`, or as many as `depth` leaves.

    RAGGED says that `depth` is no multiple of DEPTH, so that the last loads need a mask.
    """
    total = tl.full((left.shape[0], right.shape[1]), 0, tl.float32)
    inputs = start + tl.arange(0, DEPTH)
    left = left + inputs[None, :]
    right = right + inputs[:, None]
    for done in range(0, tl.minimum(length, depth - start), DEPTH):
        if RAGGED:
            inside = inputs < depth - done
            weights = tl.load(left, inside[None, :], 0.0)
            x = tl.load(right, real & inside[:, None], 0.0)
        else:
            weights = tl.load(left)
            x = tl.load(right, real, 0.0)
        total = dot(weights, x, total)
        left = left + DEPTH
        right = right + DEPTH
    return total


@triton.jit
def next_slot(slots: tl.tensor, after: tl.tensor) -> tl.tensor:
    """The lowest of `slots` above `after`, or NO_SLOT."""
    return tl.min(tl.where(slots > after, slots, NO_SLOT), 0)


@triton.jit
def split_gate(total: tl.tensor) -> tl.tuple:
    """The gate's sums and the up projection's, each [runs, GATE_RUN, tokens]."""
    runs = tl.reshape(total, (total.shape[0] // (2 * GATE_RUN), 2, GATE_RUN, total.shape[1]))
    return tl.split(tl.permute(runs, (0, 2, 3, 1)))


@triton.jit
def add_low_rank(
    total: tl.tensor,
    slots: tl.tensor,
    ranks: tl.tensor,
    up: tl.tensor,
    matrices: tl.tensor,  # How many each slot has in `up`.
    low: tl.tensor,
    line: tl.tensor,  # Where in `low` each of the tile's columns is.
    row: tl.tensor,
    rows: tl.tensor,
    MAX_RANK: tl.constexpr,
) -> tl.tensor:
    """Each chain goes on over its adapter's ranks. In other adapters' steps it gains exactly 0."""
    rank = tl.arange(0, RANK_STEP)
    slot = next_slot(slots, 0)
    while slot != NO_SLOT:
        left = up + (slot - 1).to(tl.int64) * matrices * MAX_RANK * rows
        for done in range(0, tl.load(ranks + slot - 1), RANK_STEP):
            factors = tl.load(left + (done * rows + row[:, None] * RANK_STEP + rank[None, :]))
            cells = line[None, :] * MAX_RANK + done + rank[:, None]
            total = dot(factors, tl.load(low + cells, (slots == slot)[None, :], 0.0), total)
        slot = next_slot(slots, slot)
    return total
