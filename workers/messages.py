"""Everything that passes between a replica's driver and its shards."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from samplepool.sampling.batch import SamplingRequest


@dataclass(frozen=True)
class ShardSpec:
    """What every shard of a replica loads, and the limits that size its buffers."""

    model: str
    revision: str | None
    folder: str  # Where the pool found the files. A node without it fetches `model`.
    shards: int
    threads: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    kv_cache_tokens: int | None
    token_limit: int | None = None


@dataclass(frozen=True)
class ShardInfo:
    """What a loaded shard reports about itself."""

    device_kind: str  # Shards of one kind compute the same bits.
    block_size: int
    num_blocks: int  # Block 0 is among them, and is kept for padding.
    vocabulary: range
    weight_bytes: int
    buckets: tuple[int, ...] = ()  # The batch sizes to pad to, if shapes must be fixed.
    abilities: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Join:
    """A row enters the batch with its history, of which `computed` tokens are already cached."""

    row: int
    request: SamplingRequest
    computed: int = 0


@dataclass(frozen=True)
class Step:
    """The changes since the last step. A row runs one token unless `chunks` gives another count."""

    epoch: int
    number: int
    left: Sequence[int] = ()
    joined: Sequence[Join] = ()
    new_blocks: Mapping[int, Sequence[int]] = field(default_factory=dict)
    chunks: Mapping[int, int] = field(default_factory=dict)


@dataclass(frozen=True)
class StepResult:
    """Tokens or an error for each row that reached the end of its history."""

    epoch: int
    number: int
    tokens: Mapping[int, Sequence[int]]
    errors: Mapping[int, str]
    seconds: Mapping[str, float] = field(default_factory=dict)  # by phase
