"""What a family's template writes is read back, whole and streamed, and all else stays text."""

import json
import random
import time

import pytest
from tool_models import FAMILIES, Family, Model, calls_of, model_of, read_tokens, tool

TYPES = {"text": "string", "count": "integer", "share": "number", "flag": "boolean"}
TYPES |= {"items": "array", "options": "object"}
PROPERTIES = {name: {"type": kind, "description": "A"} for name, kind in TYPES.items()}
PROPERTIES["items"]["items"] = {"type": "string"}
TOOLS = [tool(name, {"type": "object", "properties": PROPERTIES}) for name in ("get", "get_all.v2")]
PIECES = ["a", "12", "true", " ", "\n", '"', "\\", "{", "}", "]", ",", "k:", "é", "🐝", "<", "```"]
TAGS = ["</tool_call>", "<tool_call>", "</function>", "</parameter>.", "<tool_call|>", "[ARGS]"]
TAGS += ["[TOOL_CALLS]", "<|end|>", "<|message|>", "<\uff5ctool\u2581call\u2581end\uff5c>"]


def random_text(rng, pieces=(*PIECES, *TAGS)):
    return "".join(rng.choices(pieces, k=rng.randrange(6)))


def random_arguments(rng):
    values = {
        "text": random_text(rng),
        "count": rng.randrange(-5, 2**70),
        "share": rng.random(),
        "flag": rng.random() < 0.5,
        "items": [random_text(rng) for _ in range(rng.randrange(3))],
        "options": {"deep": {"a b": [1, None, random_text(rng)]}},
    }
    return dict(rng.sample(sorted(values.items()), rng.randrange(len(values) + 1)))


def random_turn(rng, family):
    count = rng.randrange(4 if family.has_parallel_calls else 2)
    calls = [(rng.choice(TOOLS)["function"]["name"], random_arguments(rng)) for _ in range(count)]
    message = {"role": "assistant", "content": ""}
    if not calls or (family.has_text_beside_calls and rng.random() < 0.5):
        message["content"] = f"So{random_text(rng, PIECES)}."
    if family.reasons and (calls or family.template != "gemma4"):
        message["reasoning"] = f"Hm{random_text(rng, [*PIECES, '<tool_call>'])}."
    message["tool_calls"] = [
        {
            "id": f"abcDEF12{i}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(given)},
        }
        for i, (name, given) in enumerate(calls)
    ]
    return message, calls


@pytest.mark.parametrize("name", FAMILIES)
def test_what_the_template_writes_is_read_back_however_it_is_cut(name):
    model = model_of(name)
    rng = random.Random(0)
    for _ in range(25):
        message, calls = random_turn(rng, model.family)
        tokens = model.tokens_of_turn(message, TOOLS)
        whole = read_tokens(model.admit(tools=TOOLS), tokens)
        assert calls_of(whole) == calls, model.tokenizer.decode(tokens, False)
        assert whole.text == message["content"]
        assert whole.reasoning == message.get("reasoning")
        assert whole.finish_reason == ("tool_calls" if calls else "stop")
        assert len({call.id for call in whole.tool_calls}) == len(calls)
        assert read_tokens(model.admit(tools=TOOLS), tokens, range(1, len(tokens))) == whole


@pytest.mark.parametrize("name", FAMILIES)
def test_an_output_that_ends_at_any_token_has_only_whole_calls_and_keeps_the_rest(name):
    model = model_of(name)
    calls = [("get", {"text": "needle </tool_call>"})] * (1 + model.family.has_parallel_calls)
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    written = [{"id": "abcDEF123", "type": "function", "function": one} for one in functions]
    tokens = model.tokens_of_turn({"role": "assistant", "tool_calls": written}, TOOLS)
    request = model.admit(tools=TOOLS)
    for end in range(1, len(tokens)):
        request.choices = [type(request.choices[0])(request, 0)]
        output = read_tokens(request, tokens[:end], range(1, end))
        assert calls_of(output) == calls[: len(output.tool_calls)]
        assert output.finish_reason == "length"
        needles = model.tokenizer.decode(tokens[:end], False).count("needle")
        assert len(output.tool_calls) + output.text.count("needle") == needles


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen2.5", 'Look: \n<tool_call>\n{"name": "get", "arguments": {"a": }}\n</tool_call> '),
        ("qwen2.5", '<tool_call>{"name": "get", "arguments": [1]}</tool_call>'),
        ("qwen2.5", '<tool_call>{"name": "get", "arguments": {"a": NaN}}</tool_call>'),
        ("qwen2.5", '<tool_call>{"name": "get", "text": "misplaced"}</tool_call>'),
        ("qwen2.5", '<tool_call>{"name": "\\ud800", "arguments": {}}</tool_call>'),
        ("qwen2.5", '<tool_call>{"name": "get", "arguments": ' + "[" * 2000 + "</tool_call>"),
        ("qwen3", "\n\nThe tags <tool_call> and <think> are text here.\n"),
        ("qwen3 coder", "<tool_call>\n<function=get>\nstray\n</function>\n</tool_call>"),
        ("llama3", '{"name": "Ada", "parameters": {}}'),
        ("llama3", 'Write {"name": "get", "parameters": {}}'),
        ("mistral", "[TOOL_CALLS]get[ARGS]{'text': 1}"),
        ("gemma4", '<|tool_call>call:get{text:<|"|>a}<tool_call|>'),
        ("gpt-oss", "<|channel|>commentary to=functions.get<|message|>{"),
    ],
)
def test_output_that_does_not_parse_is_text(name, text):
    output = model_of(name).read(text, tools=TOOLS)
    assert (output.text, output.tool_calls, output.finish_reason) == (text, [], "stop")


@pytest.mark.parametrize(
    ("name", "text", "content"),
    [
        ("qwen2.5", '<tool_call>{"arguments": {"text": "a\nb"}, "name": "get"}', ""),
        ("qwen2.5", '<tool_call>{"name": "get", "arguments": "{\\"text\\": \\"a\\\\nb\\"}"}', ""),
        (
            "qwen2.5",
            'A <tool_call> tag:\n<tool_call>{"name":"get","arguments":{"text":"a\\nb"}}'
            "</tool_call> Ok",
            "A <tool_call> tag:\nOk",
        ),
        (
            "llama3",
            '<|python_tag|>{"type": "function", "name": "get", "parameters": {"text": "a\\nb"}}',
            "",
        ),
        (
            "gpt-oss",
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary"
            ' to=functions.get <|constrain|>json<|message|>{"text":"a\\nb"}',
            "Wait.",
        ),
    ],
)
def test_what_models_write_beside_their_templates_form_is_read_too(name, text, content):
    output = model_of(name).read(text, tools=TOOLS)
    assert (calls_of(output), output.text) == ([("get", {"text": "a\nb"})], content)


CALL = '<tool_call>\n{"name": "get", "arguments": {}}\n</tool_call>'


def test_without_parallel_calls_the_output_ends_where_a_second_one_begins():
    model = model_of("qwen3")
    output = model.read(f"{CALL}\n{CALL}", tools=TOOLS, parallel_tool_calls=False)
    assert (calls_of(output), output.text) == ([("get", {})], "")
    assert output.finish_reason == "tool_calls"
    assert len(output.token_ids) < len(model.encode(CALL)) + 5


def test_an_id_follows_from_the_prompt_and_the_seed():
    def id_of(name="qwen3", text=CALL, **options):
        return model_of(name).read(text, tools=TOOLS, **options).tool_calls[0].id

    other_prompt = [{"role": "user", "content": "Snow?"}]
    assert len({id_of(), id_of(), id_of(params={"seed": 2}), id_of(messages=other_prompt)}) == 3
    assert id_of() == "call_ded7by2ekftb4b2dfy2jhcav"  # Stored conversations depend on it.
    short = id_of("mistral", "[TOOL_CALLS]get[ARGS]{}")
    assert (len(short), short.isalnum()) == (9, True)


THOUGHT = "<think>\nHm.\n</think>\n\nYes."


def test_reasoning_is_apart_unless_the_request_or_the_pool_says_otherwise():
    model = model_of("qwen3")
    output = model.read(THOUGHT)
    assert (output.text, output.reasoning) == ("Yes.", "Hm.")
    assert output.num_reasoning_tokens == len(model.encode("\nHm.\n"))
    assert model.admit().shard_params.structured_outputs is None  # So its tokens are as they were.
    hidden = model.read(THOUGHT, include_reasoning=False)
    assert (hidden.text, hidden.reasoning) == ("Yes.", None)

    by_option = Model(FAMILIES["qwen3"], reasoning_parser="none")
    for output in (model.read(THOUGHT, separate_reasoning=False), by_option.read(THOUGHT)):
        assert (output.text, output.reasoning, output.num_reasoning_tokens) == (THOUGHT, None, None)


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "mistral"])
def test_a_schema_that_the_release_took_keeps_its_grammar_until_reasoning_is_asked_for(name):
    params = {"structured_outputs": {"json_object": True}}
    request = model_of(name).admit(params=params)
    assert request.shard_params.structured_outputs == request.params.structured_outputs
    assert model_of(name).read("{}", params=params).text == "{}"
    request = Model(FAMILIES[name], reasoning_parser="auto").admit(params=params)
    assert request.shard_params.structured_outputs.reasoning


@pytest.mark.parametrize(
    ("begun", "text", "reasoning"),
    [("<think>\nWell", "so</think>Yes", "so"), ("It is", "Yes", None)],
)
def test_a_continued_message_goes_on_in_the_part_where_it_was(begun, text, reasoning):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{# <think> #}"
    messages = [{"role": "user", "content": "Is <think> a tag?"}]
    messages.append({"role": "assistant", "content": begun})
    options = {"variables": {"continue_final_message": True}, "separate_reasoning": True}
    output = Model(Family(template)).read(text, messages=messages, **options)
    assert (output.text, output.reasoning) == ("Yes", reasoning)


def test_a_long_call_costs_no_more_for_each_token_than_a_short_one():
    model = model_of("qwen2.5")

    def seconds(repeats):
        request = model.admit(tools=TOOLS)
        request.max_tokens = 2**30
        text = CALL.replace("{}", json.dumps({"text": '} "</tool_call> ' * repeats}))
        tokens = model.encode(text)
        started = time.thread_time()
        assert len(read_tokens(request, tokens).tool_calls) == 1
        return time.thread_time() - started

    assert seconds(4000) < 30 * seconds(400)


@pytest.fixture(scope="module")
def declarations():
    return pytest.importorskip("trl.chat_template_utils")


@pytest.mark.parametrize(
    ("name", "declared"),
    [
        ("qwen3", "qwen3_template"),
        ("qwen3.5", "qwen3_5_template"),
        ("llama3", "llama3_template"),
        ("gemma4", "gemma4_template"),
        ("gpt-oss", "gptoss_template"),
        ("deepseek v3", "deepseekv3_template"),
        ("deepseek v3.1", "deepseekv3_v5_template"),
    ],
)
def test_transformers_reads_the_same_call_and_its_declaration_keeps_the_grammar(
    declarations, name, declared
):
    model = Model(FAMILIES[name], {"response_template": getattr(declarations, declared)})
    function = {"name": "get", "arguments": {"text": "Oslo", "count": 3, "items": ["a"]}}
    message = {"role": "assistant", "tool_calls": [{"type": "function", "function": function}]}
    tokens = model.tokens_of_turn(message, TOOLS)
    request = model.admit(tools=TOOLS)
    text = model.tokenizer.decode(tokens, False)
    theirs = model.tokenizer.pretrained.parse_response(text, prefix=request.prompt, tools=TOOLS)
    expected = [tuple(call["function"].values()) for call in theirs["tool_calls"]]
    assert calls_of(read_tokens(request, tokens)) == expected == [tuple(function.values())]
    assert model.tokenizer.formats.calls.syntax


def test_a_format_that_only_the_models_files_declare_is_read_by_transformers(declarations):
    family = Family("glm4moe", ("<|observation|>",), ("<tool_call>", "</tool_call>", "<arg_key>"))
    model = Model(family, {"response_template": declarations.glm4moe_template})
    calls = [("get", {"text": "a b", "count": 3}), ("get", {})]
    written = [{"function": {"name": name, "arguments": given}} for name, given in calls]
    message = {"role": "assistant", "content": "So.", "reasoning": "Hm.", "tool_calls": written}
    tokens = model.tokens_of_turn(message, TOOLS)
    output = read_tokens(model.admit(tools=TOOLS), tokens, range(1, len(tokens)))
    assert (output.reasoning, output.text, calls_of(output)) == ("Hm.", "So.", calls)
    with pytest.raises(ValueError, match=r"^tools: this model's format of calls has no grammar"):
        model.admit(tools=TOOLS, tool_choice="required")


def test_a_declared_format_beats_the_templates_and_keeps_a_closing_tag_in_a_string():
    field = {"open": "<do>", "close": "</do>", "content": "json", "repeats": True}
    declared = {"start_anchor": "assistant\n", "fields": {"tool_calls": field}}
    declared["fields"]["thinking"] = {"open": "<hm>", "close_pattern": r"</hm>\s*"}
    model = Model(FAMILIES["qwen2.5"], {"response_template": declared})
    text = '<hm>So</hm><do>{"name": "get", "arguments": {"text": "</do>"}}</do><do>{</do>'
    output = model.read(text, tools=TOOLS)
    assert calls_of(output) == [("get", {"text": "</do>"})]
    assert (output.reasoning, output.text) == ("So", "<do>{</do>")
