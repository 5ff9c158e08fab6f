"""The grouped matrix kernel: one launch multiplies every pair by its own expert's matrix.

routing.py says what a pair is, and lists the tiles. The grid has room for the most tiles that a
step of its size can have, so a CUDA graph serves any routing. Programs without a tile end at once,
and an expert without a pair is never read. As in linear.py, an output is one chain of tensor-core
steps in input order, whatever the tile.
"""

# mypy: disable-error-code="untyped-decorator"
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from samplepool._integers import ceil_div
from samplepool.workers.cuda.kernels.activations import activate, clamped_swiglu
from samplepool.workers.cuda.kernels.linear import (
    NO_SLOT,
    LowRankTerm,
    add_low_rank,
    next_slot,
    split_gate,
    sum_segment,
)
from samplepool.workers.cuda.kernels.lora import Factors
from samplepool.workers.cuda.kernels.numerics import narrow
from samplepool.workers.cuda.kernels.routing import Routes
from samplepool.workers.cuda.target import Target
from samplepool.workers.models.ops import Activation, ClampedSwiglu

_RANKS = 64


@dataclass(frozen=True, kw_only=True)
class ExpertMatrices:
    """One layer of every expert. A call launches `multiply_experts`.

    With an activation it is the gated layer, whose input is [tokens, depth]. Without one, its input
    is [tokens, top_k * depth]. The result is [tokens, top_k * width].
    """

    target: Target
    weights: torch.Tensor  # [experts, rows, depth]
    bias: torch.Tensor | None  # [experts, rows]
    width: int
    activation: Activation | ClampedSwiglu | None

    def __call__(
        self, x: torch.Tensor, routes: Routes, low_rank: LowRankTerm | None = None
    ) -> torch.Tensor:
        tokens, top_k = routes.ids.shape
        experts, rows, depth = self.weights.shape
        tile = routes.tile
        clamp = self.activation if isinstance(self.activation, ClampedSwiglu) else None
        out = self.target.empty(tokens, top_k * self.width)
        multiply_experts[ceil_div(rows, tile.outputs), len(routes.tiles)](
            x,
            self.weights,
            self.bias,
            out,
            routes.members,
            routes.tiles,
            *(low_rank or [None] * len(LowRankTerm._fields)),
            tokens,
            experts,
            rows,
            self.width,
            depth,
            self._stride(x),
            clamp and float(clamp.alpha),
            clamp and float(clamp.limit),
            MAX_RANK=low_rank.low.shape[1] if low_rank else 0,
            TOP_K=top_k,
            RAGGED=depth % tile.depth != 0,
            ACTIVATION=None if clamp else self.activation,
            GATED=self.activation is not None,
            ROWS=tile.outputs,
            PAIRS=tile.tokens,
            DEPTH=tile.depth,
            num_warps=tile.warps,
            num_stages=tile.stages,
            **self.target.options,
        )
        return out

    def project_down(
        self, factors: Factors, x: torch.Tensor, routes: Routes, adapters: torch.Tensor
    ) -> LowRankTerm:
        """low = down @ x for each pair, with the factors of its token's adapter for its expert."""
        tokens, top_k = routes.ids.shape
        _, experts, ranks, depth = factors.down.shape
        tile = routes.tile
        low = self.target.empty(tokens * top_k, ranks)
        project_experts_down[ceil_div(ranks, _RANKS), len(routes.tiles)](
            x,
            factors.down,
            factors.ranks,
            adapters,
            low,
            routes.members,
            routes.tiles,
            tokens,
            experts,
            ranks,
            depth,
            self._stride(x),
            TOP_K=top_k,
            RAGGED=depth % tile.depth != 0,
            GATED=self.activation is not None,
            RANKS=_RANKS,
            PAIRS=tile.tokens,
            DEPTH=tile.depth,
            num_warps=4,
            num_stages=3,
            **self.target.options,
        )
        return LowRankTerm(adapters=adapters, ranks=factors.ranks, up=factors.up, low=low)

    def _stride(self, x: torch.Tensor) -> int:
        """From one token's inputs to the next one's, or from one pair's."""
        return x.stride(0) if self.activation else self.weights.shape[2]


@triton.jit(do_not_specialize=["tokens"])
def multiply_experts(
    x: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    members: tl.tensor,
    tiles: tl.tensor,
    adapters: tl.tensor,
    ranks: tl.tensor,
    up_factors: tl.tensor,
    low: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    x_stride: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    MAX_RANK: tl.constexpr,
    TOP_K: tl.constexpr,
    RAGGED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
    DEPTH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """ROWS of one expert's rows for one tile of its pairs. The grid is [tiles of rows, tiles]."""
    if CHAINED:
        gdc_wait()
    start, count = _own_tile(tiles)
    if count == 0:
        return
    expert, pair, real = _tile_members(members, start, count, tokens, PAIRS)
    first_row = tl.program_id(0) * ROWS
    row = tl.minimum(first_row + tl.arange(0, ROWS), rows - 1)
    left = weights + (expert * rows + row)[:, None] * depth
    right = x + (pair // TOP_K if GATED else pair).to(tl.int64)[None, :] * x_stride
    total = sum_segment(left, right, real[None, :], 0, depth, depth, RAGGED, DEPTH)
    if CHAINED:
        gdc_launch_dependents()

    if adapters is not None:
        slots = tl.load(adapters + pair // TOP_K, real, 0)
        own_up = up_factors + expert * rows * MAX_RANK
        total = add_low_rank(total, slots, ranks, own_up, experts, low, pair, row, rows, MAX_RANK)
    if bias is not None:
        total += tl.load(bias + expert * rows + row)[:, None]
    if GATED:
        gate, up = split_gate(total)
        if limit is None:
            result = activate(gate, ACTIVATION) * up
        else:
            result = clamped_swiglu(gate, up, alpha, limit)
        result = tl.reshape(result, (ROWS // 2, PAIRS))
        column = first_row // 2 + tl.arange(0, ROWS // 2)[:, None]
    else:
        result = total
        column = first_row + tl.arange(0, ROWS)[:, None]
    cells = out + pair.to(tl.int64)[None, :] * width + column
    tl.store(cells, narrow(result, out.dtype.element_ty), real[None, :] & (column < width))


@triton.jit(do_not_specialize=["tokens"])
def project_experts_down(
    x: tl.tensor,
    down: tl.tensor,
    ranks: tl.tensor,
    adapters: tl.tensor,
    low: tl.tensor,
    members: tl.tensor,
    tiles: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    max_rank: tl.tensor,
    depth: tl.tensor,
    x_stride: tl.tensor,
    TOP_K: tl.constexpr,
    RAGGED: tl.constexpr,
    GATED: tl.constexpr,
    RANKS: tl.constexpr,
    PAIRS: tl.constexpr,
    DEPTH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The grid is [tiles of ranks, tiles]. Only a pair's own ranks of `low` are written."""
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()
    start, count = _own_tile(tiles)
    if count == 0:
        return
    expert, pair, real = _tile_members(members, start, count, tokens, PAIRS)
    first_rank = tl.program_id(0) * RANKS
    rank = first_rank + tl.arange(0, RANKS)[:, None]
    slots = tl.load(adapters + pair // TOP_K, real, 0)
    slots = tl.where(tl.load(ranks + slots - 1, slots > 0, 0) > first_rank, slots, 0)
    right = x + (pair // TOP_K if GATED else pair).to(tl.int64)[None, :] * x_stride
    slot = next_slot(slots, 0)
    while slot != NO_SLOT:
        own = (slots == slot)[None, :]
        used = tl.load(ranks + slot - 1)
        line = ((slot - 1) * experts + expert) * max_rank + tl.minimum(rank, used - 1)
        sums = sum_segment(down + line * depth, right, own, 0, depth, depth, RAGGED, DEPTH)
        cells = low + pair[None, :] * max_rank + rank
        tl.store(cells, narrow(sums, low.dtype.element_ty), own & (rank < used))
        slot = next_slot(slots, slot)


@triton.jit
def _own_tile(tiles: tl.tensor) -> tl.tuple:
    """This program's entry of `Routes.tiles`."""
    entry = tiles + 2 * tl.program_id(1)
    return tl.load(entry), tl.load(entry + 1)


@triton.jit
def _tile_members(
    members: tl.tensor, start: tl.tensor, count: tl.tensor, tokens: tl.tensor, PAIRS: tl.constexpr
) -> tl.tuple:
    """A tile's expert, its pairs, and a mask that is false for its padding."""
    nth = tl.arange(0, PAIRS)
    real = nth < count
    return (start // tokens).to(tl.int64), tl.load(members + start + nth, real, 0), real
