"""A call to either completion route: its prompts, and how to answer it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from samplepool.cluster.client import PoolClient
from samplepool.cluster.openai.requests import Request, read_request, take_prompt, take_switch
from samplepool.cluster.requests.state import RequestState
from samplepool.cluster.server.chats import check_chat
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.params import SamplingParams
from samplepool.sampling.results import MAX_MASK_TOKENS
from samplepool.sampling.validation import unknown_name

MAX_CHOICES = 4096  # Over all of a call's prompts.
MAX_PROMPT_TOKENS = 2**21  # The same.
MAX_REPORTED = 2**23  # Logprobs, mask entries and echoed tokens that an answer may have to hold.

LEAST_REPETITION_PENALTY = 1e-30  # Logits are divided by it, in float32.

_IDS_PER_LOGPROB = 8  # By the memory that they take.
# The field that we check, and those of OpenAI's that it may have come from.
_SOURCES = {
    "prompt": "messages",
    "prompt_token_ids": "prompt",
    "max_tokens": "max_completion_tokens",
    "structured_outputs": "response_format",
}


@dataclass(frozen=True)
class Call:
    request: Request  # The first prompt's. The others differ only in that.
    records: list[RequestState]
    stream: bool
    include_usage: bool
    continuous_usage: bool

    @property
    def params(self) -> SamplingParams:
        return self.records[0].params

    @property
    def prompt_tokens(self) -> int:
        return sum(len(record.prompt_token_ids) for record in self.records)

    @property
    def per_token(self) -> int:
        """At most how many values come with each generated token."""
        params = self.params
        mask = min(params.top_k if params.top_k > 0 else MAX_MASK_TOKENS, MAX_MASK_TOKENS)
        logprobs = 0 if params.logprobs is None else params.logprobs + 1
        mask = (mask // _IDS_PER_LOGPROB + 1) * params.return_sampling_mask
        return logprobs + mask + len(params.observers)

    @property
    def about_prompts(self) -> int:
        """How many values the answer has about the prompts. Each choice repeats them."""
        scores, request = self.params.prompt_logprobs, self.request
        each = (0 if scores is None else scores + 1) + (request.echo or request.return_token_ids)
        return each * self.prompt_tokens * (1 if request.is_chat else self.params.n)


@dataclass(frozen=True)
class Reader:
    pool: PoolClient
    defaults: Mapping[str, Any]

    def read(self, body: dict[str, Any], is_chat: bool, given_id: str | None, at: float) -> Call:
        """`given_id` is what `request_ids` is to a `Pool`, and `custom_id` to a job."""
        try:
            return self._read(dict(body), is_chat, given_id, at)
        except InvalidParameterError as error:
            raise _as_written(error, body) from None

    def _read(self, body: dict[str, Any], is_chat: bool, given_id: str | None, at: float) -> Call:
        needed, other = ("messages", "prompt") if is_chat else ("prompt", "messages")
        if other in body or needed not in body:
            raise InvalidParameterError(needed, f"is required on this route, without {other}")
        check_chat(body)
        stream = take_switch(body, "stream")
        usage = _read_stream_options(body.pop("stream_options", {}), stream)
        first, *others = _prompts(body[needed]) if needed == "prompt" else [body[needed]]
        request = read_request({**body, needed: first}, self.defaults)
        params = request.params(self.pool)
        if params.n * (1 + len(others)) > MAX_CHOICES:
            raise InvalidParameterError("n", f"times the number of prompts is over {MAX_CHOICES}")
        if params.repetition_penalty < LEAST_REPETITION_PENALTY:
            problem = f"should be at least {LEAST_REPETITION_PENALTY}, or logits would overflow"
            raise InvalidParameterError("repetition_penalty", problem)

        records, tokens = [], 0
        for index, prompt in enumerate([first, *others]):
            own_id = f"{given_id}-{index}" if given_id and others else given_id
            try:
                read = take_prompt({**body, "prompt": prompt}) if index else request.prompt
                records.append(self.pool.admit(read, params, own_id, at))
            except InvalidParameterError as error:
                where = f" (in the prompt at index {index})" * bool(others)
                raise InvalidParameterError(error.field, error.problem + where) from None
            records[-1].streaming = stream
            if (tokens := tokens + len(records[-1].prompt_token_ids)) > MAX_PROMPT_TOKENS:
                raise InvalidParameterError("prompt", f"has over {MAX_PROMPT_TOKENS} tokens in all")
        return _within_limits(Call(request, records, stream, *usage))


def _prompts(prompt: object) -> list[Any]:
    if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)):
        return [prompt]
    if len(prompt) > MAX_CHOICES:
        raise InvalidParameterError("prompt", f"should hold at most {MAX_CHOICES} prompts")
    return prompt


def _read_stream_options(options: object, stream: bool) -> tuple[bool, bool]:
    known = ("include_usage", "continuous_usage_stats", "include_obfuscation")
    if not isinstance(options, dict) or (options and not stream):
        raise InvalidParameterError("stream_options", "should be an object, and needs stream")
    given = {name: value for name, value in options.items() if value is not None}
    try:
        include_usage, continuous, _ = (take_switch(given, name) for name in known)
        for name in given:
            raise unknown_name(name, known)
    except InvalidParameterError as error:
        raise InvalidParameterError("stream_options", str(error)) from None
    return include_usage, include_usage and continuous


def _within_limits(call: Call) -> Call:
    """A few bytes of request could otherwise ask for an answer that outgrows the memory."""
    problem = f"the answer could hold over {MAX_REPORTED} logprobs and repeated tokens"
    if call.about_prompts > MAX_REPORTED:
        scored = "n" if call.params.prompt_logprobs is None else "prompt_logprobs"
        field = "echo" if call.request.echo else scored
        raise InvalidParameterError(field, f"{problem}; ask for fewer prompts, choices or logprobs")
    tokens = call.params.n * sum(record.max_tokens for record in call.records)
    if not call.stream and call.about_prompts + tokens * call.per_token > MAX_REPORTED:
        raise InvalidParameterError("max_tokens", f"{problem}; lower it, or stream")
    return call


def _as_written(error: InvalidParameterError, body: Mapping[str, Any]) -> InvalidParameterError:
    source = _SOURCES.get(error.field)
    if error.field == "logprobs" and body.get("logprobs") is True and "top_logprobs" in body:
        return InvalidParameterError("top_logprobs", error.problem)
    if source and source in body and error.field not in body:
        return InvalidParameterError(source, error.problem)
    return error
