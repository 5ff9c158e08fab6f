"""What a pool returns. The shapes are vLLM's where it has them."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from samplepool.sampling.params import SamplingParams


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int  # How many tokens are at least as likely, itself included.
    decoded_token: str | None


# One position, by token id: first the token itself, then its alternatives from the likeliest down.
TokenLogprobs = dict[int, Logprob]


@dataclass(frozen=True)
class SamplingMask:
    """For each token, the ids that it was drawn from, and whether there were too many to list."""

    token_ids: list[list[int]]
    truncated: list[bool]


@dataclass(frozen=True)
class FunctionCall:
    name: str
    arguments: str  # A JSON object, as text.


@dataclass(frozen=True)
class ToolCall:
    """In OpenAI's shape, so it can go back into a conversation as it is."""

    index: int  # Among the choice's calls.
    id: str
    function: FunctionCall
    type: str = "function"

    @property
    def name(self) -> str:
        return self.function.name

    @property
    def arguments(self) -> str:
        return self.function.arguments

    def as_dict(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": self.type, "function": function}


@dataclass(frozen=True)
class CompletionOutput:
    """One choice. In a stream, all but `cumulative_logprob` hold only what is new."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None  # stop, tool_calls, length, repetition, abort or error
    stop_reason: str | int | None  # The stop string or id; None for the model's own end token.
    logprobs: list[TokenLogprobs] | None = None
    cumulative_logprob: float | None = None
    sampling_mask: SamplingMask | None = None
    observations: dict[str, list[Any]] | None = None  # By observer, a value for each token.
    # Which weights drew the tokens, as (first token, version). In a stream: all of them so far.
    weight_versions: list[tuple[int, str | None]] = field(default_factory=list, compare=False)
    # [token, layer, k], of the prompt and all output but its last token. In a stream: all of them,
    # once the choice has ended.
    routed_experts: "NDArray[np.integer] | None" = field(default=None, compare=False)
    # A chat's `text` has neither of these two. In a stream each call comes whole, in one chunk.
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    num_reasoning_tokens: int | None = None  # So far. None if reasoning is not given apart.

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message, as a chat's answer has it and the next request takes it."""
        content = self.text or (None if self.tool_calls else "")
        message: dict[str, Any] = {"role": "assistant", "content": content}
        if self.reasoning is not None:
            message["reasoning"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [call.as_dict() for call in self.tool_calls]
        return message


@dataclass(frozen=True)
class RequestError:
    """Why a request failed as it ran. docs/python.md lists the codes."""

    code: str
    message: str
    retryable: bool  # Whether the same request may succeed if it is sent again.


@dataclass(frozen=True)
class RequestMetrics:
    """Durations are in seconds from arrival, which is before tokenizing and queueing."""

    arrival_time: float  # Unix time
    queue_time: float | None
    time_to_first_token: float | None
    latency: float | None
    replica: int | None = None  # The number of the last one that it ran on.
    migrations: int = 0  # Times that one of its choices had to move after it had started.


@dataclass(frozen=True)
class RequestOutput:
    """A request's result, or one chunk of its stream. `outputs` has a choice for each of `n`."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    finished: bool
    params: "SamplingParams"  # With the seed filled in, so it replays the request as it stands.
    seed: int
    system_fingerprint: str  # Pools with the same one give this request the same bits.
    metrics: RequestMetrics
    error: RequestError | None = None
    prompt_logprobs: list[TokenLogprobs | None] | None = None  # The first token has none.
    # How many of the prompt's tokens came from the prefix cache, for the first choice to start.
    num_cached_tokens: int = 0
    weight_version: str | None = None  # The newest that made any of it; None for the pool's first.
    lora_version: str | None = None  # That of its adapter, if it has one.


@dataclass(frozen=True)
class Verification:
    """Whether a pool would have given a result. It is true if `ok` is."""

    ok: bool
    first_mismatch: int | None = None  # The index of the first token that the pool would not draw.
    choice: int | None = None  # The index of the first choice that differs.
    reason: str | None = None
    checked_tokens: int = 0  # How many were drawn again and found equal.

    def __bool__(self) -> bool:
        return self.ok


@dataclass(frozen=True)
class ShardStatus:
    rank: int  # Within its stage.
    pid: int
    threads: int
    weight_bytes: int
    stage: int
    node_id: str
    host: str


@dataclass(frozen=True)
class ReplicaStatus:
    number: int
    state: str  # starting, healthy, moving, restarting, draining or failed
    error: str | None  # Why it is not healthy.
    restarts: int
    device_kind: str | None
    driver_pid: int | None  # The driver is on the first shard's node.
    shards: list[ShardStatus]
    running: int
    waiting: int
    kv_blocks_in_use: int
    kv_blocks: int
    preemptions: int
    group: str = ""
    last_loss: str | None = None  # Why it last had to restart.


@dataclass(frozen=True)
class PoolStatus:
    """What `Pool.status` returns. The counts are summed over the replicas."""

    model: str
    error: str | None  # Why the pool cannot serve, if it cannot.
    driver_pid: int  # These two are the first running replica's, or else 0 and empty.
    shards: list[ShardStatus]
    max_model_len: int
    running: int  # These two count choices.
    waiting: int
    kv_blocks_in_use: int
    kv_blocks: int
    preemptions: int
    metrics_port: int | None
    name: str
    ready: bool  # Some replica takes requests now.
    replicas: list[ReplicaStatus]
    paused: bool = False  # Requests are taken, and wait for `resume`.
    asleep: bool = False  # Likewise, for `wake_up`.
    weight_version: str | None = None
    loras: dict[str, str] = field(default_factory=dict)  # Each loaded adapter's version, by name.
    wanted_replicas: int = 0
    versions: dict[str, str] = field(default_factory=dict)  # Of the pool's samplepool, Ray, Python.
    # These three cover the last minute. The times are in seconds, and None without a request.
    tokens_per_second: float = 0.0
    time_to_first_token_p50: float | None = None
    time_to_first_token_p99: float | None = None
    degraded: bool = False  # It is ready, with fewer healthy replicas than it wants.
