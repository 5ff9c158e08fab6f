"""The limits on a request's size, for the server, jobs and Python alike. See docs/limits.md.

An answer is measured in values. A value is a logprob, an observation or a repeated token of the
prompt, and takes about 160 bytes in a result. The limits on single sampling fields are with those
fields, in sampling/params.py, since the sampler can be used without a pool.
"""

import contextlib
import resource

from samplepool._integers import ceil_div
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.params import SamplingParams
from samplepool.sampling.results import MAX_MASK_TOKENS

# The JSON of a request: a body that the server reads, or a line of a job.
MAX_JSON_NESTING = 128
MAX_JSON_VALUES = 2**20
MAX_JSON_ARRAYS = 2**16  # Parsing arrays of arrays holds the GIL throughout.

MAX_HEADER_BYTES = 1 << 20
MAX_BODY_BYTES = 16 << 20
MAX_BODY_FIELDS = 256
SMALL_BODY_BYTES = 2**16  # A body up to this size is never refused for the sake of others.
LARGE_BODY_BYTES = 1 << 20  # A long chat is within it. A larger body is called huge.
MAX_UPLOADED_BYTES = 128 << 20  # Of all bodies that are not small, until each has been admitted.
UPLOAD_BYTES_A_SECOND = 128 << 20  # For all huge bodies together.
TRANSFER_SECONDS = 60  # For a body to arrive, and for a client to take a piece of a large answer.

MAX_OUTPUT_LINE_BYTES = 900 << 20  # A job sorts its lines in SQLite, which takes up to 1e9.

# For a list of prompts in one HTTP request.
MAX_CALL_CHOICES = 4096
MAX_CALL_PROMPT_TOKENS = 2**21

# Of a prompt before `truncate_prompt_tokens` cuts it, unless twice max_model_len is more.
MAX_UNTRUNCATED_TOKENS = 2**18

MIN_REPETITION_PENALTY = 1e-30  # Logits are divided by it, in float32.

MAX_ANSWER_VALUES = 2**23  # A request that asks for more is refused before it starts.
# `max_tokens` is often far more than an output will reach, and a chat has none by default. So an
# output is expected to end by this length, and its request fails if it comes to hold too much.
EXPECTED_OUTPUT_TOKENS = 4096
MAX_HELD_VALUES = 2**24
# A server, a job or a lazy call starts no more requests than are expected to hold this much.
MAX_VALUES_PER_REPLICA = 2**23
SMALL_ANSWER_VALUES = 2**17  # On a server, an answer up to this size never waits for that room.
MAX_WAITING_ANSWERS = 1024
# A stream is ended once this much of it waits for a client that is not reading, or for any cause.
MAX_UNREAD_VALUES = 2**18
MAX_UNSENT_VALUES = 2**21

# These two go by the memory that a token id and a choice's state take.
IDS_PER_VALUE = 8
_VALUES_PER_CHOICE = 8
_BYTES_PER_VALUE = 160
_EXPECTED_NUCLEUS_IDS = 64  # In the mask of a draw that a filter or a grammar has narrowed.


def check_params(params: SamplingParams) -> None:
    if params.repetition_penalty < MIN_REPETITION_PENALTY:
        problem = f"should be at least {MIN_REPETITION_PENALTY}, or logits would overflow"
        raise InvalidParameterError("repetition_penalty", problem)


def prompt_values(
    params: SamplingParams, prompt_tokens: int, *, is_chat: bool, repeats_prompt: bool = False
) -> int:
    """How many values an answer has about its prompts. A completion's choices each have them."""
    per_token = 0 if params.prompt_logprobs is None else params.prompt_logprobs + 1
    if repeats_prompt:
        per_token += 1
    copies = 1 if is_chat else params.n
    return per_token * prompt_tokens * copies


def most_values_per_token(params: SamplingParams) -> int:
    """At most how many values come with each generated token."""
    return _values_per_token(params, _most_mask_ids(params))


def expected_output_values(params: SamplingParams, max_tokens: int) -> int:
    """How many values a request's choices are expected to have about their tokens."""
    mask_ids = _most_mask_ids(params)
    has_share = params.top_p < 1 or params.typical_p < 1
    has_threshold = params.min_p or params.top_n_sigma or params.epsilon_cutoff or params.eta_cutoff
    if has_share or has_threshold or params.structured_outputs or not params.temperature:
        mask_ids = min(mask_ids, _EXPECTED_NUCLEUS_IDS)
    return _expected_tokens(params, max_tokens) * _values_per_token(params, mask_ids)


def expected_memory(params: SamplingParams, prompt_tokens: int, max_tokens: int) -> int:
    """All that a request is expected to hold when it ends, in values."""
    scores = prompt_values(params, prompt_tokens, is_chat=True)  # A result has them only once.
    token_ids = prompt_tokens + _expected_tokens(params, max_tokens)
    state = params.n * _VALUES_PER_CHOICE + ceil_div(token_ids, IDS_PER_VALUE)
    return state + scores + expected_output_values(params, max_tokens)


def values_in_bytes(count: int) -> int:
    return ceil_div(count, _BYTES_PER_VALUE)


def expected_expert_values(
    params: SamplingParams, prompt_tokens: int, max_tokens: int, bytes_per_token: int
) -> int:
    """What a request's routed experts are expected to take. Each choice has the prompt's too."""
    of_prompt = params.n * (prompt_tokens - params.routed_experts_prompt_start)
    return values_in_bytes(bytes_per_token * (of_prompt + _expected_tokens(params, max_tokens)))


def check_expert_values(values: int) -> None:
    if values > MAX_ANSWER_VALUES:
        problem = f"the experts could take over {MAX_ANSWER_VALUES * _BYTES_PER_VALUE >> 20} MiB"
        advice = "ask for fewer prompts or choices, or set routed_experts_prompt_start"
        raise InvalidParameterError("return_routed_experts", f"{problem}; {advice}")


def check_prompt_values(values: int, field: str) -> None:
    """A few bytes of request could otherwise ask for an answer that outgrows the memory."""
    _check_answer(values, field, "ask for fewer prompts, choices or logprobs")


def check_answer_values(values: int, can_stream: bool) -> None:
    """`values` counts the outputs too, so this is for an answer that is held until it is whole."""
    advice = "lower it, or stream" if can_stream else "lower it, n or logprobs"
    _check_answer(values, "max_tokens", advice)


def _check_answer(values: int, field: str, advice: str) -> None:
    if values > MAX_ANSWER_VALUES:
        problem = f"the answer could hold over {MAX_ANSWER_VALUES} logprobs and repeated tokens"
        raise InvalidParameterError(field, f"{problem}; {advice}")


def _expected_tokens(params: SamplingParams, max_tokens: int) -> int:
    length = min(max_tokens, max(EXPECTED_OUTPUT_TOKENS, params.min_tokens))
    return params.n * length


def _most_mask_ids(params: SamplingParams) -> int:
    return min(params.top_k, MAX_MASK_TOKENS) if params.top_k > 0 else MAX_MASK_TOKENS


def _values_per_token(params: SamplingParams, mask_ids: int) -> int:
    values = len(params.observers)
    if params.num_logprobs is not None:
        values += params.num_logprobs + 1
    if params.return_sampling_mask:
        values += mask_ids // IDS_PER_VALUE + 1
    return values


def allow_many_open_files() -> None:
    """The usual limit of 1,024 is too few for a server's connections, or a data set's files."""
    with contextlib.suppress(ValueError, OSError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
