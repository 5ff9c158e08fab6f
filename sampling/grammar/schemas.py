"""Tighten a JSON Schema where llguidance alone would let through what validators reject."""

import math
from typing import Any

from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.grammar.formats import DATE
from samplepool.sampling.grammar.references import DATA, NAMED, also

_EXACT = 2**53 - 1  # llguidance holds numbers as doubles, and would round larger integers.
_LARGEST_FLOAT = 2.0**63  # It refuses a number's bound from here on.
# Each bound's direction: 1 for an upper bound and -1 for a lower one.
_BOUNDS = {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}

# llguidance's own formats allow the year 0, any 29 February and any leap second.
_CALENDAR = {"date": f"^{DATE}", "date-time": f"^{DATE}.{{7}}[0-5]", "time": "^.{6}[0-5]"}


def tightened(schema: Any, close_objects: bool) -> Any:
    """A copy of `schema` with exact calendar formats and bounds that a double can hold.

    With `close_objects`, an object that lists properties has no others unless it says so.
    """
    if isinstance(schema, list):
        return [tightened(item, close_objects) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    for key, value in schema.items():
        if key in NAMED and isinstance(value, dict):
            result[key] = {name: tightened(part, close_objects) for name, part in value.items()}
        elif key in _BOUNDS and _is_too_wide(schema, key):
            result[key] = _EXACT * _BOUNDS[key]  # A wide range, such as an int64's, is narrowed.
        elif key in (*_BOUNDS, "multipleOf", "const", "enum"):
            _refuse_inexact(key, value)
        elif key not in DATA:
            result[key] = tightened(value, close_objects)
    if close_objects and ("properties" in schema or "patternProperties" in schema):
        result.setdefault("additionalProperties", False)
    pattern = _CALENDAR.get(str(schema.get("format")))
    if pattern:
        result = also(result, {"pattern": pattern})
    if inner := _inner_bound(schema):
        result = also(result, inner)
    return result


def _inner_bound(schema: dict[str, Any]) -> dict[str, float] | None:
    """In a range narrower than 1, llguidance allows a whole number that is an exclusive bound.

    For `0 < x <= 0.5` it allows `0`. This is a bound a little inside, `x >= 0.0000001`.
    """
    bounds = {key: schema[key] for key in _BOUNDS if type(schema.get(key)) in (int, float)}
    low = max((bounds[key] for key in bounds if _BOUNDS[key] == -1), default=-_EXACT)
    high = min((bounds[key] for key in bounds if _BOUNDS[key] == 1), default=_EXACT)
    if not (-_EXACT < low < high < _EXACT and high - low < 1):
        return None
    step = 10.0 ** (math.floor(math.log10(high - low)) - 6)
    if low >= 0 and low == int(low) == bounds.get("exclusiveMinimum"):
        return {"minimum": max(low + step, math.nextafter(low, high))}
    if high <= 0 and high == int(high) == bounds.get("exclusiveMaximum"):
        return {"maximum": min(high - step, math.nextafter(high, low))}
    return None


def _is_too_wide(schema: dict[str, Any], bound: str) -> bool:
    value = schema[bound]
    if isinstance(value, float):  # As in zod's float32.
        is_narrowed_anyway = schema.get("type") == "integer" and _BOUNDS[bound] == 1
        return value * _BOUNDS[bound] >= _LARGEST_FLOAT and not is_narrowed_anyway
    return isinstance(value, int) and value * _BOUNDS[bound] > _EXACT


def _refuse_inexact(key: str, value: Any) -> None:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        for item in items:
            _refuse_inexact(key, item)
    elif isinstance(value, int) and abs(value) > _EXACT:
        problem = f"{key} has an integer beyond 2**53, which cannot be enforced; make it a string"
        raise InvalidParameterError("structured_outputs", problem)
