"""Patterns for the strings that a `format` or a `contentSchema` describes.

Each matches only valid strings, though not always every spelling of them.
"""

import json
import re
from typing import Any

from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.grammar.probes import knows_format
from samplepool.sampling.grammar.references import (
    Definitions,
    Schema,
    also,
    keywords,
    listed,
    named,
    without,
)

_YEAR = "([0-9]{3}[1-9]|[0-9]{2}[1-9]0|[0-9][1-9]00|[1-9]000)"
_FOURS = "(0[48]|[2468][048]|[13579][26])"  # Multiples of 4, for leap years.
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_FOURS}|{_FOURS}00)-02-29)"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"


def _any_of(*options: object) -> str:
    return f"({'|'.join(map(str, options))})"


_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"({_OCTET}\.){{3}}{_OCTET}"
_IPV6 = _any_of(
    f"({_GROUP}:){{7}}{_GROUP}",
    f"(:|({_GROUP}:){{1,7}}):",
    f":(:{_GROUP}){{1,7}}",
    *(f"({_GROUP}:){{{before}}}(:{_GROUP}){{1,{7 - before}}}" for before in range(1, 7)),
)
_IPV4_INTERFACE = f"{_IPV4}/(3[0-2]|[12]?[0-9])"
_IPV6_INTERFACE = f"{_IPV6}/(12[0-8]|1[01][0-9]|[1-9]?[0-9])"


def _ipv4_network(prefix: int) -> str:
    """The bits of a network's address are 0 after its prefix."""
    whole, bits = divmod(prefix, 8)
    octets = [*[_OCTET] * whole, _any_of(*range(0, 256, 256 >> bits)), "0", "0", "0"]
    return r"\.".join(octets[:4]) + f"/{prefix}"


_IPV4_NETWORK = _any_of(*map(_ipv4_network, range(33)))
_IPV6_NETWORK = _any_of(
    "::/0",
    f"({_GROUP}:){{7}}{_GROUP}/128",
    *(f"({_GROUP}:){{{count}}}:/{_any_of(*range(16 * count, 129))}" for count in range(1, 8)),
)
_LABEL = "[a-zA-Z0-9]{1,20}(-[a-zA-Z0-9]{1,20})?"
_HOST = rf"({_LABEL}\.){{1,3}}[a-zA-Z]{{2,12}}"
_EMAIL = rf"[a-zA-Z0-9_+-]{{1,20}}(\.[a-zA-Z0-9_+-]{{1,20}}){{0,2}}@{_HOST}"
_IN_URI = f"([a-zA-Z0-9._~!$&*+,;=-]|%{_HEX}{{2}})"
_PATH = rf"(/{_IN_URI}+)*/?(\?({_IN_URI}|[/:@])*)?(#{_IN_URI}*)?"
_SERVER = rf"({_LABEL}(:{_LABEL})?@)?({_HOST}|localhost|{_IPV4})(:[1-9][0-9]{{0,3}})?"
_URL = f"[a-z][a-z0-9+]*://{_SERVER}{_PATH}"
_REFERENCE = f"{_URL}|{_IN_URI}*{_PATH}"
_POINTER = "(/([^/~]|~[01])*)*"
_REGEX_ATOM = r"([^\\()\[\]{}*+?|^$]|\\[dDwWsS.()\[\]{}*+?|^$\\-]|\[\^?(a-z|A-Z|0-9|[_. @])+\])"
_REGEX_COUNT = r"([*+?]|\{[0-9]{1,2},?\})?"
_REGEX_GROUP = rf"\(({_REGEX_ATOM}{_REGEX_COUNT}|\|)*\)"


def _uuid(version: int) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(last_two: str) -> str:
    digit = f"[A-Za-z0-9{last_two}]"
    return f"({digit}{{4}})*({digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


# JSON Schema's, OpenAPI's and pydantic's. zod writes a pattern beside each of its own.
_PATTERNS = {
    "base64": _base64("+/"),
    "base64url": _base64("_-"),
    "byte": _base64("+/"),
    "color": f"#{_HEX}{{6}}",
    "fraction": "-?(0|[1-9][0-9]*)(/[1-9][0-9]*)?",
    "idn-email": _EMAIL,
    "idn-hostname": _HOST,
    "ipv4interface": _IPV4_INTERFACE,
    "ipv4network": _IPV4_NETWORK,
    "ipv6interface": _IPV6_INTERFACE,
    "ipv6network": _IPV6_NETWORK,
    "ipvanyaddress": _any_of(_IPV4, _IPV6),
    "ipvanyinterface": _any_of(_IPV4_INTERFACE, _IPV6_INTERFACE),
    "ipvanynetwork": _any_of(_IPV4_NETWORK, _IPV6_NETWORK),
    "iri": _URL,
    "iri-reference": _REFERENCE,
    "json-pointer": _POINTER,
    "multi-host-uri": _URL,
    "name-email": f"{_EMAIL}|[a-zA-Z]+( [a-zA-Z]+)* <{_EMAIL}>",
    "regex": rf"\^?(({_REGEX_ATOM}|{_REGEX_GROUP}){_REGEX_COUNT}|\|)*\$?",
    "relative-json-pointer": f"(0|[1-9][0-9]*)(#|{_POINTER})",
    "uri-reference": _REFERENCE,
    "uri-template": rf"({_IN_URI}|[/:?#@]|\{{[a-zA-Z0-9_]+\}})*",
    "url": _URL,
    **{f"uuid{version}": _uuid(version) for version in range(1, 9)},
    # llguidance has these itself, but only for values. They serve for the keys of objects.
    "date": DATE,
    "date-time": f"{DATE}T{_TIME}",
    "email": _EMAIL,
    "hostname": _HOST,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "time": _TIME,
    "uri": _URL,
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}
# Validators check these, and they have no pattern here. Any other format only annotates.
_WITHOUT_PATTERN = ("duration", "json-string", "jwt", "zoneinfo")

_JSON_SCALARS = {
    "null": "null",
    "boolean": "(true|false)",
    "integer": "-?(0|[1-9][0-9]*)",
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?",
    "string": r'"([^"\\\x00-\x1F]|\\["\\nt])*"',
}
_UNTYPED_DEPTH = 2  # A pattern cannot count brackets, so JSON of any type nests only this deep.
_MOST_DEPTH = 8


def only_annotates(name: str) -> bool:
    return name not in _PATTERNS and name not in _WITHOUT_PATTERN


def pattern_of_format(name: str) -> str | None:
    return f"^({_PATTERNS[name]})$" if name in _PATTERNS else None


def replace_format(schema: Schema) -> Schema:
    """llguidance refuses a format that it does not know, even one that constrains nothing."""
    name = schema.get("format")
    if not isinstance(name, str) or name in _WITHOUT_PATTERN or knows_format(name):
        return schema
    pattern = pattern_of_format(name)
    schema = without(schema, "format")
    return also(schema, {"pattern": pattern}) if pattern else schema


def replace_content(schema: Schema, definitions: Definitions) -> Schema:
    """llguidance ignores that a string has to hold JSON, as pydantic's `Json` does."""
    if schema.get("contentMediaType") != "application/json" or "contentSchema" not in schema:
        return schema
    pattern = _json_pattern(schema["contentSchema"], definitions, _MOST_DEPTH)
    return also(without(schema, "contentSchema"), {"pattern": f"^{pattern}$"})


def _json_pattern(schema: Any, definitions: Definitions, depth: int) -> str:
    schema = definitions.resolved(schema)
    if schema is True or (isinstance(schema, dict) and not keywords(schema)):
        return _untyped_json(_UNTYPED_DEPTH)
    if values := definitions.values(schema):
        return _any_of(*map(_json_literal, values))

    def inner(part: Any) -> str:
        return _json_pattern(part, definitions, depth - 1)

    said = keywords(schema) if depth else set()
    kind = str(schema.get("type")) if said else None
    if said == {"anyOf"}:
        return _any_of(*map(inner, listed(schema, "anyOf")))
    if said == {"type"} and kind in _JSON_SCALARS:
        return _JSON_SCALARS[kind]
    if kind == "array" and said <= {"type", "items"}:
        return _json_array(inner(schema.get("items", True)))
    if kind == "object" and said <= {"type", "additionalProperties"}:
        return _json_object(inner(schema.get("additionalProperties", True)))
    if kind == "object" and said <= {"type", "properties", "required", "additionalProperties"}:
        parts = named(schema, "properties")
        if all(name in parts for name in listed(schema, "required")):
            members = [f"{_json_literal(name)}: ?{inner(part)}" for name, part in parts.items()]
            return rf"\{{{', ?'.join(members)}\}}"
    problem = "contentSchema can be enforced only for plain types, with no bounds or recursion"
    raise InvalidParameterError("structured_outputs", problem)


def _untyped_json(depth: int) -> str:
    if not depth:
        return _any_of(*_JSON_SCALARS.values())
    inner = _untyped_json(depth - 1)
    return _any_of(_untyped_json(0), _json_array(inner), _json_object(inner))


def _json_array(item: str) -> str:
    return rf"\[({item}(, ?{item})*)?\]"


def _json_object(value: str) -> str:
    member = f"{_JSON_SCALARS['string']}: ?{value}"
    return rf"\{{({member}(, ?{member})*)?\}}"


def _json_literal(value: Any) -> str:
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", json.dumps(value))
