"""The lines of a job's files: OpenAI's batch format, and a short form for input."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from samplepool.cluster.model.tokenizer import Tokenizer
from samplepool.cluster.openai.requests import CHAT, COMPLETIONS
from samplepool.cluster.openai.shapes import response_body
from samplepool.cluster.outputs import RequestOutput
from samplepool.sampling.errors import InvalidParameterError

_NUMBER = re.compile(rb'\{"id": "batch_req_(\d+)"')
_FINGERPRINT = re.compile(rb'"system_fingerprint": "([^"]*)"')
# Legal inside a JSON string, but some readers split lines at them.
_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")


@dataclass(frozen=True)
class Line:
    """Where a request came from, and how to answer it."""

    number: int
    place: str
    custom_id: str
    is_chat: bool = False
    echo: bool = False


def take_custom_id(entry: dict[str, Any], number: int) -> str:
    custom_id = entry.pop("custom_id", None)
    if type(custom_id) not in (str, int, type(None)):
        raise InvalidParameterError("custom_id", "should be a string or an integer")
    return str(number if custom_id is None else custom_id)


def body_of(entry: dict[str, Any]) -> Mapping[str, Any]:
    if "body" not in entry and "url" not in entry:
        return entry
    for name in sorted(entry.keys() - {"method", "url", "body"}):
        raise InvalidParameterError(name, "unknown name beside body")
    if entry.get("method", "POST") != "POST":
        raise InvalidParameterError("method", "should be POST")
    url, body = entry.get("url"), entry.get("body")
    if url not in (COMPLETIONS, CHAT):
        raise InvalidParameterError("url", f"should be {COMPLETIONS} or {CHAT}")
    needed = "messages" if url == CHAT else "prompt"
    if not isinstance(body, dict) or body.get(needed) is None:
        raise InvalidParameterError("body", f"should be an object with {needed}")
    return body


def answer(line: Line, model: str, result: RequestOutput, tokenizer: Tokenizer | None) -> bytes:
    if result.error:
        return _failure(line, 500, result.error.code, result.error.message, None)
    body = response_body(
        result,
        tokenizer,
        request_id=str(line.number),
        model=model,
        is_chat=line.is_chat,
        echo=line.echo,
    )
    return _envelope(line, 200, body, None)


def refusal(line: Line, error: Exception) -> bytes:
    if not isinstance(error, InvalidParameterError):
        return _failure(line, 500, "internal_error", repr(error)[:500], None)
    problem = error.problem if error.field == "line" else str(error)
    field = None if error.field == "line" else error.field
    return _failure(line, 400, "invalid_request", problem, field)


def number_of(encoded: bytes) -> int:
    match = _NUMBER.match(encoded)
    assert match
    return int(match[1])


def error_of(encoded: bytes) -> str | None:
    if encoded.endswith(b'"error": null}\n'):
        return None
    return str(json.loads(encoded)["error"]["message"])


def fingerprint_of(encoded: bytes) -> str | None:
    match = _FINGERPRINT.search(encoded)
    return match and match[1].decode()


def _failure(line: Line, status: int, code: str, problem: str, field: str | None) -> bytes:
    message = f"{line.place}: {problem}"
    error = {"code": code, "message": message, "param": field, "line": line.number}
    return _envelope(line, status, {"error": error}, error)


def _envelope(line: Line, status: int, body: object, error: object) -> bytes:
    entry = {
        "id": f"batch_req_{line.number}",
        "custom_id": line.custom_id,
        "response": {"status_code": status, "request_id": line.custom_id, "body": body},
        "error": error,
    }
    text = json.dumps(entry, ensure_ascii=False)
    text = _LINE_BREAKS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
    # A lone surrogate from the input comes out as the JSON escape that it came in as.
    return text.encode(errors="backslashreplace") + b"\n"
