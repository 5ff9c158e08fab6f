"""The lines of a job's files: OpenAI's batch format, and a short form for input."""

import io
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from samplepool.cluster.errors import PromptTooLongError
from samplepool.cluster.limits import MAX_OUTPUT_LINE_BYTES
from samplepool.cluster.model.tokenizer import Tokenizer
from samplepool.cluster.openai.requests import CHAT, COMPLETIONS
from samplepool.cluster.openai.responses.output import ResponseShapes
from samplepool.cluster.openai.responses.request import RESPONSES, ResponseOptions, as_chat
from samplepool.cluster.openai.shapes import TokenNames, response_body
from samplepool.cluster.outputs import RequestOutput
from samplepool.sampling.errors import InvalidParameterError

_NEEDED_BY_URL = {COMPLETIONS: "prompt", CHAT: "messages", RESPONSES: "input"}
_NUMBER = re.compile(rb'\{"id": "batch_req_(\d+)"')
_FINGERPRINT = re.compile(rb'"system_fingerprint": "([^"]*)"')
# Legal inside a JSON string, but some readers split lines at them.
_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")


@dataclass(frozen=True, kw_only=True)
class RequestOrigin:
    """The entry that a request came from, and all else that its output line needs."""

    number: int
    place: str
    custom_id: str
    is_chat: bool = False
    echo: bool = False
    return_tokens_as_token_ids: bool = False
    response_options: ResponseOptions | None = None  # For a request to /v1/responses.


def take_custom_id(fields: dict[str, Any], number: int) -> str:
    custom_id = fields.pop("custom_id", None)
    if type(custom_id) not in (str, int, type(None)):
        raise InvalidParameterError("custom_id", "should be a string or an integer")
    return str(number if custom_id is None else custom_id)


def body_of(fields: dict[str, Any]) -> tuple[Mapping[str, Any], ResponseOptions | None]:
    """In the short form, the entry itself is the request's body. A response's becomes a chat's."""
    if "body" not in fields and "url" not in fields:
        return fields, None
    if unknown := fields.keys() - {"method", "url", "body"}:
        raise InvalidParameterError(min(unknown), "unknown name beside body")
    if fields.get("method", "POST") != "POST":
        raise InvalidParameterError("method", "should be POST")
    url = fields.get("url")
    body = fields.get("body")
    if not isinstance(url, str) or url not in _NEEDED_BY_URL:
        raise InvalidParameterError("url", f"should be {COMPLETIONS}, {CHAT} or {RESPONSES}")
    needed = _NEEDED_BY_URL[url]
    if not isinstance(body, dict) or body.get(needed) is None:
        raise InvalidParameterError("body", f"should be an object with {needed}")
    return as_chat(body) if url == RESPONSES else (body, None)


def result_line(
    origin: RequestOrigin, model: str, result: RequestOutput, tokenizer: Tokenizer | None
) -> bytes:
    if result.error:
        return _error_line(origin, 500, result.error.code, result.error.message)
    if origin.response_options:
        return _response_line(origin, origin.response_options, model, result, tokenizer)
    body = response_body(
        result,
        tokenizer,
        request_id=str(origin.number),
        model=result.params.lora or model,
        is_chat=origin.is_chat,
        echo=origin.echo,
        tokens_as_ids=origin.return_tokens_as_token_ids,
    )
    # Each choice is encoded by itself, since a str can take four times the memory of its bytes.
    frame = _encode_line(origin, 200, body | {"choices": []}, error=None)
    head, opening, tail = frame.partition(b'"choices": [')
    line = io.BytesIO()
    line.write(head + opening)
    for index, choice in enumerate(body["choices"]):
        line.write(b", " if index else b"")
        line.write(_encode(choice))
        if line.tell() > MAX_OUTPUT_LINE_BYTES:
            return _too_large_line(origin)
    line.write(tail)
    return line.getvalue()


def refusal_line(origin: RequestOrigin, error: Exception) -> bytes:
    """For a request that never reached the pool."""
    if not isinstance(error, InvalidParameterError):
        return _error_line(origin, 500, "internal_error", repr(error)[:500])
    if error.field == "line":  # The entry as a whole is at fault.
        return _error_line(origin, 400, "invalid_request", error.problem)
    if origin.response_options:
        error = origin.response_options.as_written(error)
    code = error.code if isinstance(error, PromptTooLongError) else "invalid_request"
    return _error_line(origin, 400, code, str(error), error.field)


def number_of(line: bytes) -> int:
    match = _NUMBER.match(line)
    assert match
    return int(match[1])


def error_of(line: bytes) -> str | None:
    if line.endswith(b'"error": null}\n'):
        return None
    return str(json.loads(line)["error"]["message"])


def fingerprint_of(line: bytes) -> str | None:
    match = _FINGERPRINT.search(line)
    return match and match[1].decode()


def _response_line(
    origin: RequestOrigin,
    options: ResponseOptions,
    model: str,
    result: RequestOutput,
    tokenizer: Tokenizer | None,
) -> bytes:
    shapes = ResponseShapes(
        request_id=str(origin.number),
        model=result.params.lora or model,
        arrival_time=result.metrics.arrival_time,
        seed=result.seed,
        prompt_token_ids=result.prompt_token_ids,
        params=result.params,
        options=options,
        names=TokenNames(tokenizer, origin.return_tokens_as_token_ids),
    )
    # A job's output is the same however it was run.
    body = shapes.whole(replace(result, num_cached_tokens=0))
    line = _encode_line(origin, 200, body, error=None)
    return line if len(line) <= MAX_OUTPUT_LINE_BYTES else _too_large_line(origin)


def _too_large_line(origin: RequestOrigin) -> bytes:
    problem = f"its answer is over {MAX_OUTPUT_LINE_BYTES} bytes; ask for fewer logprobs"
    return _error_line(origin, 500, "too_large", problem)


def _error_line(
    origin: RequestOrigin, status: int, code: str, problem: str, field: str | None = None
) -> bytes:
    message = f"{origin.place}: {problem}"
    error = {"code": code, "message": message, "param": field, "line": origin.number}
    return _encode_line(origin, status, {"error": error}, error)


def _encode_line(origin: RequestOrigin, status: int, body: object, error: object) -> bytes:
    fields = {
        "id": f"batch_req_{origin.number}",
        "custom_id": origin.custom_id,
        "response": {"status_code": status, "request_id": origin.custom_id, "body": body},
        "error": error,
    }
    return _encode(fields) + b"\n"


def _encode(data: object) -> bytes:
    text = json.dumps(data, ensure_ascii=False)
    text = _LINE_BREAKS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
    # A lone surrogate from the input comes out as the JSON escape that it came in as.
    return text.encode(errors="backslashreplace")
