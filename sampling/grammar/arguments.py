"""Lark rules for a tool's arguments, in the two formats that do not write them as JSON.

llguidance's own compiler does the parts that are JSON. A keyword that these rules could not
enforce is refused.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from llguidance import regex_to_lark

from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.grammar.answers import GEMMA_QUOTE
from samplepool.sampling.grammar.formats import only_annotates, pattern_of_format
from samplepool.sampling.grammar.lark import json_rule, literal
from samplepool.sampling.grammar.references import (
    MOST_HOPS,
    Definitions,
    Schema,
    listed,
    named,
    subschemas,
    without,
)
from samplepool.sampling.grammar.rules import ANY_TEXT, RuleSet, text_without

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_UNENFORCED = ("$ref", "allOf", "not", "if", "contentSchema", "$dynamicRef")
_UNENFORCED_FOR = {
    "array": ("contains", "unevaluatedItems", "prefixItems"),
    "object": (
        "patternProperties",
        "propertyNames",
        "minProperties",
        "maxProperties",
        "dependentRequired",
        "dependentSchemas",
        "dependencies",
        "unevaluatedProperties",
    ),
}
_DEFINITIONS = ("$defs", "definitions")
_KEY = r"[\p{L}\p{N}_.$@-]+"
_PLAIN_KEY = re.compile(r"[^<>:,{}\[\]\n]+")
_MOST_ALTERNATIVES = 4096
_TEMPLATE_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def _refuse(keyword: str) -> InvalidParameterError:
    return InvalidParameterError("tools", f"{keyword} cannot be enforced in this model's format")


def alternatives(schema: Any, definitions: Definitions) -> list[Schema]:
    """Schemas that each have one type or one `const`, and together mean the same as `schema`."""
    found = []
    for part in _alternatives(schema, definitions, MOST_HOPS):
        found.append(part)
        if len(found) > _MOST_ALTERNATIVES:
            raise _refuse(f"a union of over {_MOST_ALTERNATIVES} parts")
    return found


def _alternatives(schema: Any, definitions: Definitions, hops: int) -> Iterator[Schema]:
    schema = {} if schema is True else schema
    if not (isinstance(schema, dict) and hops):
        raise _refuse("a schema that allows nothing, or that is its own part,")
    # oneOf is a plain union only where a tag tells its parts apart.
    union = "oneOf" if "discriminator" in schema and "oneOf" in schema else "anyOf"
    if "$ref" in schema:
        keyword, parts = "$ref", [definitions.target(schema["$ref"])]
    elif len(listed(schema, "allOf")) == 1:
        keyword, parts = "allOf", listed(schema, "allOf")
    elif union in schema:
        keyword, parts = union, listed(schema, union)
    else:
        yield from _by_type(schema)
        return
    beside = without(schema, keyword, "title", "description", "default", "discriminator")
    for part in parts:
        part = {} if part is True else part
        if not isinstance(part, dict) or any(part.get(k, v) != v for k, v in beside.items()):
            raise _refuse(keyword)
        yield from _alternatives({**beside, **part}, definitions, hops - 1)


def _by_type(schema: Schema) -> Iterator[Schema]:
    types = listed(schema, "type") or ([schema["type"]] if "type" in schema else list(_TYPES))
    if "const" in schema or "enum" in schema:
        bare = {key: schema[key] for key in ("const", "enum", "type") if key in schema}
        yield from ({"const": value} for value in Definitions({}).values(bare) or ())
    else:
        yield from ({**schema, "type": kind} for kind in types)


class _Arguments:
    def __init__(self, root: Schema, rules: RuleSet) -> None:
        self._root = root
        self._rules = rules
        self._definitions = Definitions(root)

    def _check(self, schema: Schema) -> None:
        for keyword in (*_UNENFORCED, "oneOf", *_UNENFORCED_FOR.get(schema["type"], ())):
            if keyword in schema:
                raise _refuse(keyword)
        if schema["type"] == "array" and schema.get("uniqueItems"):
            raise _refuse("uniqueItems")

    def _members(self, schema: Schema) -> list[tuple[str, Any, bool]]:
        """An object's names, each with its schema and whether it is required."""
        required = listed(schema, "required")
        properties = named(schema, "properties")
        for name in required:
            properties.setdefault(name, schema.get("additionalProperties", True))
        for name in properties:
            if not _PLAIN_KEY.fullmatch(name) or name != name.strip():
                raise _refuse(f"the property's name {name[:100]!r}")
        return [(name, part, name in required) for name, part in properties.items()]

    def _string(self, schema: Schema, closing: str, also: str = ANY_TEXT) -> str:
        """A terminal for the text of a string, which has no escapes and so lacks `closing`."""
        self._check(schema)
        least = int(schema.get("minLength", 0))
        most = int(schema["maxLength"]) if "maxLength" in schema else ""
        parts = [text_without(closing), also, f"/(?s:.{{{least},{most}}})/"]
        patterns = [schema["pattern"]] if "pattern" in schema else []
        if "format" in schema and not only_annotates(schema["format"]):
            patterns.append(pattern_of_format(schema["format"]))
        for pattern in patterns:
            if not isinstance(pattern, str):
                raise _refuse("this format")
            before = "" if pattern.startswith("^") else "(?s:.*)"
            is_anchored = pattern.endswith("$") and not pattern.endswith(r"\$")
            inner = regex_to_lark(
                (pattern[:-1] if is_anchored else pattern).removeprefix("^"), "dw"
            )
            parts.append(f"/{before}({inner}){'' if is_anchored else '(?s:.*)'}/")
        return self._rules.add_terminal(" & ".join(dict.fromkeys(parts)))

    def _json(self, schema: Schema) -> str:
        references = [part["$ref"] for part in subschemas(schema) if "$ref" in part]
        if references:
            if not all(str(ref).startswith(("#/$defs/", "#/definitions/")) for ref in references):
                raise _refuse("a $ref to anything but a definition")
            schema = schema | {key: self._root[key] for key in _DEFINITIONS if key in self._root}
        return self._rules.add(json_rule(schema, _TEMPLATE_SPACING, close_objects=True))

    def _either(self, options: list[str]) -> str:
        if not options:
            raise _refuse("a schema that allows nothing")
        return " | ".join(options)


def _is_open(schema: Schema) -> bool:
    """Whether an object has names of the model's choosing. One that lists any has only those."""
    lists_names = "properties" in schema or schema.get("required")
    return not lists_names and schema.get("additionalProperties") is not False


class XmlArguments(_Arguments):
    """`<parameter=NAME>`, the value and `</parameter>`, each on a line. A string has no quotes."""

    _CLOSING = "\n</parameter>\n"

    def rule(self) -> str:
        objects = alternatives(self._root, self._definitions)
        return self._rules.add(self._either([self._object(schema) for schema in objects]))

    def _object(self, schema: Schema) -> str:
        if "const" in schema:
            raise _refuse("const")
        self._check(schema)
        if _is_open(schema):
            value = self._value(schema.get("additionalProperties", True))
            return f"(/<parameter={_KEY}>\\n/ {value})*"
        members = []
        for name, part, is_required in self._members(schema):
            opening = literal(f"<parameter={name}>\n")
            members.append(f"({opening} {self._value(part)}){'' if is_required else '?'}")
        return self._rules.add(" ".join(members))

    def _value(self, schema: Any) -> str:
        try:
            parts = alternatives(schema, self._definitions)
        except InvalidParameterError:  # llguidance may know what to do, and quotes any string.
            return f"{self._json(schema)} {literal(self._CLOSING)}"
        # What begins as a value of another type is read as one.
        starts = {"integer": r"0-9\-", "number": r"0-9\-", "array": r"\[", "object": r"\{"}
        taken = "".join(starts.get(str(part.get("type")), "") for part in parts)
        unlike_others = f"/([^{taken}](?s:.*))?/" if taken else ANY_TEXT
        options = []
        for part in parts:
            if part.get("type") == "string":
                text = self._string(part, "</parameter>", unlike_others)
                options.append(self._rules.closed_by(text, self._CLOSING))
            elif spellings := _xml_spellings(part):
                options += [literal(spelling + self._CLOSING) for spelling in spellings]
            else:
                options.append(f"{self._json(part)} {literal(self._CLOSING)}")
        return self._rules.add(self._either(options))


def _xml_spellings(schema: Schema) -> list[str]:
    """Of a schema that has few values. Some templates write Python's names for the constants."""
    by_type: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
    values = by_type.get(str(schema.get("type")), [])
    spellings = []
    for value in [schema["const"]] if "const" in schema else values:
        spellings.append(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        if value is None or isinstance(value, bool):
            spellings.append(str(value))
    return spellings


class GemmaArguments(_Arguments):
    """JSON with no spaces, bare names in alphabetical order, and a token for the quotes."""

    def __init__(self, root: Schema, rules: RuleSet) -> None:
        super().__init__(root, rules)
        self._by_schema: dict[str, str] = {}

    def rule(self) -> str:
        return self._value(self._root)

    def _value(self, schema: Any) -> str:
        key = json.dumps(schema)
        if key not in self._by_schema:
            name = self._by_schema[key] = self._rules.reserve()
            options = [self._of_one_type(part) for part in alternatives(schema, self._definitions)]
            self._rules.define(name, self._either(options))
        return self._by_schema[key]

    def _of_one_type(self, schema: Schema) -> str:
        rules = self._rules
        if "const" in schema:
            return self._constant(schema["const"])
        self._check(schema)
        match schema["type"]:
            case "string":
                text = self._string(schema, GEMMA_QUOTE)
                return f"{rules.text(GEMMA_QUOTE)} {rules.closed_by(text, GEMMA_QUOTE)}"
            case "array":
                return f'"[" {self._items(schema)} "]"'
            case "object":
                return f'"{{" {self._object(schema)} "}}"'
            case "null":
                return self._constant(None)
        return self._json(schema)

    def _constant(self, value: Any) -> str:
        if isinstance(value, dict | list):
            raise _refuse("a constant that is an object or an array")
        if value is None:
            return '("null" | "None")'  # Some templates write Python's name for it.
        if not isinstance(value, str):
            return literal(json.dumps(value))
        quote = self._rules.text(GEMMA_QUOTE)
        return f"{quote} {self._rules.closed_by(literal(value), GEMMA_QUOTE)}"

    def _items(self, schema: Schema) -> str:
        least = int(schema.get("minItems", 0))
        most = int(schema["maxItems"]) if "maxItems" in schema else None
        if most == 0:
            return ""
        item = self._value(schema.get("items", True))
        count = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        items = item if most == 1 else f'{item} ("," {item}){count}'
        return items if least else f"({items})?"

    def _object(self, schema: Schema) -> str:
        if _is_open(schema):
            member = f"/{_KEY}:/ {self._value(schema.get('additionalProperties', True))}"
            return f'({member} ("," {member})*)?'
        # From the last member back: the rest as it begins an object, and as it follows a member.
        as_first = as_later = self._rules.add("")
        members = sorted(self._members(schema), key=lambda member: member[0].lower())
        for name, part, is_required in reversed(members):
            present = f"{literal(name + ':')} {self._value(part)} {as_later}"
            as_first = self._rules.add(present if is_required else f"{present} | {as_first}")
            as_later = self._rules.add(f'"," {present}' + ("" if is_required else f" | {as_later}"))
        return as_first
