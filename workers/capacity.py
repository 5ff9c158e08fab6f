"""How large a KV cache's pools are, once a back end knows how much its device has room for."""

from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple, NoReturn

from samplepool._integers import ceil_div
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.messages import ShardSpec

# Free memory varies from start to start. A replacement replica may exceed its share by this
# factor, in order to hold the requests that the pool accepted when the first replica started.
_LEEWAY = 1.05
# A row starts with a cached state, its own, and up to two more for the snapshots that it leaves.
_STATES_PER_ROW = 3
_FEWEST_STATES = _STATES_PER_ROW + 1
_SPREAD = "spread the model over more devices or nodes"


class CacheCosts(NamedTuple):
    """What one entry of each pool takes on a shard, over all of its stage's layers."""

    block_size: int
    block_bytes: int  # In the layers that are not pooled by window. It may be 0.
    window: int | None = None  # From `pooled_window`.
    window_block_bytes: int = 0  # In the layers that have that window.
    state_bytes: int = 0


class CacheSize(NamedTuple):
    """The fields of `ShardInfo` that have these names."""

    num_blocks: int
    window: int | None = None
    num_window_blocks: int = 0
    num_states: int = 0


def pooled_window(spec: ShardSpec, windows: Iterable[int | None]) -> int | None:
    """The window of a stage's layers, if any has one that a row can outgrow."""
    return next((window for window in windows if window and window < spec.max_model_len), None)


def window_blocks(window: int, block_size: int) -> int:
    """How many blocks the tokens of one block read, that block included."""
    return ceil_div(window - 1, block_size) + 1


def blocks_in_room(spec: ShardSpec, block_size: int, room: int, share: float = 1) -> int:
    """The number of blocks to allocate, including block 0, if memory has `room` for so many.

    Unless kv_cache_tokens is set, the cache takes at most `share` of the room. Raises
    InvalidParameterError if kv_cache_tokens does not fit.
    """
    if spec.kv_cache_tokens is None:
        all_rows = spec.max_num_seqs * ceil_div(spec.max_model_len, block_size)
        promised = min(ceil_div(spec.min_cache_tokens, block_size), int(room * share * _LEEWAY))
        return 1 + max(min(all_rows, int(room * share)), promised, 1)
    if spec.kv_cache_tokens > room * block_size:
        _refuse(spec, room * block_size)
    return 1 + ceil_div(spec.kv_cache_tokens, block_size)


def size_cache(spec: ShardSpec, costs: CacheCosts, room: int, share: float = 1) -> CacheSize:
    """`blocks_in_room` for any model. `room` is in bytes, beside the entry 0 of each pool."""
    states = _count_states(spec, costs, room, share) if costs.state_bytes else 0
    left = room - states * costs.state_bytes
    if states and left:
        share = min(max(room * share - states * costs.state_bytes, room * share / 2) / left, 1)
    num_states = states and 1 + states
    if costs.window:
        blocks, windowed = _split_room(spec, costs, left, share)
        return CacheSize(1 + blocks, costs.window, 1 + windowed, num_states)
    if not costs.block_bytes:  # The stage has no attention.
        return CacheSize(1 + _wanted_blocks(spec, costs), num_states=num_states)
    num_blocks = blocks_in_room(spec, costs.block_size, left // costs.block_bytes, share)
    return CacheSize(num_blocks, num_states=num_states)


def _refuse(spec: ShardSpec, fitting: int) -> NoReturn:
    problem = f"{spec.kv_cache_tokens} is more than the {fitting} that fit in memory"
    raise InvalidParameterError("kv_cache_tokens", f"{problem}; lower it, or {_SPREAD}")


def _wanted_blocks(spec: ShardSpec, costs: CacheCosts) -> int:
    if spec.kv_cache_tokens is None:
        return spec.max_num_seqs * ceil_div(spec.max_model_len, costs.block_size)
    return ceil_div(spec.kv_cache_tokens, costs.block_size)


def _useful_window_blocks(spec: ShardSpec, costs: CacheCosts) -> int:
    """Each row's window, as many for the prefix cache, and the chunks of the steps in flight."""
    if not costs.window:
        return 0
    chunks = (spec.stages + 1) * ceil_div(spec.max_num_batched_tokens, costs.block_size)
    return 2 * spec.max_num_seqs * window_blocks(costs.window, costs.block_size) + chunks


def _bytes_for(spec: ShardSpec, costs: CacheCosts, blocks: int) -> int:
    """What it takes to hold so many blocks' tokens, in rows of any lengths."""
    windowed = min(blocks, _useful_window_blocks(spec, costs))
    return blocks * costs.block_bytes + windowed * costs.window_block_bytes


def _count_states(spec: ShardSpec, costs: CacheCosts, room: int, share: float) -> int:
    """They get half of the cache's share, or all that the blocks leave of it."""
    if (least := _FEWEST_STATES * costs.state_bytes) > room:
        problem = (
            f"its recurrent states need at least {least / 2**20:.1f} MiB on each shard, and the "
            f"weights leave {room / 2**20:.1f}; {_SPREAD}"
        )
        raise InvalidParameterError("model", problem)
    block_bytes = _bytes_for(spec, costs, _wanted_blocks(spec, costs))
    allowed = max(room * share - block_bytes, room * share / 2)
    if spec.kv_cache_tokens is not None:  # A cache beyond the share gets more states too.
        allowed = min(max(allowed, block_bytes), room - block_bytes)
    useful = _STATES_PER_ROW * spec.max_num_seqs + 1
    return max(min(int(allowed // costs.state_bytes), useful), _FEWEST_STATES)


def _split_room(spec: ShardSpec, costs: CacheCosts, room: int, share: float) -> tuple[int, int]:
    """The blocks of the main pool and of the window's, beside their blocks 0."""
    if spec.kv_cache_tokens is not None:
        blocks = _wanted_blocks(spec, costs)
        counts = range(1, blocks + 1)
        fitting = bisect_right(counts, room, key=lambda count: _bytes_for(spec, costs, count))
        if fitting < blocks:
            _refuse(spec, fitting * costs.block_size)
        return blocks, min(blocks, _useful_window_blocks(spec, costs))
    blocks, windowed = _split_budget(spec, costs, int(room * share))
    promised = ceil_div(spec.min_cache_tokens, costs.block_size)
    if blocks < promised:
        blocks, windowed = _split_budget(spec, costs, int(room * share * _LEEWAY))
        blocks = min(blocks, promised)
    return blocks, min(windowed, blocks)


def _split_budget(spec: ShardSpec, costs: CacheCosts, budget: int) -> tuple[int, int]:
    """Long rows need few of the window's blocks, but short ones need as many as of the others.

    So short rows keep half the room that a single pool would give them, and long rows get the rest.
    """
    assert costs.window
    row = ceil_div(spec.max_model_len, costs.block_size)
    row_window = min(window_blocks(costs.window, costs.block_size), row)
    single = max(budget // (costs.block_bytes + costs.window_block_bytes), 1)
    if single < row_window:
        return single, single
    row_bytes = row * costs.block_bytes + row_window * costs.window_block_bytes
    windowed = max(single // 2, budget * row_window // row_bytes, row_window)
    windowed = min(windowed, _useful_window_blocks(spec, costs))
    if costs.block_bytes:
        blocks = (budget - windowed * costs.window_block_bytes) // costs.block_bytes
    else:
        blocks = ceil_div(windowed, row_window) * row
    return min(blocks, _wanted_blocks(spec, costs)), windowed
