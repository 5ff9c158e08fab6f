"""Read a call's arguments as JSON text, and write them back, in each way that models write them.

The readers raise ValueError or RecursionError for text that does not parse.
"""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.grammar.answers import GEMMA_QUOTE
from samplepool.sampling.grammar.arguments import alternatives
from samplepool.sampling.grammar.references import Definitions, named

# A value ends at this tag only where the next one follows, so a string may hold either.
XML_VALUE_END = r"</parameter> ?\r?\n\s{0,16}(?=<parameter=|</function>)"
_XML_VALUE = re.compile(
    rf"\s*<parameter=([^>\n]+)>\n?(.*?)\n?(?:{XML_VALUE_END}|</parameter>\s*\Z)", re.DOTALL
)
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_GEMMA_KEY = re.compile(r'(?<=[{,])\s*([^\s:,{}\[\]"][^:,{}\[\]]*):')
_GEMMA_CONSTANT = re.compile(r"(?<=[:,\[])(True|False|None)(?=[,}\]])")
_SPACE = re.compile(r"[ \t\r\n]*")


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not JSON")
    return number


# Models do write raw line breaks in strings, and what they mean by them is clear.
_DECODER = json.JSONDecoder(parse_constant=_finite, parse_float=_finite, strict=False)


def as_json(value: Any) -> str:
    """A lone surrogate, which an escape can spell, stays an escape."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


def json_object(text: str) -> str:
    """The model's own spelling, if that is strict JSON, so that the next prompt repeats it."""
    value = _DECODER.decode(text)
    if isinstance(value, str):  # An object that was encoded twice.
        text = value.encode(errors="backslashreplace").decode()
        value = _DECODER.decode(text)
    if not isinstance(value, dict):
        raise ValueError("arguments should be an object")
    try:
        json.loads(text)
    except ValueError:
        return as_json(value)
    return text.strip()


def json_members(text: str, start: int) -> tuple[dict[str, str], int]:
    """The text of each member of the object at `start`, and where that object ends."""
    value, end = _DECODER.raw_decode(text, start)
    if not isinstance(value, dict):
        raise ValueError("a call should be an object")
    members = {}
    position = start
    while value and position < end - 1:  # It is at the brace or at a comma.
        name, position = _DECODER.raw_decode(text, skip_space(text, position + 1))
        first = skip_space(text, skip_space(text, position) + 1)
        _, position = _DECODER.raw_decode(text, first)
        members[name] = text[first:position]
        position = skip_space(text, position)
    return members, end


def skip_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position


def read_xml(text: str, parameters: Mapping[str, Any] | None) -> str:
    """No value has quotes, so the tool's `parameters` tell a string from a number."""
    root = dict(parameters or {})
    definitions = Definitions(root)
    arguments = {}
    position = 0
    text = text.rstrip()
    while position < len(text):
        if not (match := _XML_VALUE.match(text, position)):
            raise ValueError("a parameter should come here")
        name, raw = match.groups()
        arguments[name] = _typed(raw, _schemas_of(name, root, definitions))
        position = match.end()
    return as_json(arguments)


def _schemas_of(name: str, root: dict[str, Any], definitions: Definitions) -> list[dict[str, Any]]:
    """The alternatives for one argument, or none if its schema does not tell them."""
    try:
        objects = alternatives(root, definitions)
        schemas = [named(part, "properties").get(name) for part in objects]
        known = [schema for schema in schemas if schema is not None]
        known = known or [root.get("additionalProperties") or True]
        return alternatives({"anyOf": known}, definitions)
    except InvalidParameterError:
        return []


def _typed(raw: str, schemas: list[dict[str, Any]]) -> Any:
    if {"const": raw} in schemas:
        return raw
    types = [part.get("type") for part in schemas]
    try:
        value = _DECODER.decode(_PYTHON_CONSTANTS.get(raw, raw))
    except (ValueError, RecursionError):
        return raw
    if "string" not in types:
        return value
    kind = "null" if value is None else _JSON_TYPES.get(type(value))
    is_allowed = kind in types or (kind == "integer" and "number" in types)
    return value if (is_allowed or {"const": value} in schemas) and raw == raw.strip() else raw


def write_xml(arguments: Mapping[str, Any]) -> str:
    texts = {k: v if isinstance(v, str) else as_json(v) for k, v in arguments.items()}
    return "".join(f"<parameter={name}>\n{text}\n</parameter>\n" for name, text in texts.items())


def read_gemma(text: str) -> str:
    parts = text.split(GEMMA_QUOTE)  # Every other one is a string.
    if not len(parts) % 2:
        raise ValueError("a string does not end")
    for index, part in enumerate(parts):
        if index % 2:
            parts[index] = json.dumps(part)
        else:
            part = _GEMMA_CONSTANT.sub(lambda match: _PYTHON_CONSTANTS[match[0]], part)
            parts[index] = _GEMMA_KEY.sub(lambda match: f"{json.dumps(match[1].strip())}:", part)
    return json_object(as_json(_DECODER.decode("".join(parts))))


def write_gemma(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{write_gemma(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(write_gemma, value)) + "]"
    return f"{GEMMA_QUOTE}{value}{GEMMA_QUOTE}" if isinstance(value, str) else json.dumps(value)
