import json
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from samplepool import InvalidParameterError, SamplingParams


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def array(items, least, most):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


WORD = {"type": "string", "maxLength": 8}
SMALL = {"type": "integer", "minimum": -5, "maximum": 120}
SCHEMAS = [
    record(name=WORD, age=SMALL),
    record(mood={"enum": ["glad", "sad", None, 3]}, sure={"type": "boolean"}),
    array({"type": "number", "exclusiveMinimum": 0, "maximum": 1}, 1, 3),
    array(record(id={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}), 1, 2),
    {"anyOf": [SMALL, WORD, {"type": "null"}]},
    record(day={"type": "string", "format": "date"}, host={"type": "string", "format": "ipv4"}),
    {
        "type": "array",
        "prefixItems": [
            {"const": "é🐝\n"},
            {"type": "integer", "multipleOf": 7, "minimum": 0, "maximum": 999},
        ],
        "items": False,
        "minItems": 2,
    },
    {
        "$ref": "#/$defs/tree",
        "$defs": {"tree": record(twigs=array({"$ref": "#/$defs/tree"}, 0, 1))},
    },
    {"allOf": [record(a=SMALL), {"properties": {"a": {"minimum": 100}}}]},
    {**record(a=WORD, b=SMALL, c={"type": "null"}), "required": ["b"]},
]


def constrained(structure, **fields):
    return SamplingParams(structured_outputs=structure, **{"seed": 0, "max_tokens": 48, **fields})


def test_of_200_outputs_every_finished_one_validates(pool):
    params = [constrained({"json": schema}, n=20, temperature=1.2) for schema in SCHEMAS]
    results, finished = pool.generate(["Here is the JSON: "] * len(SCHEMAS), params), []
    for schema, result in zip(SCHEMAS, results, strict=True):
        assert result.error is None
        assert "llguidance" in result.system_fingerprint
        values = [json.loads(x.text) for x in result.outputs if x.finish_reason == "stop"]
        for value in values:
            jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())
        finished.append(len(values))
    print(f"{sum(finished)} of 200 finished")
    assert min(finished) >= 5
    assert sum(finished) >= 150


@pytest.mark.parametrize(
    ("structure", "pattern"),
    [
        ({"regex": r"[a-z]{3}/\d\d"}, r"[a-z]{3}/\d\d"),
        ({"choice": ["yes", "no", "peut-être"]}, "yes|no|peut-être"),
        ({"grammar": 'root ::= "(" [0-9] ("+" [0-9])? ")"'}, r"\(\d(\+\d)?\)"),
        ({"grammar": 'start: NAME "=" NAME\nNAME: /[xy]/'}, "[xy]=[xy]"),
        ({"json": record(a={"const": 1}), "disable_any_whitespace": True}, '{"a":1}'),
    ],
)
def test_the_other_kinds(pool, structure, pattern):
    [result] = pool.generate("Answer: ", constrained(structure, n=4))
    for output in result.outputs:
        assert re.fullmatch(pattern, output.text)
        assert output.finish_reason == "stop"


def test_a_json_object(pool):
    chat = [{"role": "user", "content": 'Reply with {"ok": true} and nothing else.'}]
    [result] = pool.chat(chat, constrained({"json_object": True}, temperature=0))
    assert isinstance(json.loads(result.outputs[0].text), dict)


def test_a_required_key_that_a_pattern_also_matches_ends_the_object(pool):
    schema = record() | {"required": ["n"], "patternProperties": {"^n$": SMALL}}
    [result] = pool.generate("Here is the JSON: ", constrained({"json": schema}, seed=2, n=8))
    assert result.error is None
    for output in result.outputs:
        assert "," not in output.text
    jsonschema.validate(json.loads(result.outputs[0].text), schema)


def test_past_its_end_a_grammar_allows_only_end_tokens(pool):
    params = constrained({"choice": ["a"]}, ignore_eos=True, max_tokens=5)
    [output] = pool.generate("Hi", params)[0].outputs
    assert (output.text, output.token_ids[1:], output.finish_reason) == ("a", [2] * 4, "length")


def test_a_grammar_that_crashes_its_compiler_is_refused(pool, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])  # Not all entries are strings.
    chain = {str(number): {"$ref": f"#/$defs/{number + 1}"} for number in range(5000)}
    schema = {"$ref": "#/$defs/0", "$defs": {**chain, "5000": {"type": "null"}}}
    with pytest.raises(InvalidParameterError, match=r"^structured_outputs: is too complex"):
        pool.generate("Hi", constrained({"json": schema}))
    assert pool.generate("Hi", constrained({"choice": ["fine"]}))[0].outputs[0].text == "fine"


def test_a_grammar_that_never_compiles_is_refused_and_stalls_no_other(pool):
    with ThreadPoolExecutor(1) as thread:
        endless = thread.submit(pool.generate, "Hi", constrained({"regex": "a?" * 100_000}))
        time.sleep(0.5)  # Lets it go first. The test holds in either order.
        [result] = pool.generate("Hi", constrained({"choice": ["meanwhile"]}))
        assert (result.outputs[0].text, endless.done()) == ("meanwhile", False)
        with pytest.raises(InvalidParameterError, match="takes more than 5 s"):
            endless.result()
