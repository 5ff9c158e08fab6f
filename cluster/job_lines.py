"""The lines of a job's files: OpenAI's batch format, and a short form for input."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from samplepool.cluster import openai_shapes
from samplepool.cluster.admission import Chat, Prompt
from samplepool.cluster.outputs import RequestOutput
from samplepool.cluster.tokenizer import Tokenizer
from samplepool.sampling.errors import InvalidParameterError

_COMPLETIONS, _CHAT = "/v1/completions", "/v1/chat/completions"
# OpenAI's fields that we do not apply, each with the values that ask for nothing.
_INERT: dict[str, tuple[object, ...]] = {
    "stream": (False,),
    "best_of": (1,),
    "suffix": ("",),
    "tools": ([],),
    "tool_choice": ("none",),
}
_LABELS = ("model", "user", "metadata")  # They describe a request and do not change its output.


@dataclass(frozen=True)
class Line:
    """Where a request came from, and how to answer it."""

    number: int
    custom_id: str
    is_chat: bool = False
    echo: bool = False


def load_object(text: str) -> dict[str, Any]:
    try:
        text.encode()
        entry = json.loads(text, object_pairs_hook=_without_repeats)
    except UnicodeEncodeError:
        raise InvalidParameterError("line", "has bytes that are not UTF-8") from None
    except json.JSONDecodeError as error:
        problem = f"is not one JSON object: {error.msg} at column {error.pos + 1}"
        raise InvalidParameterError("line", problem) from None
    except InvalidParameterError:
        raise
    except (RecursionError, ValueError):
        raise InvalidParameterError("line", "is nested too deeply, or has a huge number") from None
    if not isinstance(entry, dict):
        raise InvalidParameterError("line", "should be a JSON object")
    return entry


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entry: dict[str, Any] = {}
    for name, value in pairs:
        if name in entry:
            raise InvalidParameterError(name, "is given twice")
        entry[name] = value
    return entry


def take_custom_id(entry: dict[str, Any], number: int) -> str:
    custom_id = entry.pop("custom_id", None)
    if type(custom_id) not in (str, int, type(None)):
        raise InvalidParameterError("custom_id", "should be a string or an integer")
    return str(number if custom_id is None else custom_id)


def read_request(entry: dict[str, Any]) -> tuple[Prompt | Chat, dict[str, Any]]:
    """The prompt and the sampling fields. As in OpenAI's API, a null field is a missing one."""
    body = _unwrap(entry) if "body" in entry or "url" in entry else entry
    fields = {name: value for name, value in body.items() if value is not None}
    for name in _LABELS:
        fields.pop(name, None)
    for name, harmless in _INERT.items():
        if name in fields and fields.pop(name) not in harmless:
            raise InvalidParameterError(name, "not supported in a job")
    openai_shapes.translate_fields(fields, is_chat="messages" in fields)

    if sum(name in fields for name in ("prompt", "prompt_token_ids", "messages")) != 1:
        raise InvalidParameterError("prompt", "give either a prompt or messages")
    if "messages" in fields:
        return Chat(fields.pop("messages"), fields.pop("chat_template_kwargs", {})), fields
    prompt = fields.pop("prompt" if "prompt" in fields else "prompt_token_ids")
    if isinstance(prompt, list) and all(isinstance(item, int) for item in prompt):
        return {"prompt_token_ids": prompt}, fields
    if not isinstance(prompt, str):
        raise InvalidParameterError("prompt", "should be one text or one list of token ids")
    return prompt, fields


def take_echo(fields: dict[str, Any], is_chat: bool) -> bool:
    """Whether to repeat the prompt. Its logprobs then come along with the output's."""
    echo = fields.pop("echo", False)
    if echo not in (False, not is_chat):
        raise InvalidParameterError("echo", "should be false, or true for a completion")
    if echo and fields.get("logprobs") is not None:
        fields.setdefault("prompt_logprobs", fields["logprobs"])
    return bool(echo)


def _unwrap(entry: dict[str, Any]) -> Mapping[str, Any]:
    for name in sorted(entry.keys() - {"method", "url", "body"}):
        raise InvalidParameterError(name, "unknown name beside body")
    if entry.get("method", "POST") != "POST":
        raise InvalidParameterError("method", "should be POST")
    url, body = entry.get("url"), entry.get("body")
    if url not in (_COMPLETIONS, _CHAT):
        raise InvalidParameterError("url", f"should be {_COMPLETIONS} or {_CHAT}")
    needed = "messages" if url == _CHAT else "prompt"
    if not isinstance(body, dict) or body.get(needed) is None:
        raise InvalidParameterError("body", f"should be an object with {needed}")
    return body


def answer(
    line: Line, model: str, result: RequestOutput, tokenizer: Tokenizer | None
) -> dict[str, Any]:
    if result.error:
        return _failure(line, 500, result.error.code, result.error.message, None)
    choices = [
        openai_shapes.chat_choice(result, output, tokenizer)
        if line.is_chat
        else openai_shapes.completion_choice(result, output, tokenizer, line.echo)
        for output in result.outputs
    ]
    read, written = len(result.prompt_token_ids), sum(len(o.token_ids) for o in result.outputs)
    body: dict[str, Any] = {
        "id": f"{'chatcmpl' if line.is_chat else 'cmpl'}-{line.number}",
        "object": "chat.completion" if line.is_chat else "text_completion",
        "created": int(result.metrics.arrival_time),
        "model": model,
        "system_fingerprint": result.system_fingerprint,
        "seed": result.seed,
        "choices": choices,
        "usage": {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
        },
    }
    if result.prompt_logprobs is not None:
        scores = openai_shapes.as_json_data(result.prompt_logprobs)
        for holder in [body] if line.is_chat else choices:  # As in vLLM's server.
            holder["prompt_logprobs"] = scores
    return _envelope(line, 200, body, None)


def refusal(line: Line, error: InvalidParameterError) -> dict[str, Any]:
    problem = error.problem if error.field == "line" else str(error)
    field = None if error.field == "line" else error.field
    return _failure(line, 400, "invalid_request", problem, field)


def _failure(line: Line, status: int, code: str, problem: str, field: str | None) -> dict[str, Any]:
    message = f"line {line.number}: {problem}"
    error = {"code": code, "message": message, "param": field, "line": line.number}
    return _envelope(line, status, {"error": error}, error)


def _envelope(line: Line, status: int, body: object, error: object) -> dict[str, Any]:
    return {
        "id": f"batch_req_{line.number}",
        "custom_id": line.custom_id,
        "response": {"status_code": status, "request_id": line.custom_id, "body": body},
        "error": error,
    }
