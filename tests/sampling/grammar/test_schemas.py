"""Whatever a schema's masks allow is valid, by jsonschema and by the library that wrote it."""

import datetime
import enum
import fractions
import ipaddress
import json
import pathlib
import random
import re
import uuid
import zoneinfo
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from grammar_walks import accepts, compiled, walks
from pydantic import BaseModel, Field, TypeAdapter

from samplepool import InvalidParameterError

# As zod's toJSONSchema, zod-to-json-schema and an older pydantic wrote them.
RECORDED = json.loads((pathlib.Path(__file__).parent / "recorded_schemas.json").read_text())


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"
    GREEN = "grün"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 20


class Cat(BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"
    coat: Literal["black"] = "black"


class Tabby(BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"
    coat: Literal["striped"] = "striped"


class Dog(BaseModel, extra="forbid"):
    barks: bool = True
    kind: Literal["dog", "puppy"] = "dog"


class Eel(BaseModel, extra="forbid"):
    kind: Literal["eel"]


class Box(BaseModel, extra="forbid"):
    kind: Literal["box"] = "box"
    inside: Annotated["Box | Dog", Field(discriminator="kind")]
    spare: Annotated["Box | None", Field(deprecated=True)] = None


def tagged(union, tag="kind"):
    return Annotated[union, Field(discriminator=tag)]


# Its other branch is any number, and pydantic rejects those that overflow a double.
FRACTION_AS_TEXT = {"type": "string", "format": "fraction"}
TYPES = {
    "enum keys": dict[Colour, int],
    "some enum keys": Annotated[dict[Colour, bool], Field(min_length=1)],
    "literal keys": dict[Literal["a"], None],
    "uuid keys": dict[uuid.UUID, bool],
    "date keys": dict[datetime.date, bool],
    "path keys": dict[pathlib.Path, bool],
    "short keys": dict[pydantic.constr(min_length=2, max_length=3), bool],
    "short keys by pattern": dict[pydantic.constr(pattern="^[a-z]+$", max_length=3), bool],
    "tags with defaults": tagged(Cat | Dog),
    "one tag with a default": tagged(Cat | Eel),
    "nested tags": tagged(tagged(Cat | Tabby, "coat") | Dog),
    "recursive tags": Box,
    "set of an enum": set[Colour],
    "large set": frozenset[Literal[tuple("abcdefgh")]],
    "set of one": pydantic.conset(int, max_length=1),
    "tuple": tuple[int, Colour, None],
    "json": pydantic.Json,
    "json list": pydantic.Json[list[int | None]],
    "json model": pydantic.Json[Dog],
    "fraction": Annotated[fractions.Fraction, pydantic.WithJsonSchema(FRACTION_AS_TEXT)],
    "bounded": pydantic.confloat(gt=1e-9, le=1e30),
    "multiple": pydantic.conint(multiple_of=7, gt=-50, lt=50),
    "password": Annotated[str, Field(pattern=re.compile(r"^(?=.*\d)(?!.*\s)(?!ab)[a-c\d ]{2,5}$"))],
    **{
        repr(kind): kind
        for kind in (
            *(bytes, pathlib.Path, pydantic.SecretStr, pydantic.SecretBytes, re.Pattern),
            *(pydantic.Base64Bytes, pydantic.Base64UrlBytes),
            *(uuid.UUID, pydantic.UUID1, pydantic.UUID4),
            *(datetime.date, datetime.time, datetime.datetime),
            *(ipaddress.IPv4Address, ipaddress.IPv4Network, ipaddress.IPv4Interface),
            *(ipaddress.IPv6Address, ipaddress.IPv6Network, ipaddress.IPv6Interface),
            *(pydantic.IPvAnyAddress, pydantic.IPvAnyNetwork, pydantic.IPvAnyInterface),
        )
    },
}


def valid_texts(schema, count=12, **options):
    texts = walks(schema, count, **options)
    assert texts
    validator = jsonschema.validators.validator_for(schema)
    checker = validator(schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER)
    for text in texts:
        checker.validate(json.loads(text))
    return texts


@pytest.mark.filterwarnings("ignore::FutureWarning")  # Python's, about a random regex.
@pytest.mark.parametrize("name", TYPES)
def test_output_for_pydantics_types_is_valid(name):
    adapter = TypeAdapter(TYPES[name])
    for text in valid_texts(adapter.json_schema(), 20):
        adapter.validate_json(text)


def test_an_int_enums_keys_are_written_as_pydantic_reads_them():
    adapter = TypeAdapter(dict[Level, bool])
    values = [adapter.validate_json(text) for text in walks(adapter.json_schema(), 20)]
    assert {key for value in values for key in value} == set(Level)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("enum keys", '{"red": 1, "grün": 2}'),
        ("set of an enum", '["blue", "red"]'),
        ("large set", '["a", "c", "h"]'),
        ("nested tags", '{"kind": "cat", "coat": "striped"}'),
        ("recursive tags", '{"inside": {"kind": "box", "inside": {"kind": "puppy"}}}'),
        ("json", json.dumps('{"a": [1, "x"]}')),
        ("password", '"ac1"'),
        (repr(ipaddress.IPv4Network), '"172.16.0.0/12"'),
        (repr(pydantic.IPvAnyAddress), '"2001:db8::1"'),
        (repr(re.Pattern), json.dumps(r"^(a|b)+[0-9]{3}\.$")),
    ],
)
def test_ordinary_values_are_allowed(name, text):
    assert accepts(TypeAdapter(TYPES[name]).json_schema(), text)


UNUSABLE = {"zod 4.6 jwt": "jwt", "zod 3 cidr": "Unsatisfiable"}


@pytest.mark.parametrize("name", sorted(RECORDED.keys() - UNUSABLE.keys()))
def test_output_for_recorded_schemas_is_valid(name):
    if "emoji" in name:  # Python's regexes have no \p.
        assert [accepts(RECORDED[name], text) for text in ('"🐝"', '"a"')] == [True, False]
    elif "affixes" in name:  # No random walk would spell them.
        assert [accepts(RECORDED[name], text) for text in ('"a.m/z"', '"a./z"')] == [True, False]
    else:
        valid_texts(RECORDED[name], 8)


@pytest.mark.parametrize("name", [name for name in RECORDED if "decimal" in name])
def test_decimals_keep_to_their_digits(name):
    digits, places = (None if word == "None" else int(word) for word in name.split()[-2:])
    adapter = TypeAdapter(pydantic.condecimal(max_digits=digits, decimal_places=places))
    for text in walks(RECORDED[name], 30):
        adapter.validate_json(text)


@pytest.mark.parametrize("name", ["path", "binary", "password", "int32", "markdown", "my-own"])
def test_a_format_that_only_annotates_allows_any_string(name):
    assert accepts({"type": "string", "format": name}, '"any text"')


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (TypeAdapter(set[str]).json_schema(), "uniqueItems"),
        (TypeAdapter(zoneinfo.ZoneInfo).json_schema(), "zoneinfo"),
        (TypeAdapter(pydantic.Json[pydantic.PositiveInt]).json_schema(), "contentSchema"),
        ({"type": "string", "pattern": "^a(?=b)."}, "look-around"),
        ({"type": "string", "pattern": "^(?!a+b)."}, "look-around"),
        ({"propertyNames": {"pattern": "^a", "maxLength": 2}}, "propertyNames"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"oneOf": [Cat.model_json_schema(), Cat.model_json_schema()]}, "oneOf"),
        ({"type": "object", "required": ["a"], "propertyNames": {"const": "b"}}, "'a'"),
        ({"type": "object", "required": ["a"], "additionalProperties": False}, "'a'"),
        ({"type": "object", "required": ["a"], "properties": {"a": {"$ref": "#"}}}, "'a'"),
        *((RECORDED[name], cause) for name, cause in UNUSABLE.items()),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(schema, cause):
    with pytest.raises(InvalidParameterError, match=cause):
        compiled(schema)


def test_a_keyword_in_an_unused_definition_is_no_reason_to_refuse():
    assert accepts({"type": "null", "$defs": {"set": {"uniqueItems": True}}}, "null")


def test_a_union_without_a_discriminator_keeps_a_tag_that_may_be_left_out():
    assert accepts({"oneOf": [Cat.model_json_schema(), Eel.model_json_schema()]}, "{}")


@pytest.mark.parametrize(
    "ahead",
    [
        r"(?!a)",
        r"(?!ab)",
        r"(?!.*\.\.)",
        r"(?!.*b)",
        r"(?![a.]*$)",
        r"(?!$)",
        r"(?!.*\.$)",
        "(?=.b)",
    ],
)
def test_a_leading_lookahead_allows_exactly_what_pythons_does(ahead):
    pattern = f"^{ahead}[ab.]{{0,3}}$"
    texts = {"", *(a + b + c for a in "ab." for b in ("", *"ab.") for c in ("", *"ab."))}
    start = compiled({"type": "string", "pattern": pattern})
    allowed = {text for text in texts if start.shared().consume_tokens(list(f'"{text}"'.encode()))}
    assert allowed == set(filter(re.compile(pattern).search, texts))


@pytest.mark.parametrize(
    ("bounds", "outside", "inside"),
    [
        ({"gt": 0, "le": 0.5}, "0", "0.001"),
        ({"gt": 3, "lt": 3.25}, "3", "3.1"),
        ({"ge": -3.25, "lt": -3}, "-3", "-3.25"),
    ],
)
def test_a_narrow_range_excludes_its_exclusive_bound(bounds, outside, inside):
    schema = TypeAdapter(pydantic.confloat(**bounds)).json_schema()
    assert [accepts(schema, text) for text in (outside, inside)] == [False, True]
    valid_texts(schema)


CLOSED = {"type": "object", "additionalProperties": False}
ONLY_N = {**CLOSED, "patternProperties": {"^n$": {"type": "integer"}}}


@pytest.mark.parametrize(
    "schema",
    [
        {**ONLY_N, "required": ["n"]},
        {**ONLY_N, "properties": {"n": {"minimum": 7}}, "required": ["n"]},
        {"allOf": [ONLY_N, {"required": ["n"]}]},
        {"$ref": "#/$defs/n", "required": ["n"], "$defs": {"n": ONLY_N}},
    ],
)
def test_no_comma_follows_the_last_key_that_a_pattern_allows(schema):
    assert not compiled(schema).shared().consume_tokens(list(b'{"n": 7,'))
    assert accepts(schema, '{"n": 7}')
    valid_texts(schema)


def test_a_branch_that_could_never_end_is_left_out():
    endless = {**CLOSED, "properties": {"a": {"$ref": "#/$defs/endless"}}, "required": ["a"]}
    schema = {"anyOf": [{"$ref": "#/$defs/endless"}, {"const": 1}], "$defs": {"endless": endless}}
    assert not compiled(schema).shared().consume_tokens(list(b"{"))
    assert accepts(schema, "1")


def random_schema(rng, depth):
    """Its few keys and narrow ranges often contradict each other."""
    kind = rng.choice(["leaf", "object", "object", "array", "union"] if depth else ["leaf"])
    if kind == "leaf":
        low = rng.choice([-2, 0, 0.5, 1, 3])
        number = {"type": rng.choice(["integer", "number"])}
        number[rng.choice(["minimum", "exclusiveMinimum"])] = low
        number[rng.choice(["maximum", "exclusiveMaximum"])] = low + rng.choice([0, 0.25, 1, 4])
        text = {"type": "string", "pattern": "^(a|bbb)$", "maxLength": rng.randrange(4)}
        multiple = number | {"multipleOf": rng.choice([0.5, 2, 5])}
        return rng.choice([number, multiple, text, False, {"type": "null"}, {"enum": [1, "a"]}])
    if kind == "union":
        parts = [random_schema(rng, depth - 1) for _ in range(2)]
        return {rng.choice(["anyOf", "allOf", "oneOf"]): parts}
    if kind == "array":
        optional = {
            "prefixItems": [random_schema(rng, depth - 1)],
            "minItems": rng.randrange(3),
            "maxItems": rng.randrange(3),
            "uniqueItems": True,
        }
        schema = {"type": "array", "items": random_schema(rng, depth - 1)}
    else:
        pattern = rng.choice(["^a$", "^[ab]$", "^(b|cc)$", "^c{1,2}$"])
        optional = {
            "properties": {name: random_schema(rng, depth - 1) for name in rng.sample("abc", 2)},
            "required": rng.sample(["a", "b", "cc"], rng.randrange(3)),
            "patternProperties": {pattern: random_schema(rng, depth - 1)},
            "propertyNames": rng.choice([{"enum": ["a", "cc"]}, {"pattern": "^[ab]$"}, True]),
            "maxProperties": rng.randrange(4),
        }
        schema = dict(CLOSED)
    return schema | {key: value for key, value in optional.items() if rng.random() < 0.5}


def test_a_random_schema_is_refused_or_leads_only_to_valid_output():
    usable = 0
    for seed in range(200):
        schema = {"allOf": [random_schema(random.Random(seed), 3)]}
        try:
            valid_texts(schema, 6, disable_any_whitespace=True)
        except InvalidParameterError:
            continue
        usable += 1
    assert usable > 60
