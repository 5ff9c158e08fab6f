"""The formats that a tokenizer declares in its `response_template`, which transformers parses."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from samplepool.cluster.answers.arguments import as_json, json_object
from samplepool.cluster.answers.call_formats import (
    JSON_QUOTES,
    CallFormat,
    Parameters,
    ParsedCall,
    Quotes,
)
from samplepool.cluster.answers.reasoning_formats import ReasoningFormat, tagged

_REASONING_FIELDS = ("thinking", "reasoning_content", "reasoning")
_PADDING = re.compile(r"^(\\s\*|\\n\??)+|(\\s\*|\\n\??)+$")


def declared_calls(template: Mapping[str, Any], added_tokens: Iterable[str]) -> CallFormat | None:
    field = template["fields"].get("tool_calls")
    opener = field and _pattern(field, "open")
    if not opener:
        return None
    closer = _pattern(field, "close")
    # The pool finds where a call ends, since transformers would end it at a tag in a string.
    whole = {key: value for key, value in field.items() if not key.startswith("close")}
    if closer:
        whole["close_pattern"] = rf"(?:{closer})\Z"
    one_call = {"start_anchor": "\0", "fields": {"tool_calls": whole}}
    spelled = json.dumps(field, ensure_ascii=False).replace("\\", "")
    markers = tuple(token for token in added_tokens if token in spelled)
    return CallFormat(
        name="response_template",
        syntax=None,
        opener=opener,
        closer=None if closer and re.search(r"\$|\\Z", closer) else closer,
        quotes=_quotes(field),
        parse=partial(_parse_with_ending, one_call, markers),
        declared_markers=markers,
    )


def declared_reasoning(template: Mapping[str, Any]) -> ReasoningFormat | None:
    """Only between two fixed texts, since a budget has to write the second."""
    for name in _REASONING_FIELDS:
        field = template["fields"].get(name, {})
        opening = _fixed_text(field, "open")
        closing = _fixed_text(field, "close")
        if opening and closing:
            return tagged(opening, closing)
    return None


def _pattern(field: Mapping[str, Any], end: str) -> str | None:
    texts = field.get(end)
    if texts is None:
        return field.get(f"{end}_pattern")
    texts = [texts] if isinstance(texts, str) else sorted(texts, key=len, reverse=True)
    return "|".join(map(re.escape, texts))


def _fixed_text(field: Mapping[str, Any], end: str) -> str | None:
    if isinstance(field.get(end), str):
        return str(field[end]).strip()
    pattern = _PADDING.sub("", field.get(f"{end}_pattern", ""))
    is_fixed = re.fullmatch(r"(\\\W|[^\\.*+?()\[\]{}|^$])+", pattern)
    return re.sub(r"\\(\W)", r"\1", pattern) if is_fixed else None


def _quotes(field: Mapping[str, Any]) -> Quotes | None:
    if field.get("content") != "json":
        return None
    for opening, closing in field.get("content_args", {}).get("string_delims", ()):
        return Quotes(re.escape(opening), re.escape(closing))
    return JSON_QUOTES


def _parse_with_ending(
    template: dict[str, Any], endings: tuple[str, ...], text: str, tools: Parameters
) -> list[ParsedCall]:
    """A declaration may close a call with the token that ends the turn, which no text has."""
    for ending in ("", *endings):
        with suppress(ValueError):
            return _parse(template, text + ending, tools)
    raise ValueError("it is not in the format")


def _parse(template: dict[str, Any], text: str, tools: Parameters) -> list[ParsedCall]:
    from transformers.utils.chat_parsing import parse_response

    described: list[Any] = [{"name": name, "parameters": schema} for name, schema in tools.items()]
    try:
        found = parse_response(text, template, prefix="", tools=described)["tool_calls"]
        functions = [call.get("function", call) for call in _flat(found)]
        calls = [
            ParsedCall(function["name"], json_object(as_json(function.get("arguments", {}))))
            for function in functions
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(repr(error)) from None
    if not all(isinstance(call.name, str) and call.name.isprintable() for call in calls):
        raise ValueError("a call should have a name")
    return calls


def _flat(value: Any) -> list[Any]:
    return [item for part in value for item in _flat(part)] if isinstance(value, list) else [value]
