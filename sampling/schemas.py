"""Tighten a JSON Schema where llguidance alone would let through what validators reject."""

from typing import Any

# Keywords whose value is a schema or a list of them, and those whose value maps names to schemas.
_NESTED = ("items", "prefixItems", "additionalItems", "additionalProperties")
_NESTED_LOGIC = ("allOf", "anyOf", "oneOf")
_NAMED = ("properties", "patternProperties", "$defs", "definitions")

_YEAR = "([0-9]{3}[1-9]|[0-9]{2}[1-9]0|[0-9][1-9]00|[1-9]000)"
_FOURS = "(0[48]|[2468][048]|[13579][26])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_FOURS}|{_FOURS}00)-02-29)"
# Its own formats allow the year 0, any 29 February and any leap second.
_CALENDAR = {"date": f"^{_DATE}", "date-time": f"^{_DATE}.{{7}}[0-5]", "time": "^.{6}[0-5]"}


def tightened(schema: Any, close_objects: bool) -> Any:
    """With `close_objects`, an object that lists properties has no others unless it says so."""
    if isinstance(schema, list):
        return [tightened(item, close_objects) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    for key, value in schema.items():
        if key in (*_NESTED, *_NESTED_LOGIC):
            result[key] = tightened(value, close_objects)
        elif key in _NAMED and isinstance(value, dict):
            result[key] = {name: tightened(part, close_objects) for name, part in value.items()}
    if close_objects and ("properties" in schema or "patternProperties" in schema):
        result.setdefault("additionalProperties", False)
    pattern, others = _CALENDAR.get(str(schema.get("format"))), result.get("allOf", [])
    if pattern and isinstance(others, list):
        result["allOf"] = [*others, {"pattern": pattern}]
    return result
