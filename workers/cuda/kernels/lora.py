"""The first half of the adapters' low-rank part: low = down @ x. linear.py adds up @ low.

One tile serves every batch, and the segments follow from the number of inputs alone. So a token's
bits depend on its own adapter only.
"""

# mypy: disable-error-code="untyped-decorator"
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from samplepool._integers import ceil_div, round_up
from samplepool.workers.cuda.kernels.linear import (
    NO_SLOT,
    RANK_STEP,
    LowRankTerm,
    next_slot,
    sum_segment,
)
from samplepool.workers.cuda.kernels.numerics import arrives_last, narrow
from samplepool.workers.cuda.target import Target

_RANKS = 64
_TOKENS = 32
_DEPTH = 64
_LANES = 8  # At most so many programs share out the adapters of a tile's tokens.
# A layer has few ranks, so only segments of the inputs give the GPU's processors enough to do.
_SEGMENTS = 8
_SHORTEST_SEGMENT = 512


class Factors(NamedTuple):
    """One layer's factors, for every slot. A slot's first `ranks[slot]` ranks are in use.

    For a layer of experts, `down` and `up` have an axis of experts after that of the slots.
    """

    down: torch.Tensor  # [slots, ranks, inputs]
    up: torch.Tensor  # [slots, ranks / RANK_STEP, the matrix's rows, RANK_STEP]
    ranks: torch.Tensor  # [slots], each a multiple of RANK_STEP. Slot 1 comes first in all three.

    @classmethod
    def empty(cls, target: Target, slots: int, ranks: int, shape: torch.Size) -> "Factors":
        *experts, rows, depth = shape
        step = RANK_STEP.value
        return cls(
            down=target.empty(slots, *experts, ranks, depth),
            up=target.empty(slots, *experts, ranks // step, rows, step),
            ranks=target.zeros(slots, dtype=torch.int32),
        )


class DownProjection:
    """Launches `project_down`, for up to `tokens` tokens and layers of up to `ranks` ranks."""

    def __init__(self, target: Target, tokens: int, ranks: int) -> None:
        self._target = target
        tiles = ceil_div(tokens, _TOKENS) * ceil_div(ranks, _RANKS)
        self._arrivals = target.zeros(tiles * _LANES, dtype=torch.int32)

    def __call__(self, factors: Factors, x: torch.Tensor, adapters: torch.Tensor) -> LowRankTerm:
        target = self._target
        tokens = len(x)
        slots, ranks, depth = factors.down.shape
        length = max(round_up(ceil_div(depth, _SEGMENTS), _DEPTH), _SHORTEST_SEGMENT)
        length = min(length, round_up(depth, _DEPTH))
        segments = ceil_div(depth, length)
        partials = target.empty(segments, tokens, ranks, dtype=torch.float32)
        low = target.empty(tokens, ranks)
        tiles = ceil_div(tokens, _TOKENS) * ceil_div(ranks, _RANKS)
        project_down[tiles, min(slots, _LANES), segments](
            x,
            factors.down,
            factors.ranks,
            adapters,
            low,
            partials,
            self._arrivals,
            tokens,
            ranks,
            depth,
            length,
            x.stride(0),
            RAGGED=depth % _DEPTH != 0,
            RANKS=_RANKS,
            TOKENS=_TOKENS,
            DEPTH=_DEPTH,
            num_warps=4,
            num_stages=3,
            **target.options,
        )
        return LowRankTerm(adapters=adapters, ranks=factors.ranks, up=factors.up, low=low)


@triton.jit(do_not_specialize=["tokens"])
def project_down(
    x: tl.tensor,
    down: tl.tensor,
    ranks: tl.tensor,
    adapters: tl.tensor,
    low: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    tokens: tl.tensor,
    max_rank: tl.tensor,
    depth: tl.tensor,
    length: tl.tensor,
    x_stride: tl.tensor,
    RAGGED: tl.constexpr,
    RANKS: tl.constexpr,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The grid is [tiles, lanes, segments]. Of 8 lanes, lane 1 has the slots 1, 9, 17 and so on.

    The last segment to finish adds them all up. Only a token's own ranks of `low` are written.
    """
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()
    tile = tl.program_id(0)
    lane = tl.program_id(1)
    lanes = tl.num_programs(1)
    first_rank = tile % tl.cdiv(max_rank, RANKS) * RANKS
    rank = first_rank + tl.arange(0, RANKS)[:, None]
    token = tile // tl.cdiv(max_rank, RANKS) * TOKENS + tl.arange(0, TOKENS)
    slots = tl.load(adapters + token, token < tokens, 0)
    used = tl.load(ranks + slots - 1, (slots > 0) & (slots % lanes == lane), 0)
    slots = tl.where(used > first_rank, slots, 0)
    slot = next_slot(slots, 0)
    if slot == NO_SLOT:
        return

    token = token.to(tl.int64)[None, :]
    cells = token * max_rank + rank
    inside = rank < used[None, :]
    segment_size = tokens.to(tl.int64) * max_rank
    start = tl.program_id(2) * length
    while slot != NO_SLOT:
        own = (slots == slot)[None, :]
        line = (slot - 1) * max_rank + tl.minimum(rank, tl.load(ranks + slot - 1) - 1)
        left = down + line.to(tl.int64) * depth
        sums = sum_segment(left, x + token * x_stride, own, start, length, depth, RAGGED, DEPTH)
        tl.store(partials + tl.program_id(2) * segment_size + cells, sums, inside & own)
        slot = next_slot(slots, slot)

    if arrives_last(arrivals + tile * lanes + lane, tl.num_programs(2)):
        total = tl.full((RANKS, TOKENS), 0, tl.float32)
        for segment in range(tl.num_programs(2)):
            total += tl.load(
                partials + segment * segment_size + cells, inside, 0, cache_modifier=".cg"
            )
        tl.store(low + cells, narrow(total, low.dtype.element_ty), inside)
