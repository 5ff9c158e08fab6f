"""Rewrite what a schema says of an object's keys into what llguidance enforces."""

import json
import re
from collections.abc import Sequence
from typing import Any

from samplepool.sampling.grammar.formats import only_annotates, pattern_of_format
from samplepool.sampling.grammar.lookaheads import CHARACTER
from samplepool.sampling.grammar.probes import matches_only, matching
from samplepool.sampling.grammar.references import (
    Definitions,
    Schema,
    keywords,
    listed,
    named,
    without,
)

_ANY_KEY = r"^[\s\S]*$"


def replace_property_names(schema: Schema, definitions: Definitions, close_objects: bool) -> Schema:
    """`propertyNames` becomes `properties` or `patternProperties`, or stays to be refused."""
    if "propertyNames" not in schema:
        return schema
    keys = definitions.resolved(schema["propertyNames"])
    rest = without(schema, "propertyNames")
    is_closed = close_objects and ("properties" in schema or "patternProperties" in schema)
    others = schema.get("additionalProperties", not is_closed)
    values = [] if keys is False else definitions.values(keys)
    if values is not None:
        # For an IntEnum's keys pydantic lists numbers, and then reads them from strings.
        names = [value for value in values if isinstance(value, str)]
        return _with_names(rest, names or list(map(json.dumps, values)), others)
    pattern = _pattern_for(keys)
    if pattern is None:
        return schema
    if pattern == _ANY_KEY:
        return rest
    return _with_pattern(rest, keys, pattern, others) or schema


def names_in(schema: Schema) -> list[str]:
    required = [name for name in listed(schema, "required") if isinstance(name, str)]
    return list(dict.fromkeys([*named(schema, "properties"), *required]))


def replace_used_up_patterns(schema: Schema, names: Sequence[str]) -> Schema:
    """Move each pattern that matches only `names`, the object's listed keys, into `properties`.

    llguidance would allow a comma after the last listed key, and then find no key to follow it.
    """
    for pattern, part in named(schema, "patternProperties").items():
        if not matches_only(pattern, names):
            continue
        properties = named(schema, "properties")
        for name in matching(pattern, names):
            properties[name] = {"allOf": [properties[name], part]} if name in properties else part
        patterns = without(schema["patternProperties"], pattern)
        schema = {**schema, "properties": properties, "patternProperties": patterns}
    return schema


def _with_names(schema: Schema, names: list[str], others: Any) -> Schema:
    properties = named(schema, "properties")
    parts = {name: [properties[name]] if name in properties else [] for name in names}
    for pattern, part in named(schema, "patternProperties").items():
        for name in matching(pattern, parts):
            parts[name].append(part)
    in_order = [name for name in dict.fromkeys([*properties, *names]) if name in parts]
    return {
        **without(schema, "patternProperties"),
        "properties": {name: {"allOf": parts[name] or [others]} for name in in_order},
        "additionalProperties": False,
    }


def _with_pattern(schema: Schema, keys: Schema, pattern: str, others: Any) -> Schema | None:
    """None if a key would have to match two patterns, which llguidance cannot do."""
    patterns = {}
    for own, part in named(schema, "patternProperties").items():
        both = None if "pattern" in keys else _pattern_for({**keys, "pattern": own})
        if both is None:
            return None
        patterns[both] = part
    properties = named(schema, "properties")
    allowed = matching(pattern, properties)
    return {
        **schema,
        "properties": {name: properties[name] for name in allowed},
        "patternProperties": patterns or ({} if others is False else {pattern: others}),
        "additionalProperties": False,
    }


def _pattern_for(keys: Any) -> str | None:
    """One pattern that says all that a schema for strings does, if there is one."""
    if keys is True:
        return _ANY_KEY
    if not isinstance(keys, dict) or keys.get("type", "string") != "string":
        return None
    if keywords(keys) - {"type", "pattern", "format", "minLength", "maxLength", "writeOnly"}:
        return None
    name = str(keys.get("format"))
    pattern = keys.get("pattern", _ANY_KEY if only_annotates(name) else pattern_of_format(name))
    least = keys.get("minLength", 0)
    most = keys.get("maxLength", "")
    if not (isinstance(pattern, str) and isinstance(least, int)):
        return None
    if (least, most) == (0, ""):
        return pattern
    if run := re.fullmatch(rf"\^({CHARACTER})([*+])\$", pattern):
        return f"^{run[1]}{{{max(least, int(run[2] == '+'))},{most}}}$"
    return None
