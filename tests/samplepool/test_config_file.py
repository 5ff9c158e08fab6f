"""A config means what its writer meant, or a message names the value."""

import json
import random

import pytest
import yaml

from samplepool import InvalidParameterError
from samplepool.flags import split_options


@pytest.fixture
def read(tmp_path, caplog):
    def read(content, **flags):
        caplog.clear()
        path = tmp_path / "pool.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        pool, sampling = split_options(path, flags, "pool")
        return pool | sampling

    return read


def same(found, expected):
    """Python's == takes True for 1."""
    return json.dumps(found) == json.dumps(expected)


# From the core schema, in section 10.3.2 of the YAML 1.2 specification.
YAML_1_2 = {
    **{text: text for text in ["yes", "no", "On", "OFF", "y", "12:30", "1:30.5", "1_000", "0b11"]},
    **{text: text for text in ["2024-01-31", "2024-02-30", "2024-01-31T10:00:00Z", "=", "tRue"]},
    **{"010": 10, "089": 89, "0o17": 15, "0x1F": 31, "-7": -7, "1e-5": 1e-5, "1.5e3": 1500.0},
    **{"-.5": -0.5, "true": True, "FALSE": False, "null": None, "~": None, "'1'": "1"},
}


@pytest.mark.parametrize(("text", "value"), YAML_1_2.items())
def test_free_form_values_are_read_as_yaml_1_2(read, text, value):
    found = read(f"structured_outputs: {{json: {{enum: [{text}]}}}}")
    assert same(found, {"structured_outputs": {"json": {"enum": [value]}}})


def test_a_plugins_args_keep_their_yaml_1_1_meaning_with_a_warning(read, caplog):
    found = read("observers: [{name: a, args: {on: no, at: [12:30, 010, 2024-01-31, 1e-5, 7]}}]")
    assert same(found["observers"][0]["args"], {"on": False, "at": [750, 8, "2024-01-31", 1e-5, 7]})
    named = [message.partition(": ")[2].partition(" ")[0] for message in caplog.messages]
    assert named == ["no", "12:30", "010"]


@pytest.mark.parametrize("schema", ["{enum: [yes], type: boolean}", "{type: integer, const: 1_0}"])
def test_values_of_a_schema_that_asks_for_switches_or_numbers_are_those(read, caplog, schema):
    text = f"structured_outputs: {{json: {schema}}}"
    assert same(read(text), yaml.safe_load(text))
    assert caplog.messages == []


def test_switches_and_numbers_keep_their_yaml_1_1_spellings(read, caplog):
    found = read("enable_prefix_caching: no\nignore-eos: On\nmax_tokens: 1_000\nstep_timeout: 1:30")
    switches = {"enable_prefix_caching": False, "step_timeout": 90, "ignore_eos": True}
    assert same(found, switches | {"max_tokens": 1000})
    assert caplog.messages == []


def test_a_schemas_keywords_get_the_types_that_they_take(read):
    schema = """
        additionalProperties: no
        required: [no, 1]
        properties:
          no: {type: [string, null], pattern: 007, maxLength: 1_000}
          1: {type: null}
          default: {minimum: 1e-5, uniqueItems: yes, const: yes}"""
    properties = {
        "no": {"type": ["string", "null"], "pattern": "007", "maxLength": 1000},
        "1": {"type": "null"},
        "default": {"minimum": 1e-5, "uniqueItems": True, "const": "yes"},
    }
    expected = {"additionalProperties": False, "required": ["no", "1"], "properties": properties}
    assert same(
        read(f"structured_outputs:\n  json:{schema}")["structured_outputs"]["json"], expected
    )


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("chat_date: 2026-01-31", "2026-01-31"),
        (
            "stop: [2024-02-30, 1.10, no, true, null, =]",
            ["2024-02-30", "1.10", "no", "true", "null", "="],
        ),
        ("stop: 5", "5"),
        ("stop: null", None),
        ('stop: ["\\ud83d\\udc1d"]', ["🐝"]),
        ("bad_words: [007, off]", ["007", "off"]),
        ("bad_words: [N/A, None]", ["N/A", "None"]),
        ("dtype: float32 #exact", "float32"),
        ("revision: 1234e56", "1234e56"),
        ("name: 2024", "2024"),
        ("structured_outputs: {choice: [Yes, No, 1]}", {"choice": ["Yes", "No", "1"]}),
        ("replica_groups: [{name: 1, max_num_seqs: 2}]", [{"name": "1", "max_num_seqs": 2}]),
        ("logit_bias: {5: -1}", {5: -1}),
        ("top_k: !!int '5'", 5),
    ],
)
def test_text_options_are_read_as_they_are_written(read, caplog, text, value):
    assert list(read(text).values()) == [value]
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stop: ###", "stop: the value is empty, since '###' is a comment; quote it"),
        ("bad-words: ## Title\ntop_k: 1", "the value is empty"),
        ("stop:\n- END\n- ###", r"the value is empty.*line 3"),
        ("stop: [END, ###]", "if a value is text, quote it"),
        ("stop: User:", "if a value is text, quote it"),
        ("stop: **", "if a value is text, quote it"),
        ("stop: !END", "if a value is text, quote it"),
        ("stop: [{{x}}]", "if the value is text, quote it"),
        ("stop: false", "stop: should be a valid list"),
        ("max_tokens: 2024-02-30", "max_tokens: should be a valid integer"),
        ("max_tokens: !!int many", "does not fit its type"),
        ("max_tokens: !!python/name:os.system", "constructor"),
        ('structured_outputs: {regex: "\\d+"}', "single quotes"),
        ("structured_outputs:\n\tregex: a", "line 2.*a tab"),
        ("top_k:\xa01\ntop_p: 1", "no-break space"),
        ("```yaml\ntop_k: 1\n```", "Markdown fence"),
        ('// Mine\n{"top_k": 1, "n": 2}', "a comment starts with #"),
        ("top_k = 1", "should map option names to values"),
        ("top_k: 1\ntop_k: 1", "top_k: is given twice"),
        ("logit_bias:\n  5: 1\n  5: 2", r"logit_bias: '5' is given twice \(line 3"),
        ("structured_outputs: {json: {type: string, type: number}}", "'type' is given twice"),
        ('{"logit_bias": {"5": 1, "5": 2}}', "'5' is given twice"),
        ("stop: &a [*a]", "an alias contains itself"),
        ("stop: café".encode("cp1252"), "'utf-8' codec can't decode byte 0xe9"),
        ("stop: a\x01", "special characters are not allowed"),
    ],
)
def test_a_slip_is_one_line_that_names_it(read, caplog, text, message):
    with pytest.raises(InvalidParameterError, match=message) as refusal:
        read(text)
    assert "\n" not in str(refusal.value)
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("", "is empty"),
        ("max_tokens:", "max_tokens: the value is empty"),
        ("max_tokens: # Later", "the value is empty; write null"),
        ("stop: # Question", "'# Question' is a comment"),
        ("structured_outputs:\n  json:\n    const: #fff", "json.const: the value is empty"),
        ("structured_outputs:\n  regex: Issue #[0-9]", "the value ends at 'Issue'"),
        ("max_tokens: 010", "010 is read as octal, so 8"),
        ("observers: {name: a, args: {b: no}}", "observers.args.b: no is read as false"),
        ("stop: \\n", "a backslash and a letter"),
        ("stop: “END”", "curly quotes"),
        ("stop: None", "not a missing value"),
    ],
)
def test_a_doubtful_value_is_named(read, caplog, text, warning):
    read(text)
    [message] = caplog.messages
    assert warning in message


def test_flags_are_checked_like_the_file(read, caplog):
    assert read("top_k: 1", stop=['["a", "b"]'])["stop"] == ['["a", "b"]']
    assert "one string, not a list" in caplog.text
    with pytest.raises(InvalidParameterError, match="logit_bias: '5' is given twice"):
        read("top_k: 1", logit_bias='{"5": 1, "5": 2}')


def test_anchors_and_merges_give_what_pyyaml_gives(read):
    text = """replica_groups:
      - &a {name: a, device: cpu, max_num_seqs: 2}
      - &b {<<: *a, name: b, max_num_seqs: 3}
      - {<<: [*b, *a], name: c}"""
    assert same(read(text), yaml.safe_load(text))


def test_aliases_cannot_blow_a_config_up(read):
    levels = [f"&a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(30)]
    with pytest.raises(InvalidParameterError, match="characters of JSON"):
        read(f"structured_outputs: {{json: {{enum: [&a0 x, {', '.join(levels)}]}}}}")


def test_what_json_and_pyyaml_write_is_read_back(read):
    rng = random.Random(0)
    values = ["yes", "12:30", "###", "🐝", "a: b", "2024-01-31", "", 1e-7, 1e22, 8, True, None]
    for _ in range(30):
        config = {"structured_outputs": {"json": {"enum": rng.sample(values, 5)}}}
        text = json.dumps(config, indent=rng.choice([None, 2, "\t"]))
        assert same(read(text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))), config)
        text = yaml.safe_dump(config, default_flow_style=rng.choice([True, False]))
        assert same(read(text.replace("\n", "\r\n").encode("utf-16")), config)
