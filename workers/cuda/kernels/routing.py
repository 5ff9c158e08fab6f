"""Choose each token's experts, group the tokens by expert, and add up the experts' results.

A *pair* is a token with one of its experts. The pairs of token t are numbered from t * top_k, in
order of the experts' ids, and all results are stored by pair. Atomics decide where in its expert's
list a pair lands. That only picks its column in a tile, and so has no bearing on any bit.
"""

# mypy: disable-error-code="untyped-decorator"
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from samplepool._integers import ceil_div
from samplepool.workers.cuda.kernels.numerics import arrives_last, narrow, widen
from samplepool.workers.cuda.kernels.tiles import Tile, choose_expert_tile, elementwise_tile
from samplepool.workers.cuda.target import Target
from samplepool.workers.models.ops import ExpertRouter

_TOKENS = 16
_COUNTER_STRIDE = tl.constexpr(32)  # Atomics on one line of the cache would take turns.


class Routes(NamedTuple):
    """What a router has decided in one step. The host knows only the shapes."""

    ids: torch.Tensor  # [tokens, top_k], rising
    weights: torch.Tensor  # [tokens, top_k]
    members: torch.Tensor  # [experts, tokens] each expert's pairs, and then garbage
    # [the most tiles that there can be, 2]: where in `members` a tile starts, and how many pairs
    # it has. An expert's tiles are neighbours, so they share its weights in the L2 cache.
    tiles: torch.Tensor
    tile: Tile


class ExpertChoice:
    """Launches `choose_experts` for one router. It never waits for the GPU."""

    def __init__(self, target: Target, router: ExpertRouter) -> None:
        assert router.scoring == "softmax"
        self._target = target
        self._router = router
        self._experts = len(router.logits.weight.rows)
        self._counters = target.zeros(self._experts, _COUNTER_STRIDE.value, dtype=torch.int32)
        self._arrivals = target.zeros(1, dtype=torch.int32)

    def __call__(self, logits: torch.Tensor, is_real: torch.Tensor, ids: torch.Tensor) -> Routes:
        """It fills in `ids`. Tokens that are 0 in `is_real` are padding, and get no expert."""
        target = self._target
        tokens, top_k = ids.shape
        experts = self._experts
        tile = choose_expert_tile(target, tokens, top_k, experts)
        in_use = min(tokens * top_k, experts)
        most_tiles = in_use + (tokens * top_k - in_use) // tile.tokens
        routes = Routes(
            ids=ids,
            weights=target.empty(tokens, top_k, dtype=torch.float32),
            members=target.empty(experts, tokens, dtype=torch.int32),
            tiles=target.empty(most_tiles, 2, dtype=torch.int32),
            tile=tile,
        )
        choose_experts[(ceil_div(tokens, _TOKENS),)](
            logits,
            is_real,
            ids,
            routes.weights,
            routes.members,
            routes.tiles,
            self._counters,
            self._arrivals,
            tokens,
            tile.tokens,
            most_tiles,
            float(self._router.scale),
            EXPERTS=experts,
            TOP_K=top_k,
            RENORMALIZES=self._router.renormalizes,
            TOKENS=_TOKENS,
            COLUMNS=triton.next_power_of_2(experts),
            num_warps=8,
            **target.options,
        )
        return routes


@dataclass(frozen=True, kw_only=True)
class ExpertSum:
    """Launches `sum_experts`. `gains` are those of the router."""

    target: Target
    gains: torch.Tensor | None

    def __call__(
        self, results: torch.Tensor, routes: Routes, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        """`results` is [tokens, top_k * width]."""
        tokens, top_k = routes.ids.shape
        width = results.shape[1] // top_k
        out = self.target.empty(tokens, width)
        rows, columns = elementwise_tile(width)
        sum_experts[ceil_div(tokens, rows), ceil_div(width, columns)](
            results,
            routes.ids,
            routes.weights,
            self.gains,
            residual,
            out,
            tokens,
            width,
            0 if residual is None else residual.stride(0),
            TOP_K=top_k,
            ROWS=rows,
            COLUMNS=columns,
            num_warps=8,
            **self.target.options,
        )
        return out


# The compiler chooses the order of the softmax's sum, so one compiled kernel serves every batch.
@triton.jit(do_not_specialize=["tokens", "tile_pairs", "most_tiles"])
def choose_experts(
    logits: tl.tensor,
    is_real: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    members: tl.tensor,
    tiles: tl.tensor,
    counters: tl.tensor,
    arrivals: tl.tensor,
    tokens: tl.tensor,
    tile_pairs: tl.tensor,
    most_tiles: tl.tensor,
    scale: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZES: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program routes TOKENS tokens. The last one to finish cuts the experts' lists into tiles."""
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    expert = tl.arange(0, COLUMNS)[None, :] + tl.full((TOKENS, 1), 0, tl.int32)
    exists = expert < EXPERTS
    scores = tl.load(logits + token * EXPERTS + expert, (token < tokens) & exists, 0.0)
    scores = tl.where(exists, scores, float("-inf"))
    real = tl.load(is_real + token, token < tokens, 0) != 0
    won = _highest(scores, expert, exists, TOP_K)

    shares = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
    if RENORMALIZES:
        shares = tl.where(won, shares, 0.0)
    shares = shares / tl.sum(shares, 1, keep_dims=True) * scale

    pair = token * TOP_K + tl.cumsum(won.to(tl.int32), 1) - 1
    tl.store(ids + pair, expert, won & (token < tokens))
    tl.store(weights + pair, shares, won & (token < tokens))
    place = tl.atomic_add(counters + expert * _COUNTER_STRIDE, 1, won & real, sem="relaxed")
    tl.store(members + expert * tokens + place, pair, won & real)
    if arrives_last(arrivals, tl.num_programs(0)):
        _list_tiles(counters, tiles, tokens, tile_pairs, most_tiles, EXPERTS, COLUMNS)


@triton.jit
def _highest(
    scores: tl.tensor, expert: tl.tensor, exists: tl.tensor, TOP_K: tl.constexpr
) -> tl.tensor:
    """A mask of exactly TOP_K experts in each row, whatever the scores. The lower id wins a tie."""
    # A NaN wins, so that it reaches the token's result.
    scores = tl.where(scores == scores, scores, float("inf"))
    left = exists
    for _ in tl.static_range(TOP_K):
        best = tl.max(tl.where(left, scores, float("-inf")), 1, keep_dims=True)
        winner = tl.min(tl.where(left & (scores == best), expert, 2**30), 1, keep_dims=True)
        left &= expert != winner
    return exists & ~left


@triton.jit
def _list_tiles(
    counters: tl.tensor,
    tiles: tl.tensor,
    tokens: tl.tensor,
    tile_pairs: tl.tensor,
    most_tiles: tl.tensor,
    EXPERTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write `Routes.tiles`, and reset the counters for the next launch."""
    expert = tl.arange(0, COLUMNS)
    exists = expert < EXPERTS
    count = tl.atomic_xchg(counters + expert * _COUNTER_STRIDE, 0, exists, sem="relaxed")
    count = tl.where(exists, count, 0)
    own_tiles = tl.cdiv(count, tile_pairs)
    first_tile = tl.cumsum(own_tiles, 0) - own_tiles
    for nth in range(tl.max(own_tiles, 0)):
        entry = tiles + 2 * (first_tile + nth)
        tl.store(entry, expert * tokens + nth * tile_pairs, nth < own_tiles)
        tl.store(entry + 1, tl.minimum(count - nth * tile_pairs, tile_pairs), nth < own_tiles)
    for first_unused in range(tl.sum(own_tiles, 0), most_tiles, COLUMNS):
        unused = first_unused + tl.arange(0, COLUMNS)
        tl.store(tiles + 2 * unused + 1, 0, unused < most_tiles)


@triton.jit(do_not_specialize=["tokens"])
def sum_experts(
    results: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    gains: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    residual_stride: tl.tensor,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One tile of the weighted sum of each token's pairs, from first to last, plus `residual`."""
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (token < tokens) & (column < width)
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for nth in tl.static_range(TOP_K):
        pair = token * TOP_K + nth
        weight = tl.load(weights + pair, token < tokens, 0.0)
        if gains is not None:
            weight *= tl.load(gains + tl.load(ids + pair, token < tokens, 0))
        total += weight * widen(tl.load(results + pair * width + column, inside, 0.0))
    if residual is not None:
        total += widen(tl.load(residual + token * residual_stride + column, inside, 0.0))
    tl.store(out + token * width + column, narrow(total, out.dtype.element_ty), inside)
