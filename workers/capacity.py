"""How many blocks a KV cache gets, once a back end knows how many its device has room for."""

from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.messages import ShardSpec

# Free memory varies from start to start, and a successor has to hold what the first replica did.
_LEEWAY = 1.05


def blocks_in_room(spec: ShardSpec, block_size: int, room: int, share: float = 1) -> int:
    """Block 0 included. Unless kv_cache_tokens is set, the cache takes at most `share` of it."""
    if spec.kv_cache_tokens is None:
        all_rows = spec.max_num_seqs * -(-spec.max_model_len // block_size)
        promised = min(-(-spec.min_cache_tokens // block_size), int(room * share * _LEEWAY))
        return 1 + max(min(all_rows, int(room * share)), promised, 1)
    if spec.kv_cache_tokens > room * block_size:
        problem = f"{spec.kv_cache_tokens} is more than the {room * block_size} that fit in memory"
        remedy = "lower it, or spread the model over more devices or nodes"
        raise InvalidParameterError("kv_cache_tokens", f"{problem}; {remedy}")
    return 1 + -(-spec.kv_cache_tokens // block_size)
