"""Everything that passes between a replica's driver and its shards."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samplepool.sampling.batch import SamplingRequest
from samplepool.sampling.results import NOT_FINITE, Failure, Logprobs, Survivors
from samplepool.sampling.vocabulary import Vocabulary

if TYPE_CHECKING:
    from samplepool.sampling.structured import StructuredOutputsParams
    from samplepool.workers.weights.digests import FileDigest
    from samplepool.workers.weights.spooled import SpooledWeights

_SPARE_LOGITS = 128
# In a result's `errors`: the row drew nothing because its mask was late. It has not failed.
MASK_PENDING = Failure("the grammar's mask is not ready")


@dataclass(frozen=True, kw_only=True)
class DraftSpec:
    """The fields of `ShardSpec` in which a draft model differs from the model that it serves."""

    model: str
    revision: str | None = None
    folder: str
    max_model_len: int
    quantization: str | None = None  # None follows the target's.


class ReservedMemory(NamedTuple):
    """What a second model on the shard takes, and the first must leave room for."""

    weight_bytes: int = 0  # On the shard's node.
    block_bytes: int = 0  # On the shard, for each KV block.


@dataclass(frozen=True, kw_only=True)
class ShardSpec:
    """What every shard of a replica loads, and the limits that size its buffers."""

    model: str
    revision: str | None = None  # The commit of a hub model, and None for a folder.
    folder: str  # Where the pool found the files. A node that lacks them fetches `model`.
    # By file name. A shard whose files have other digests refuses to start.
    file_digests: Mapping[str, "FileDigest"] | None = None
    weights: "SpooledWeights | None" = None  # After an update, these take the folder's place.
    vocabulary: Vocabulary | None = None
    plugins: bytes | None = None  # The pool's own `Plugins`, pickled.
    draft: DraftSpec | None = None

    device: str = "cpu"
    backend: str = "native"
    dtype: str = "auto"
    compute_dtype: str = "auto"
    kv_cache_dtype: str = "auto"
    quantization: str | None = None
    stages: int = 1  # Each stage has a range of the layers.
    shards: int = 1  # In each stage.
    devices: int = 1  # How many each shard drives, as a JAX mesh.
    threads: int = 1

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    kv_cache_tokens: int | None = None
    min_cache_tokens: int = 0  # The longest request that the pool has agreed to take.
    stages_per_node: int = 1  # How many stages are expected to share a node's memory.
    reserved: ReservedMemory = field(default_factory=ReservedMemory)
    gpu_memory_utilization: float = 0.9
    max_loras: int = 0
    max_lora_rank: int = 16

    @property
    def max_logits(self) -> int:
        """Rows of logits in a step. The spare ones serve drafts and the scoring of prompts."""
        return self.max_num_seqs + _SPARE_LOGITS


@dataclass(frozen=True, kw_only=True)
class ShardInfo:
    """What a loaded shard reports about itself. `capacity.size_cache` gives its pools' sizes."""

    device_kind: str  # Shards of one kind compute the same bits.
    block_size: int
    num_blocks: int  # Block 0 is among them, and is kept for padding.
    # If set, the layers with this sliding window keep their keys and values in a pool of their
    # own, and find them by `FlatBatch.window_tables`. That pool has a block 0 too.
    window: int | None = None
    num_window_blocks: int = 0
    num_states: int = 0  # Recurrent ones, if it has such layers. State 0 is never used.
    vocabulary: range  # The token ids whose logits this shard computes.
    weight_bytes: int
    draft_weight_bytes: int = 0
    cheap_step_tokens: int = 1  # A step of so many takes little longer than reading the weights.
    unread: frozenset[str] = frozenset()  # The checkpoint's tensors that it left to other stages.
    warnings: tuple[str, ...] = ()  # For the pool to log, since its user sees no worker's log.
    advice: str | None = None  # Likewise, but it is logged only as information.


@dataclass(frozen=True, kw_only=True)
class Control:
    """The state that the pool wants of every replica.

    It holds the whole state and not a change, so the latest one is all that a new replica needs.
    A driver passes it on between two steps, and every shard answers with its `number`.
    """

    number: int = 0  # Each change has a higher one.
    paused: bool = False
    # The first KV block's hash starts from this, so blocks from under another salt never match.
    cache_salt: bytes = b""
    weights: "SpooledWeights | None" = None  # None for those in the pool's folder.
    adapters: Mapping[int, "SpooledWeights"] = field(default_factory=dict)  # By slot.
    sleep_level: int = 0  # 0 is awake. At 1 the weights may stay in the host's memory, at 2 not.

    @property
    def is_idle(self) -> bool:
        return self.paused or self.sleep_level > 0


@dataclass(frozen=True, kw_only=True)
class Join:
    """A row enters the batch with its history: the prompt, and any output that it has."""

    row: int
    request: SamplingRequest
    computed: int = 0  # How many tokens of the history are in the KV cache already.
    score_from: int | None = None  # The first token of the prompt that still needs its logprob.
    samples: bool = True  # False for a row that only scores its prompt.
    adapter: int = 0  # Its slot, or 0 for none.


class StateMark(NamedTuple):
    """From the token at `position` on, a row writes this state, and leaves its last one alone."""

    position: int
    state: int


class DraftOrder(NamedTuple):
    """The rows for which the shards' draft model should propose tokens, before a step runs."""

    most: Mapping[int, int]  # By row, how many drafts it has room for.
    least_odds: float  # A row gets no more once it is less likely than this that all are kept.


@dataclass(frozen=True, kw_only=True)
class Step:
    """The changes since the last step. Every mapping is keyed by row."""

    epoch: int
    number: int
    left: Sequence[int] = ()
    joined: Sequence[Join] = ()
    new_blocks: Mapping[int, Sequence[int]] = field(default_factory=dict)
    # For a row that joins, they begin with a 0 for each block that is behind its window.
    new_window_blocks: Mapping[int, Sequence[int]] = field(default_factory=dict)
    new_states: Mapping[int, Sequence[StateMark]] = field(default_factory=dict)
    # Rows that go back to their state after so many tokens, and drop the marks from there on.
    rewound: Mapping[int, int] = field(default_factory=dict)
    # How many tokens a row runs. A row that is not listed runs one.
    chunks: Mapping[int, int] = field(default_factory=dict)
    drafts: Mapping[int, Sequence[int]] = field(default_factory=dict)  # They run after the chunk.
    draft_order: DraftOrder | None = None
    # Shards compile these in the background, and the rows join once all shards have done so.
    new_grammars: Mapping[int, "StructuredOutputsParams"] = field(default_factory=dict)
    dropped_grammars: Sequence[int] = ()  # Rows that have ended, and need theirs no more.
    retried: Sequence[int] = ()  # Rows whose mask was late and is ready. They run their last token.
    # The tokens that have come back, for the stages of a pipeline that do not draw them.
    drawn: Mapping[int, Sequence[int]] = field(default_factory=dict)


class TokenDetails(NamedTuple):
    """What a request asked to be told along with each token."""

    logprobs: Logprobs | None
    sampling_mask: Survivors | None
    observations: Mapping[str, Any] | None


class RoutedExperts(NamedTuple):
    """The experts of the tokens that a row ran in one step, refused drafts included."""

    position: int  # Of the first of those tokens, in the row's history.
    ids: NDArray[np.uint16]  # [tokens, routed layers, top_k]


@dataclass(frozen=True)
class StepResult:
    """Tokens for each row that reached the end of its history, and perhaps an error after them.

    Only the first shard gives `details` and `prompt_logprobs`.
    """

    epoch: int
    number: int
    _: KW_ONLY
    tokens: Mapping[int, Sequence[int]] = field(default_factory=dict)
    errors: Mapping[int, Failure] = field(default_factory=dict)
    drafted: Mapping[int, int] = field(default_factory=dict)  # For each row of a `DraftOrder`.
    details: Mapping[int, Sequence[TokenDetails]] = field(default_factory=dict)
    prompt_logprobs: Mapping[int, Sequence[Logprobs]] = field(default_factory=dict)
    routed_experts: Mapping[int, RoutedExperts] = field(default_factory=dict)  # Of this stage.
    # Rows that have yet to join and whose grammar is compiled: None, or why it is unusable.
    # Also, with None, the rows whose late mask has been made since.
    compiled_grammars: Mapping[int, Failure | None] = field(default_factory=dict)
    seconds: Mapping[str, float] = field(default_factory=dict)  # By phase.
    compilations: int = 0  # Of kernels. Warming up should have left none to compile.


def merge_results(results: Sequence[StepResult]) -> StepResult:
    """One result from those of a stage's shards, which have all drawn the same tokens."""
    first = results[0]
    compilations = sum(result.compilations for result in results)
    if not (first.compiled_grammars or first.errors or compilations):
        return first
    return replace(
        first,
        errors={row: _cause_of_failure(row, results) for row in first.errors},
        compiled_grammars=_compiled_on_every_shard(results),
        compilations=compilations,
    )


def merge_stages(last: StepResult, earlier: Sequence[StepResult]) -> StepResult:
    """A pipeline's result, from its last stage's and that of each earlier stage's first shard."""
    stages = [*earlier, last]
    routed_experts = {}
    for row, part in last.routed_experts.items():
        layers = [stage.routed_experts[row].ids for stage in stages]
        layers = [ids for ids in layers if ids.size]  # A stage with no router has no top_k either.
        routed_experts[row] = part._replace(ids=np.concatenate(layers, axis=1))
    # A step takes as long as all its stages together.
    seconds = {
        phase: sum(stage.seconds.get(phase, 0) for stage in stages) for phase in last.seconds
    }
    return replace(last, routed_experts=routed_experts, seconds=seconds)


def _cause_of_failure(row: int, results: Sequence[StepResult]) -> Failure:
    """A shard that only hears of a row's failure reports broken logits. Another knows better."""
    failures = [result.errors[row] for result in results]
    return next((failure for failure in failures if failure != NOT_FINITE), failures[0])


def _compiled_on_every_shard(results: Sequence[StepResult]) -> dict[int, Failure | None]:
    compiled = {}
    for row in results[0].compiled_grammars:
        if all(row in result.compiled_grammars for result in results):
            failures = (result.compiled_grammars[row] for result in results)
            compiled[row] = next(filter(None, failures), None)
    return compiled
