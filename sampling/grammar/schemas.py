"""Tighten a JSON Schema where llguidance alone would let through what validators reject."""

from typing import Any

from samplepool.sampling.errors import InvalidParameterError

# Keywords that hold data, and those that map names to schemas. Any other keyword is taken to hold
# schemas, since a $ref may point into it.
_DATA = ("const", "enum", "default", "examples")
_NAMED = ("properties", "patternProperties", "$defs", "definitions")

_EXACT = 2**53 - 1  # llguidance holds numbers as doubles, and would round larger integers.
# Each bound's direction: 1 for an upper bound and -1 for a lower one.
_BOUNDS = {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}

_YEAR = "([0-9]{3}[1-9]|[0-9]{2}[1-9]0|[0-9][1-9]00|[1-9]000)"
_FOURS = "(0[48]|[2468][048]|[13579][26])"  # Multiples of 4, for leap years.
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_FOURS}|{_FOURS}00)-02-29)"
# llguidance's own formats allow the year 0, any 29 February and any leap second.
_CALENDAR = {"date": f"^{_DATE}", "date-time": f"^{_DATE}.{{7}}[0-5]", "time": "^.{6}[0-5]"}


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
        if key in _NAMED and isinstance(value, dict):
            result[key] = {name: tightened(part, close_objects) for name, part in value.items()}
        elif key in _BOUNDS and isinstance(value, int) and value * _BOUNDS[key] > _EXACT:
            result[key] = _EXACT * _BOUNDS[key]  # A wide range, such as an int64's, is narrowed.
        elif key in (*_BOUNDS, "multipleOf", "const", "enum"):
            _refuse_inexact(key, value)
        elif key not in _DATA:
            result[key] = tightened(value, close_objects)
    if close_objects and ("properties" in schema or "patternProperties" in schema):
        result.setdefault("additionalProperties", False)
    pattern = _CALENDAR.get(str(schema.get("format")))
    others = result.get("allOf", [])
    if pattern and isinstance(others, list):
        result["allOf"] = [*others, {"pattern": pattern}]
    return result


def _refuse_inexact(key: str, value: Any) -> None:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        for item in items:
            _refuse_inexact(key, item)
    elif isinstance(value, int) and abs(value) > _EXACT:
        problem = f"{key} has an integer beyond 2**53, which cannot be enforced; make it a string"
        raise InvalidParameterError("structured_outputs", problem)
