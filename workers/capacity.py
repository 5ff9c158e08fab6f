"""How many blocks a KV cache gets, once a back end knows how many its device has room for."""

from samplepool._integers import ceil_div
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.messages import ShardSpec

# Free memory varies from start to start. A replacement replica may exceed its share by this
# factor, in order to hold the requests that the pool accepted when the first replica started.
_LEEWAY = 1.05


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
        problem = f"{spec.kv_cache_tokens} is more than the {room * block_size} that fit in memory"
        remedy = "lower it, or spread the model over more devices or nodes"
        raise InvalidParameterError("kv_cache_tokens", f"{problem}; {remedy}")
    return 1 + ceil_div(spec.kv_cache_tokens, block_size)
