"""Everything that passes between a replica's driver and its shards."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from samplepool.sampling.batch import SamplingRequest
from samplepool.sampling.results import NOT_FINITE, Failure, Logprobs, Survivors
from samplepool.sampling.vocabulary import Vocabulary

if TYPE_CHECKING:
    from samplepool.sampling.structured import StructuredOutputsParams
    from samplepool.workers.weights.digests import Stamp

_SPARE_LOGITS = 128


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
    vocabulary: Vocabulary | None = None
    plugins: bytes | None = None  # The pool's own `Plugins`, pickled.
    stages: int = 1  # Each has `shards` shards, and a range of the layers.
    crowd: int = 1  # How many stages are expected to share a node's memory.
    stamps: Mapping[str, "Stamp"] | None = None
    device: str = "cpu"
    backend: str = "torch"
    dtype: str = "auto"
    devices: int = 1  # How many each shard drives, as a JAX mesh.
    gpu_memory_utilization: float = 0.9
    least_cache_tokens: int = 0  # The longest request that the pool has agreed to take.

    @property
    def max_logits(self) -> int:
        """Rows of logits in a step. The spare ones serve drafts and the scoring of prompts."""
        return self.max_num_seqs + _SPARE_LOGITS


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
    unread: frozenset[str] = frozenset()  # The checkpoint's tensors that it left to other stages.
    warnings: tuple[str, ...] = ()  # For the pool to log, since its user sees no worker's log.


@dataclass(frozen=True)
class Join:
    """A row enters the batch with its history, of which `computed` tokens are already cached."""

    row: int
    request: SamplingRequest
    computed: int = 0
    scored: int | None = None  # The first token of the prompt that still needs its logprob.
    samples: bool = True


@dataclass(frozen=True)
class Step:
    """The changes since the last step. A row runs one token unless `chunks` gives another count."""

    epoch: int
    number: int
    left: Sequence[int] = ()
    joined: Sequence[Join] = ()
    new_blocks: Mapping[int, Sequence[int]] = field(default_factory=dict)
    chunks: Mapping[int, int] = field(default_factory=dict)
    drafts: Mapping[int, Sequence[int]] = field(default_factory=dict)  # They run after the chunk.
    # Grammars to compile in the background before their rows join, and rows done with theirs.
    compile: Mapping[int, "StructuredOutputsParams"] = field(default_factory=dict)
    discard: Sequence[int] = ()
    # The tokens that have come back, for the stages that do not draw them.
    drawn: Mapping[int, Sequence[int]] = field(default_factory=dict)


class Details(NamedTuple):
    """What a row asked to be told along with a token."""

    logprobs: Logprobs | None
    sampling_mask: Survivors | None
    observations: Mapping[str, Any] | None


@dataclass(frozen=True)
class StepResult:
    """Tokens for each row that reached the end of its history, and perhaps an error after them.

    Only the first shard gives `details` and `prompt_logprobs`.
    """

    epoch: int
    number: int
    tokens: Mapping[int, Sequence[int]]
    errors: Mapping[int, Failure]
    seconds: Mapping[str, float] = field(default_factory=dict)  # by phase
    details: Mapping[int, Sequence[Details]] = field(default_factory=dict)
    prompt_logprobs: Mapping[int, Sequence[Logprobs]] = field(default_factory=dict)
    # Rows that have yet to join and whose grammar is finished, with the reason if it is unusable.
    compiled: Mapping[int, Failure | None] = field(default_factory=dict)
    compilations: int = 0  # Of kernels, which warming up should have left none of.


def agreed(results: Sequence[StepResult]) -> StepResult:
    """One result from those of all shards. A grammar is finished once it is so on each."""
    first = results[0]
    compiled = {
        row: next(filter(None, (result.compiled[row] for result in results)), None)
        for row in first.compiled
        if all(row in result.compiled for result in results)
    }
    # A shard that only hears of a row's failure reports broken logits.
    errors = {
        row: next((x.errors[row] for x in results if x.errors[row] != NOT_FINITE), error)
        for row, error in first.errors.items()
    }
    compilations = sum(result.compilations for result in results)
    if not (first.compiled or errors or compilations):
        return first
    return replace(first, compiled=compiled, errors=errors, compilations=compilations)
