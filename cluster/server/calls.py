"""A call for a completion or a response: its prompts, and how to answer it."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from samplepool.cluster import limits
from samplepool.cluster.client import PoolClient
from samplepool.cluster.errors import AdmissionCancelledError, PromptTooLongError
from samplepool.cluster.limits import MAX_CALL_CHOICES, MAX_CALL_PROMPT_TOKENS
from samplepool.cluster.model.prompts import WithOutput
from samplepool.cluster.openai.requests import (
    OpenAIRequest,
    read_request,
    refuse_remaining,
    take_prompt,
    take_switch,
)
from samplepool.cluster.openai.responses.request import ResponseOptions, as_chat
from samplepool.cluster.requests.state import RequestState
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.params import SamplingParams

_MAX_USER_LENGTH = 200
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
    user: str = ""  # Who a client says it calls for. Users take turns as clients do.
    response_options: ResponseOptions | None = None  # For a call to /v1/responses.

    @property
    def holds_answer(self) -> bool:
        """Whether the server keeps it until it is whole. A response's last event repeats it all."""
        return not self.stream or self.response_options is not None

    @property
    def params(self) -> SamplingParams:
        return self.states[0].params

    @property
    def prompt_tokens(self) -> int:
        return sum(len(state.prompt_token_ids) for state in self.states)

    @property
    def values_per_token(self) -> int:
        """At most how many values come with each generated token."""
        return limits.most_values_per_token(self.params)

    @property
    def prompt_values(self) -> int:
        repeated = self.response_options.repeated_values if self.response_options else 0
        return repeated + self.request.prompt_values(self.params, self.prompt_tokens)

    @property
    def expert_values(self) -> int:
        return sum(state.expert_values for state in self.states)

    @property
    def expected_values(self) -> int:
        """How many values the server expects to hold at once, until the answer has been sent."""
        if not self.holds_answer:
            return self.prompt_values + self.expert_values
        lengths = (state.max_tokens for state in self.states)
        outputs = sum(limits.expected_output_values(self.params, length) for length in lengths)
        return self.prompt_values + self.expert_values + outputs


@dataclass(frozen=True)
class CallParser:
    """Turns a body into a call. It tokenizes, so it must not run on the event loop."""

    pool: PoolClient
    defaults: Mapping[str, Any]

    def parse(
        self,
        body: dict[str, Any],
        is_chat: bool,
        given_id: str | None,
        arrived: float,
        cancelled: threading.Event,
        response_options: ResponseOptions | None = None,
    ) -> CompletionCall:
        """Raises InvalidParameterError, which names the field as the client wrote it.

        A seed is derived from `given_id`, as from a `Pool`'s request id or a job's custom_id.
        Once `cancelled` is set, it may end early with AdmissionCancelledError.
        """
        try:
            call = self._parse(dict(body), is_chat, given_id, arrived, cancelled)
            call = replace(call, response_options=response_options)
            _check_answer_size(call)
            return call
        except PromptTooLongError as error:
            # These are OpenAI's words, by which libraries such as LiteLLM know the error.
            limit = f"This model's maximum context length is {self.pool.info.max_model_len} tokens"
            field = _name_as_written(error.field, body)
            raise PromptTooLongError(field, f"{error.problem}. {limit}") from None
        except InvalidParameterError as error:
            field = _name_as_written(error.field, body)
            raise InvalidParameterError(field, error.problem) from None

    def parse_response(
        self, body: dict[str, Any], given_id: str | None, arrived: float, cancelled: threading.Event
    ) -> CompletionCall:
        """The same for a body of /v1/responses, which runs as a chat."""
        chat, options = as_chat(body)
        try:
            return self.parse(chat, True, given_id, arrived, cancelled, options)
        except InvalidParameterError as error:
            raise options.as_written(error) from None

    def _parse(
        self,
        body: dict[str, Any],
        is_chat: bool,
        given_id: str | None,
        arrived: float,
        cancelled: threading.Event,
    ) -> CompletionCall:
        prompt_field = _require_prompt_field(body, is_chat)
        stream = take_switch(body, "stream")
        include_usage, continuous_usage = _take_stream_options(body, stream)
        prompts = [body["messages"]] if is_chat else _prompts(body["prompt"])
        given_output = _take_given_output(body, is_chat, len(prompts))
        request = read_request({**body, prompt_field: prompts[0]}, self.defaults)
        params = request.params(self.pool)
        if params.n * len(prompts) > MAX_CALL_CHOICES:
            problem = f"times the number of prompts is over {MAX_CALL_CHOICES}"
            raise InvalidParameterError("n", problem)
        first_prompt = request.prompt_for(self.pool)
        if given_output is not None:
            assert not isinstance(first_prompt, WithOutput)
            first_prompt = WithOutput(first_prompt, given_output)

        def admit(index: int) -> RequestState:
            if cancelled.is_set():
                raise AdmissionCancelledError
            prompt = take_prompt({**body, "prompt": prompts[index]}) if index else first_prompt
            request_id = f"{given_id}-{index}" if given_id and len(prompts) > 1 else given_id
            state = self.pool.admit(prompt, params, request_id, arrived, cancelled)
            state.streaming = stream
            return state

        user = body.get("safety_identifier") or body.get("user")
        return CompletionCall(
            request=request,
            states=_admit_each(admit, len(prompts)),
            stream=stream,
            include_usage=include_usage,
            continuous_usage=continuous_usage,
            user=user[:_MAX_USER_LENGTH] if isinstance(user, str) else "",
        )


def count_choices(body: Mapping[str, Any]) -> int:
    """How many choices a body that has not been checked yet asks for, over all its prompts."""
    n = body.get("n")
    return len(_as_list_of_prompts(body.get("prompt"))) * (n if isinstance(n, int) else 1)


def _require_prompt_field(body: Mapping[str, Any], is_chat: bool) -> str:
    needed = "messages" if is_chat else "prompt"
    other = "prompt" if is_chat else "messages"
    if other in body or needed not in body:
        raise InvalidParameterError(needed, f"is required on this route, without {other}")
    return needed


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
        if tokens > MAX_CALL_PROMPT_TOKENS:
            problem = f"has over {MAX_CALL_PROMPT_TOKENS} tokens in all"
            raise InvalidParameterError("prompt", problem)
    return states


def _prompts(prompt: object) -> list[Any]:
    prompts = _as_list_of_prompts(prompt)
    if len(prompts) > MAX_CALL_CHOICES:
        raise InvalidParameterError("prompt", f"should hold at most {MAX_CALL_CHOICES} prompts")
    return prompts


def _as_list_of_prompts(prompt: object) -> list[Any]:
    """The field holds one prompt, as text or as token ids, or a list of prompts."""
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        return prompt
    return [prompt]


def _take_given_output(body: dict[str, Any], is_chat: bool, prompt_count: int) -> list[int] | None:
    """The output to go on from. The pool checks its ids."""
    field = "output_token_ids"
    token_ids = body.pop(field, None)
    if token_ids is None:
        return None
    if is_chat or prompt_count > 1:
        raise InvalidParameterError(field, "needs a completion with a single prompt")
    if not isinstance(token_ids, list):
        raise InvalidParameterError(field, "should be a list of integers")
    return token_ids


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
    """Strangers share a server, so it counts on every choice reaching `max_tokens`."""
    call.request.check_prompt_values(call.params, call.prompt_tokens)
    limits.check_expert_values(call.expert_values)
    if call.holds_answer:
        tokens = call.params.n * sum(state.max_tokens for state in call.states)
        values = call.prompt_values + tokens * call.values_per_token
        limits.check_answer_values(values, can_stream=call.response_options is None)


def _name_as_written(field: str, body: Mapping[str, Any]) -> str:
    if field == "logprobs" and body.get("logprobs") is True and "top_logprobs" in body:
        return "top_logprobs"
    openai_name = _OPENAI_NAMES.get(field)
    if openai_name and openai_name in body and field not in body:
        return openai_name
    return field
