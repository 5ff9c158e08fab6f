"""The columns that sampling adds to a table, with a row for each choice."""

import json
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from samplepool.cluster.jobs.inputs.parquet_files import import_arrow
from samplepool.cluster.outputs import RequestOutput


class AnswerRow(NamedTuple):
    """The fields are named as the columns are."""

    generated_text: str | None = None
    generated_tokens: list[int] | None = None
    finish_reason: str | None = "error"
    seed: int | None = None
    error: str | None = None
    # A table has these only if its requests can fill them.
    generated_reasoning: str | None = None
    generated_tool_calls: str | None = None  # As JSON.
    generated_logprobs: list[float] | None = None


ALWAYS = AnswerRow._fields[:5]
OPTIONAL = AnswerRow._fields[5:]


def answer_columns(optional: Collection[str]) -> list[str]:
    return [*ALWAYS, *(name for name in OPTIONAL if name in optional)]


def kept_names(own: Sequence[str], added: Sequence[str]) -> list[str]:
    """The input's columns. One whose name is taken, as after an earlier pass, gets a prefix."""
    taken = {*own, *added}
    names = []
    for name in own:
        if name in added:
            while name in taken:
                name = f"input_{name}"
            taken.add(name)
        names.append(name)
    return names


def rows_of_result(result: RequestOutput) -> list[AnswerRow]:
    if result.error:
        return [AnswerRow(error=result.error.message)]
    rows = []
    for output in result.outputs:
        drawn = zip(output.token_ids, output.logprobs or (), strict=False)
        logprobs = [position[token_id].logprob for token_id, position in drawn]
        rows.append(
            AnswerRow(
                generated_text=output.text,
                generated_tokens=output.token_ids,
                finish_reason=output.finish_reason,
                seed=_signed(result.seed),
                generated_reasoning=output.reasoning,
                generated_tool_calls=_as_json(output.message.get("tool_calls")),
                generated_logprobs=None if output.logprobs is None else logprobs,
            )
        )
    return rows


def rows_of_line(line: bytes) -> list[AnswerRow]:
    """The same from a job's saved line, in any of its three shapes."""
    entry = json.loads(line)
    if entry["error"]:
        return [AnswerRow(error=entry["error"]["message"])]
    body = entry["response"]["body"]
    rows = []
    for choice in body.get("choices") or [_as_choice(body)]:
        message = choice.get("message") or {"content": choice["text"]}
        rows.append(
            AnswerRow(
                generated_text=message["content"] or "",
                generated_tokens=choice["token_ids"],
                finish_reason=choice["finish_reason"],
                seed=_signed(body["seed"]),
                generated_reasoning=message.get("reasoning"),
                generated_tool_calls=_as_json(message.get("tool_calls")),
                generated_logprobs=_logprobs_of(choice),
            )
        )
    return rows


def arrow_columns(rows: Sequence[AnswerRow], names: Iterable[str]) -> list[Any]:
    arrow = import_arrow("output")
    types = {
        "generated_tokens": arrow.list_(arrow.int32()),
        "seed": arrow.int64(),
        "generated_logprobs": arrow.list_(arrow.float64()),
    }
    return [
        arrow.array([storable(getattr(row, name)) for row in rows], types.get(name, arrow.string()))
        for name in names
    ]


def storable(value: Any) -> Any:
    """A lone surrogate, which only bad input has, is no UTF-8."""
    if isinstance(value, str) and not value.isascii():
        return value.encode(errors="backslashreplace").decode()
    return value


def _signed(seed: int) -> int:
    """Seeds that are equal modulo 2**64 draw the same tokens."""
    return (seed + 2**63) % 2**64 - 2**63


def _as_json(calls: object) -> str | None:
    return json.dumps(calls, ensure_ascii=False) if calls else None


def _logprobs_of(choice: dict[str, Any]) -> list[float] | None:
    table = choice.get("logprobs")
    if table is None:
        return None
    if "content" in table:
        return [entry["logprob"] for entry in table["content"]]
    values: list[float] = table["token_logprobs"]
    return values[len(values) - len(choice["token_ids"]) :]  # An echo has the prompt's first.


def _as_choice(response: dict[str, Any]) -> dict[str, Any]:
    """An answer of /v1/responses in the shape of a chat's choice."""

    def items(kind: str) -> list[dict[str, Any]]:
        return [item for item in response["output"] if item["type"] == kind]

    def text_of(kind: str) -> str:
        return "".join(part["text"] for item in items(kind) for part in item["content"])

    calls = [
        {
            "id": item["call_id"],
            "type": "function",
            "function": {"name": item["name"], "arguments": item["arguments"]},
        }
        for item in items("function_call")
    ]
    message = {
        "content": text_of("message"),
        "reasoning": text_of("reasoning") or None,
        "tool_calls": calls,
    }
    logprobs = response if "token_logprobs" in response else None
    return {**response, "message": message, "logprobs": logprobs}
