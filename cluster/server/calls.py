"""A call to either completion route: its prompts, and how to answer it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from samplepool.cluster.client import PoolClient
from samplepool.cluster.openai.requests import (
    OpenAIRequest,
    read_request,
    refuse_remaining,
    take_prompt,
    take_switch,
)
from samplepool.cluster.requests.state import RequestState
from samplepool.cluster.server.chats import check_chat
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.params import SamplingParams
from samplepool.sampling.results import MAX_MASK_TOKENS

# These three are limits for all of a call's prompts together.
MAX_CHOICES = 4096
MAX_PROMPT_TOKENS = 2**21
MAX_ANSWER_VALUES = 2**23  # Logprobs, mask entries and echoed tokens.

MIN_REPETITION_PENALTY = 1e-30  # Logits are divided by it, in float32.

_IDS_PER_LOGPROB = 8  # By the memory that they take.
# For a field that an error may name, the one of OpenAI's that it may have been made from.
_OPENAI_NAMES = {
    "prompt": "messages",
    "prompt_token_ids": "prompt",
    "max_tokens": "max_completion_tokens",
    "structured_outputs": "response_format",
}


@dataclass(frozen=True, kw_only=True)
class CompletionCall:
    request: OpenAIRequest  # It has the first prompt. All other fields hold for every prompt.
    states: list[RequestState]  # One for each prompt, admitted and not yet submitted.
    stream: bool
    include_usage: bool
    continuous_usage: bool

    @property
    def params(self) -> SamplingParams:
        return self.states[0].params

    @property
    def prompt_tokens(self) -> int:
        return sum(len(state.prompt_token_ids) for state in self.states)

    @property
    def values_per_token(self) -> int:
        """At most how many values come with each generated token."""
        params = self.params
        values = len(params.observers)
        if params.logprobs is not None:
            values += params.logprobs + 1
        if params.return_sampling_mask:
            mask_ids = min(params.top_k, MAX_MASK_TOKENS) if params.top_k > 0 else MAX_MASK_TOKENS
            values += mask_ids // _IDS_PER_LOGPROB + 1
        return values

    @property
    def prompt_values(self) -> int:
        """How many values the answer has about the prompts. A completion's choices repeat them."""
        per_token = 0
        if self.params.prompt_logprobs is not None:
            per_token += self.params.prompt_logprobs + 1
        if self.request.echo or self.request.return_token_ids:
            per_token += 1
        copies = 1 if self.request.is_chat else self.params.n
        return per_token * self.prompt_tokens * copies


@dataclass(frozen=True)
class CallParser:
    """Turns a body into a call. It tokenizes, so it must not run on the event loop."""

    pool: PoolClient
    defaults: Mapping[str, Any]

    def parse(
        self, body: dict[str, Any], is_chat: bool, given_id: str | None, arrived: float
    ) -> CompletionCall:
        """Raises InvalidParameterError, which names the field as the client wrote it.

        A seed is derived from `given_id`, as from a `Pool`'s request id or a job's custom_id.
        """
        try:
            return self._parse(dict(body), is_chat, given_id, arrived)
        except InvalidParameterError as error:
            raise _as_written(error, body) from None

    def _parse(
        self, body: dict[str, Any], is_chat: bool, given_id: str | None, arrived: float
    ) -> CompletionCall:
        prompt_field = _require_prompt_field(body, is_chat)
        check_chat(body)
        stream = take_switch(body, "stream")
        include_usage, continuous_usage = _take_stream_options(body, stream)
        prompts = [body["messages"]] if is_chat else _prompts(body["prompt"])
        request = read_request({**body, prompt_field: prompts[0]}, self.defaults)
        params = request.params(self.pool)
        _check_params(params, len(prompts))

        def admit(index: int) -> RequestState:
            prompt = take_prompt({**body, "prompt": prompts[index]}) if index else request.prompt
            request_id = f"{given_id}-{index}" if given_id and len(prompts) > 1 else given_id
            state = self.pool.admit(prompt, params, request_id, arrived)
            state.streaming = stream
            return state

        call = CompletionCall(
            request=request,
            states=_admit_each(admit, len(prompts)),
            stream=stream,
            include_usage=include_usage,
            continuous_usage=continuous_usage,
        )
        _check_answer_size(call)
        return call


def _require_prompt_field(body: Mapping[str, Any], is_chat: bool) -> str:
    needed = "messages" if is_chat else "prompt"
    other = "prompt" if is_chat else "messages"
    if other in body or needed not in body:
        raise InvalidParameterError(needed, f"is required on this route, without {other}")
    return needed


def _check_params(params: SamplingParams, prompt_count: int) -> None:
    if params.n * prompt_count > MAX_CHOICES:
        raise InvalidParameterError("n", f"times the number of prompts is over {MAX_CHOICES}")
    if params.repetition_penalty < MIN_REPETITION_PENALTY:
        problem = f"should be at least {MIN_REPETITION_PENALTY}, or logits would overflow"
        raise InvalidParameterError("repetition_penalty", problem)


def _admit_each(admit: Callable[[int], RequestState], prompt_count: int) -> list[RequestState]:
    """It stops as soon as the prompts are too long in all. An error says which prompt it is in."""
    states = []
    tokens = 0
    for index in range(prompt_count):
        try:
            state = admit(index)
        except InvalidParameterError as error:
            where = f" (in the prompt at index {index})" if prompt_count > 1 else ""
            raise type(error)(error.field, error.problem + where) from None
        states.append(state)
        tokens += len(state.prompt_token_ids)
        if tokens > MAX_PROMPT_TOKENS:
            raise InvalidParameterError("prompt", f"has over {MAX_PROMPT_TOKENS} tokens in all")
    return states


def _prompts(prompt: object) -> list[Any]:
    """The field holds one prompt, as text or as token ids, or a list of prompts."""
    if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)):
        return [prompt]
    if len(prompt) > MAX_CHOICES:
        raise InvalidParameterError("prompt", f"should hold at most {MAX_CHOICES} prompts")
    return prompt


def _take_stream_options(body: dict[str, Any], stream: bool) -> tuple[bool, bool]:
    """Whether to send the usage at the end, and whether also with every chunk."""
    options = body.pop("stream_options", {})
    known = ("include_usage", "continuous_usage_stats", "include_obfuscation")
    if not isinstance(options, dict) or (options and not stream):
        raise InvalidParameterError("stream_options", "should be an object, and needs stream")
    given = {name: value for name, value in options.items() if value is not None}
    try:
        include_usage = take_switch(given, "include_usage")
        continuous = take_switch(given, "continuous_usage_stats")
        take_switch(given, "include_obfuscation")  # It is checked, and has no effect.
        refuse_remaining(given, known)
    except InvalidParameterError as error:
        raise InvalidParameterError("stream_options", str(error)) from None
    return include_usage, include_usage and continuous


def _check_answer_size(call: CompletionCall) -> None:
    """A few bytes of request could otherwise ask for an answer that outgrows the memory."""
    problem = f"the answer could hold over {MAX_ANSWER_VALUES} logprobs and repeated tokens"
    if call.prompt_values > MAX_ANSWER_VALUES:
        scored = "n" if call.params.prompt_logprobs is None else "prompt_logprobs"
        field = "echo" if call.request.echo else scored
        raise InvalidParameterError(field, f"{problem}; ask for fewer prompts, choices or logprobs")
    tokens = call.params.n * sum(state.max_tokens for state in call.states)
    if not call.stream and call.prompt_values + tokens * call.values_per_token > MAX_ANSWER_VALUES:
        raise InvalidParameterError("max_tokens", f"{problem}; lower it, or stream")


def _as_written(error: InvalidParameterError, body: Mapping[str, Any]) -> InvalidParameterError:
    openai_name = _OPENAI_NAMES.get(error.field)
    if error.field == "logprobs" and body.get("logprobs") is True and "top_logprobs" in body:
        return InvalidParameterError("top_logprobs", error.problem)
    if openai_name and openai_name in body and error.field not in body:
        return InvalidParameterError(openai_name, error.problem)
    return error
