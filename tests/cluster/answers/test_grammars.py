"""Whatever the masks allow is a valid call or answer, and they allow what templates write."""

import json
from enum import Enum
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from tool_models import FAMILIES, calls_of, model_of, read_tokens, tool

from samplepool import InvalidParameterError
from samplepool.sampling.grammar.grammar import fill_masks_at_once


class Unit(Enum):
    HOT = "hot"
    HOTTER = "hot 2"


class Place(pydantic.BaseModel):
    code: Annotated[str, pydantic.Field(pattern=r"^[A-Z]{2}\d$")]
    within: "Place | None" = None


class Forecast(pydantic.BaseModel):
    city: Annotated[str, pydantic.Field(min_length=1, max_length=6)]
    days: Annotated[int, pydantic.Field(ge=1, le=14)]
    unit: Unit = Unit.HOT
    note: str | None = None
    either: Annotated[int, pydantic.Field(ge=0, le=9)] | str = 0
    level: Literal["1", 2, None] = "1"
    exact: bool = False
    places: Annotated[list[Place], pydantic.Field(max_length=2)] = []
    weights: dict[str, Annotated[float, pydantic.Field(ge=0, le=1)]] = {}


SCHEMAS = {"get": Forecast.model_json_schema(), "get_all": {"type": "object", "properties": {}}}
SCHEMAS["get_all"]["additionalProperties"] = False
TOOLS = [tool(name, schema) for name, schema in SCHEMAS.items()]
STRICT = [tool(name, schema, strict=True) for name, schema in SCHEMAS.items()]
ANSWER = {"type": "object", "properties": {"sure": {"type": "boolean"}}, "required": ["sure"]}
ANSWER["additionalProperties"] = False
REASONERS = [name for name, family in FAMILIES.items() if family.reasons]


def allowed(mask, model):
    assert isinstance(mask, np.ndarray), mask
    return np.unpackbits(mask, count=model.description.vocab_size, bitorder="little") == 1


def walk(model, request, seed, longest=700):
    """Random tokens that the masks allow. They tend to go on with a marker that they have begun."""
    rng = np.random.default_rng(seed)
    state = model.grammar_of(request).follow(seed)
    formats = model.tokenizer.formats
    phrases = ['"', '"', ",", "}", "]", "\n</parameter>\n", '<|"|>', *model.family.ends]
    phrases += [formats.calls.syntax.opening or "{"]
    if formats.reasoning:
        phrases += [formats.reasoning.opening, formats.reasoning.closing]
    phrases = [model.encode(phrase) for phrase in phrases]
    tokens, wanted = [], []
    while len(tokens) < longest and not model.end_ids.intersection(tokens[-1:]):
        [mask] = fill_masks_at_once([(state, tokens, len(tokens), ())])
        options = allowed(mask, model)
        if not wanted and rng.random() < 0.6:
            wanted = list(phrases[rng.integers(len(phrases))])
        if wanted and options[wanted[0]]:
            tokens.append(wanted.pop(0))
        else:
            wanted = []
            tokens.append(int(rng.choice(np.flatnonzero(options))))
    return tokens


def outputs(model, count, **options):
    """Those of `count` walks that end."""
    found = []
    for seed in range(count):
        request = model.admit(**options)
        output = read_tokens(request, walk(model, request, seed))
        if output.finish_reason != "length":
            found.append(output)
            for name, arguments in calls_of(output):
                jsonschema.validate(arguments, SCHEMAS[name])
    assert len(found) > count // 2
    return found


def shown(model, output):
    return model.tokenizer.decode(output.token_ids, False)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_required_call_is_valid_by_construction(name):
    model = model_of(name)
    found = outputs(model, 16, tools=TOOLS, tool_choice="required")
    for output in found:
        assert (output.finish_reason, output.text) == ("tool_calls", ""), shown(model, output)
    assert {call.name for output in found for call in output.tool_calls} == {*SCHEMAS}
    most = max(len(output.tool_calls) for output in found)
    assert (most > 1) == model.family.has_parallel_calls

    named = {"type": "function", "function": {"name": "get"}}
    for output in outputs(model, 6, tools=TOOLS, tool_choice=named):
        assert [call.name for call in output.tool_calls] == ["get"], shown(model, output)


@pytest.mark.parametrize("name", FAMILIES)
def test_with_strict_tools_an_answer_is_text_or_has_valid_calls(name):
    model = model_of(name)
    found = outputs(model, 20, tools=STRICT)
    assert {bool(output.tool_calls) for output in found} == {False, True}
    opening = model.tokenizer.formats.calls.syntax.opening
    assert not [output.text for output in found if opening and opening in output.text]


@pytest.mark.parametrize("name", FAMILIES)
def test_with_a_schema_and_tools_an_answer_has_the_one_or_calls(name):
    model = model_of(name)
    found = outputs(model, 20, tools=STRICT, params={"structured_outputs": {"json": ANSWER}})
    assert {bool(output.tool_calls) for output in found} == {False, True}
    for output in found:
        if not output.tool_calls:
            jsonschema.validate(json.loads(output.text), ANSWER)


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() - {"gpt-oss", "mistral as list"}))
def test_the_grammar_allows_what_the_template_writes(name):
    model = model_of(name)
    arguments = {"city": "Oslo", "days": 3, "note": '<"a">\n', "either": "b", "exact": True}
    arguments |= {"places": [{"code": "NO1", "within": None}], "weights": {"x": 0.5}}
    calls = [{"name": "get", "arguments": arguments}, {"name": "get_all", "arguments": {}}]
    calls = [{"id": "abcDEF123", "type": "function", "function": call} for call in calls]
    message = {"role": "assistant", "tool_calls": calls[: 1 + model.family.has_parallel_calls]}
    if model.family.reasons:
        message["reasoning"] = "Hm."
    tokens = model.tokens_of_turn(message, TOOLS)
    for options in ({"tools": TOOLS, "tool_choice": "required"}, {"tools": STRICT}):
        state = model.grammar_of(model.admit(**options)).follow(0)
        for index, token in enumerate(tokens):
            mask = state.timed_mask(tokens, index, ())
            assert allowed(mask, model)[token], model.tokenizer.decode(tokens[: index + 1], False)


@pytest.mark.parametrize("name", REASONERS)
def test_a_schema_applies_after_the_reasoning(name):
    model = model_of(name)
    params = {"structured_outputs": {"json": ANSWER}}
    found = outputs(model, 12, separate_reasoning=True, params=params)
    assert any(output.reasoning for output in found)
    for output in found:
        jsonschema.validate(json.loads(output.text), ANSWER)


@pytest.mark.parametrize("budget", [0, 1, 7])
@pytest.mark.parametrize("name", REASONERS)
def test_reasoning_is_free_up_to_its_budget_and_is_then_closed(name, budget):
    model = model_of(name)
    form = model.tokenizer.formats.reasoning
    request = model.admit(params={"thinking_token_budget": budget})
    grammar = model.grammar_of(request)
    tokens = (
        [] if request.params.answer_format.reasoning == "inside" else model.encode(form.opening)
    )
    line_break = model.encode("\n") if form.closing == "</think>" else []
    free = max(budget - len(line_break), 0)
    for _ in range(free):
        assert allowed(grammar.mask_after(tokens), model).all()
        tokens += model.encode("x")
    for token in line_break + model.encode(form.closing):
        assert np.flatnonzero(allowed(grammar.mask_after(tokens), model)).tolist() == [token]
        tokens.append(token)
    assert allowed(grammar.mask_after(tokens), model).all()
    output = read_tokens(request, tokens + model.encode(form.content_opening + "Yes"))
    assert (output.reasoning or "", output.text) == ("x" * free, "Yes")
    assert output.num_reasoning_tokens == free + len(line_break)


@pytest.mark.parametrize("name", ["qwen3", "qwen3 in pieces", "qwen3.5", "gpt-oss"])
def test_a_mask_depends_on_the_tokens_alone_whatever_was_drafted_before(name):
    model = model_of(name)
    request = model.admit(tools=TOOLS, tool_choice="required", params={"thinking_token_budget": 9})
    grammar = model.grammar_of(request)
    for seed in range(6):
        tokens = walk(model, request, seed, longest=50)[:-1]
        plain = grammar.follow("plain")
        expected = [plain.timed_mask(tokens, n, ()) for n in range(len(tokens) + 1)]
        assert np.array_equal(grammar.mask_after(tokens), expected[-1])
        rng = np.random.default_rng(seed)
        state = grammar.follow("drafted")
        for length in [*sorted(rng.integers(len(tokens), size=12)), 0]:
            state.timed_mask(tokens, length, rng.integers(250, size=3).tolist())
            for end in range(length, min(length + 15, len(tokens))):
                mask = state.timed_mask(tokens, length, tokens[length:end])
                assert np.array_equal(mask, expected[end])


@pytest.mark.parametrize(
    ("name", "part", "problem"),
    [
        ("qwen3", {"not": {"type": "string"}}, "not"),
        ("gemma4", {"type": "array", "uniqueItems": True}, "get: uniqueItems cannot be enforced"),
        ("gemma4", {"$ref": "#/properties/a"}, "get: .* cannot be enforced"),
        ("qwen3.5", {"type": "array", "items": {"$ref": "#"}}, r"get: a \$ref to anything but"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_only_where_it_would_be(name, part, problem):
    tools = [tool("get", {"type": "object", "properties": {"a": part | {"description": "A"}}})]
    model_of(name).admit(tools=tools)
    with pytest.raises(InvalidParameterError, match=problem):
        model_of(name).admit(tools=tools, tool_choice="required")
