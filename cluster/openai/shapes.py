"""OpenAI's shapes for a result."""

import base64
import dataclasses
import io
import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samplepool.cluster.model.pieces import name_by_id
from samplepool.cluster.model.tokenizer import Tokenizer
from samplepool.cluster.openai.layout import CompletionLayout, Echo
from samplepool.cluster.outputs import CompletionOutput, RequestOutput, TokenLogprobs

MIN_LOGPROB = -9999.0  # OpenAI's stand-in for -inf, which JSON lacks.


@dataclasses.dataclass(frozen=True)
class TokenNames:
    """How logprobs write a token. `as_ids` is vLLM's `return_tokens_as_token_ids`."""

    tokenizer: Tokenizer | None
    as_ids: bool

    def name(self, token_id: int) -> str:
        if self.as_ids or self.tokenizer is None:
            return name_by_id(token_id)
        return self.tokenizer.pieces.name(token_id)

    def raw(self, token_id: int) -> bytes:
        return self.tokenizer.pieces[token_id].raw if self.tokenizer else b""


def response_body(
    result: RequestOutput,
    tokenizer: Tokenizer | None,
    *,
    request_id: str,
    model: str,
    is_chat: bool,
    echo: bool,
    tokens_as_ids: bool,
) -> dict[str, Any]:
    """A whole completion or chat completion. Nothing in it depends on the prefix cache."""
    names = TokenNames(tokenizer, tokens_as_ids)
    if is_chat:
        choices = [_chat_choice(result, output, names) for output in result.outputs]
    else:
        choices = _completion_choices(result, names, echo)
    for choice, output in zip(choices, result.outputs, strict=True):
        choice.update(choice_versions(result, output))
    completion_tokens = sum(len(output.token_ids) for output in result.outputs)
    body: dict[str, Any] = {
        "id": completion_id(request_id, is_chat),
        "object": "chat.completion" if is_chat else "text_completion",
        "created": int(result.metrics.arrival_time),
        "model": model,
        **provenance(result),
        "seed": result.seed,
        "choices": choices,
        "usage": usage(len(result.prompt_token_ids), completion_tokens),
    }
    body["usage"] |= reasoning_usage(output.num_reasoning_tokens for output in result.outputs)
    if result.prompt_logprobs is not None:
        scores = prompt_scores(result.prompt_logprobs)
        holders = [body] if is_chat else choices  # As in vLLM's server.
        for holder in holders:
            holder["prompt_logprobs"] = scores
    return body


def provenance(result: RequestOutput) -> dict[str, str]:
    """The fields that say what made a result. A pool's first weights have no version."""
    fields = {"system_fingerprint": result.system_fingerprint}
    if result.weight_version is not None:
        fields["weight_version"] = result.weight_version
    if result.lora_version is not None:
        fields["lora_version"] = result.lora_version
    return fields


def choice_versions(result: RequestOutput, output: CompletionOutput) -> dict[str, Any]:
    """A choice's `weight_versions`, unless the version that the result names made all of it."""
    if all(version == result.weight_version for _, version in output.weight_versions):
        return {}
    return {"weight_versions": [list(entry) for entry in output.weight_versions]}


def completion_id(request_id: str, is_chat: bool) -> str:
    return f"chatcmpl-{request_id}" if is_chat else f"cmpl-{request_id}"


def usage(prompt_tokens: int, completion_tokens: int) -> dict[str, int]:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }


def served_usage(prompt_tokens: int, completion_tokens: int, cached_tokens: int) -> dict[str, Any]:
    """Only the server counts cached tokens. A job's output is the same however it was run."""
    details = {"cached_tokens": cached_tokens}
    return {**usage(prompt_tokens, completion_tokens), "prompt_tokens_details": details}


def prompt_scores(positions: Sequence[TokenLogprobs | None]) -> list[Any]:
    # One call for all of a long prompt would hold the GIL for seconds.
    return [as_json_data(position) for position in positions]


def _chat_choice(
    result: RequestOutput, output: CompletionOutput, names: TokenNames
) -> dict[str, Any]:
    logprobs = chat_logprobs(output, result.params.logprobs or 0, names)
    return choice_of(output, logprobs, message=output.message)


def chat_delta(output: CompletionOutput) -> dict[str, Any]:
    delta: dict[str, Any] = {}
    if output.reasoning:
        delta["reasoning"] = output.reasoning
    if output.text or not (output.reasoning or output.tool_calls):
        delta["content"] = output.text
    if output.tool_calls:
        delta["tool_calls"] = [
            {"index": call.index, **call.as_dict()} for call in output.tool_calls
        ]
    return delta


def reasoning_usage(counts: Iterable[int | None]) -> dict[str, Any]:
    """What a usage gains if the choices, whose counts these are, have their reasoning apart."""
    known = [count for count in counts if count is not None]
    return {"completion_tokens_details": {"reasoning_tokens": sum(known)}} if known else {}


def chat_logprobs(
    output: CompletionOutput, alternatives: int, names: TokenNames
) -> dict[str, Any] | None:
    def entry(position: TokenLogprobs, token_id: int) -> dict[str, Any]:
        return {
            "token": names.name(token_id),
            "logprob": max(position[token_id].logprob, MIN_LOGPROB),
            "bytes": list(names.raw(token_id)),
        }

    if output.logprobs is None:
        return None
    content = []
    for token_id, position in zip(output.token_ids, output.logprobs, strict=False):
        # The drawn token comes first. If it is not among the best, it is one more than was asked.
        best = list(position)
        if len(best) > alternatives:
            del best[0]
        best.sort(key=lambda token: (position[token].rank, token))
        top = [entry(position, token) for token in best]
        content.append({**entry(position, token_id), "top_logprobs": top})
    return {"content": content}


def _completion_choices(
    result: RequestOutput, names: TokenNames, echo: bool
) -> list[dict[str, Any]]:
    layout = CompletionLayout(result, names.tokenizer)
    choices = []
    before: dict[str, list[Any]] = {}  # The prompt's table. Only its offsets differ by choice.
    for output in result.outputs:
        prompt = layout.echo(output) if echo else None
        echoed = prompt.text if prompt else ""
        table = None
        if output.logprobs is not None:
            offsets = layout.next_offsets(layout.start_offsets(len(echoed)), output)
            table = logprob_table(output.token_ids, output.logprobs, offsets, names)
            if prompt:
                before = before or prompt_table(result, prompt, names)
                before["text_offset"] = prompt.offsets
                table = {field: before[field] + table[field] for field in before}
        choices.append(choice_of(output, table, text=echoed + output.text))
    return choices


def prompt_table(result: RequestOutput, echo: Echo, names: TokenNames) -> dict[str, list[Any]]:
    return logprob_table(result.prompt_token_ids, result.prompt_logprobs or (), echo.offsets, names)


def logprob_table(
    token_ids: Sequence[int],
    positions: Sequence[TokenLogprobs | None],
    offsets: list[int],
    names: TokenNames,
) -> dict[str, list[Any]]:
    """A completion's `logprobs`, which has a list for each field and an item for each token."""
    token_logprobs = []
    top_logprobs = []
    for token_id, position in zip(token_ids, positions, strict=True):
        entries = position or {}  # A prompt's first token has none.
        logprobs = {token: max(entry.logprob, MIN_LOGPROB) for token, entry in entries.items()}
        token_logprobs.append(logprobs.get(token_id))
        by_name = {names.name(token): value for token, value in logprobs.items()}
        top_logprobs.append(by_name or None)
    return {
        "tokens": [names.name(token_id) for token_id in token_ids],
        "token_logprobs": token_logprobs,
        "top_logprobs": top_logprobs,
        "text_offset": offsets,
    }


def choice_of(output: CompletionOutput, logprobs: object, **content: object) -> dict[str, Any]:
    """`content` is the field that holds the text: `text`, `message` or `delta`."""
    choice = {
        "index": output.index,
        **content,
        "token_ids": output.token_ids,
        "logprobs": logprobs,
        "finish_reason": output.finish_reason,
        "stop_reason": output.stop_reason,
    }
    if output.sampling_mask is not None:
        choice["sampling_mask"] = as_json_data(output.sampling_mask)
    if output.observations is not None:
        choice["observations"] = as_json_data(output.observations)
    if output.routed_experts is not None:
        choice["routed_experts"] = _as_base64(output.routed_experts)
    return choice


def _as_base64(array: NDArray[Any]) -> str:
    """The bytes of a .npy file, as vLLM's server writes them."""
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return base64.b64encode(file.getbuffer()).decode()


def as_json_data(value: object) -> Any:
    """Results as strict JSON data. A number that is not finite becomes null."""

    def fields_of(item: Any) -> Any:
        if isinstance(item, np.ndarray):
            return item.tolist()
        if not dataclasses.is_dataclass(item):
            return item.model_dump()
        return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}

    return json.loads(json.dumps(value, default=fields_of), parse_constant=lambda _: None)
