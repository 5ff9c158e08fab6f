"""What tools and the pool's options do to a prompt, and what is refused."""

import json

import pytest
from tool_models import (
    FAMILIES,
    QUESTION,
    SMALL_TOOLS,
    Family,
    Model,
    calls_of,
    model_of,
    template_of,
    tool,
)

from samplepool import InvalidParameterError
from samplepool.cluster.model.identity import tokenizer_digest

PLAIN = Family("{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}")
ADD = {"type": "function", "function": {"name": "add"}}
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>'


def allowing(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() - {"deepseek v3", "deepseek v3.1"}))
def test_a_template_that_writes_tools_gives_the_prompt_of_transformers(name):
    model = model_of(name)
    options = {"tools": SMALL_TOOLS, "add_generation_prompt": True, "tokenize": False}
    expected = model.tokenizer.pretrained.apply_chat_template(QUESTION, **options)
    for choice in ("auto", "none", "required", ADD):
        assert model.admit(tools=SMALL_TOOLS, tool_choice=choice).prompt == expected


@pytest.mark.parametrize("name", FAMILIES)
def test_a_function_needs_only_its_name(name):
    for others in ({}, {"description": None, "parameters": None, "strict": None}):
        bare = {"type": "function", "function": {"name": "ring_bell", **others}}
        assert "ring_bell" in model_of(name).admit(tools=[bare], tool_choice="required").prompt


def test_a_template_without_tools_gets_them_as_text_and_an_answer_goes_back_as_it_was_written():
    model = Model(PLAIN, tool_call_parser="hermes")
    output = model.read(CALL, tools=SMALL_TOOLS)
    assert calls_of(output) == [("add", {"a": 1, "b": 2})]
    results = [{"role": "tool", "content": text} for text in ("3", "4")]
    prompt = model.admit([*QUESTION, output.message, *results], tools=[tool("add")]).prompt
    # Stored seeds depend on this wording.
    assert prompt == (
        "[system]You can call these tools. Each line describes one, with a JSON Schema for its "
        f"arguments.\n\n{json.dumps(tool('add')['function'])}\n\n"
        "To call a tool, write the following, and then wait for its result:\n\n<tool_call>\n"
        '{"name": "TOOL_NAME", "arguments": {"ARGUMENT_NAME": "VALUE"}}\n</tool_call>'
        f"[user]Rain?[assistant]{CALL}"
        "[user]<tool_response>\n3\n</tool_response>\n<tool_response>\n4\n</tool_response>"
    )
    assert model.admit(tools=SMALL_TOOLS, tool_choice="none").prompt == "[user]Rain?"
    assert model.read(CALL, tools=SMALL_TOOLS, tool_choice="none").text == CALL


@pytest.mark.parametrize("name", FAMILIES)
def test_a_turn_that_may_call_nothing_still_has_the_earlier_calls(name):
    function = {"name": "add", "arguments": '{"a": 7391, "b": 2}'}
    call = {"id": "abcDEF123", "type": "function", "function": function}
    result = {"role": "tool", "tool_call_id": call["id"], "content": "7393"}
    chat = [*QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, result]
    for options in ({"tools": SMALL_TOOLS, "tool_choice": "none"}, {}):
        prompt = model_of(name).admit(chat, **options).prompt
        assert "7391" in prompt
        assert "7393" in prompt


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        (ADD | {"strict": True}, "strict: belongs inside function"),
        (ADD | {"function": {"name": "a", "input_schema": {"properties": {}}}}, "'input_schema'"),
    ],
)
def test_a_constraint_in_the_wrong_place_is_refused_and_not_dropped(given, problem):
    with pytest.raises(InvalidParameterError, match=problem):
        model_of("qwen3").admit(tools=[given])


def test_a_python_function_is_a_tool():
    def add(a: int, b: int):
        """Add two numbers.

        Args:
            a: The first.
            b: The second.
        """

    [found] = model_of("qwen3").admit(tools=[add]).params.answer_format.tools
    assert (found.name, found.parameters["required"]) == ("add", ["a", "b"])


def test_allowed_tools_narrow_the_grammar_and_leave_the_prompt():
    model = model_of("qwen3")
    for mode in ("auto", "required"):
        request = model.admit(tools=SMALL_TOOLS, tool_choice=allowing(mode, ADD))
        calls = request.shard_params.structured_outputs.calls
        assert [one.name for one in calls.tools] == ["add"]
        assert calls.is_required == (mode == "required")
        assert request.prompt == model.admit(tools=SMALL_TOOLS).prompt


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"tools": "add"}, "tools: should be a list"),
        ({"tools": [7]}, "tools: each should be"),
        ({"tools": [{"type": "web_search"}]}, "tools: the type 'web_search' is not supported"),
        ({"tools": [{"function": {}}]}, "tools: name: .* at index 0"),
        ({"tools": [ADD, tool("a\nb")]}, "tools: name: .* at index 1"),
        ({"tools": [tool("a", [1])]}, "tools: parameters"),
        ({"tools": [tool("a", {"type": "array"}, strict=True)]}, "tools: a: .* the type object"),
        ({"tools": [ADD, ADD]}, "tools: two have the name 'add'"),
        ({"tools": [ADD] * 1025}, "tools: should have at most 1024"),
        ({"tools": [lambda a: a]}, "tools: .*docstring"),
        ({"tools": [ADD], "variables": {"tools": [ADD]}}, "tools: cannot go with"),
        ({"tools": [ADD], "tool_choice": "any"}, "tool_choice: should be auto"),
        ({"tools": [tool("a")], "tool_choice": ADD}, "tool_choice: no tool is named 'add'"),
        ({"tools": [ADD], "tool_choice": allowing("auto")}, "tool_choice: needs at least one"),
        ({"tool_choice": "required"}, "tool_choice: needs at least one"),
        ({"tools": [ADD], "parallel_tool_calls": "no"}, "parallel_tool_calls: should be true"),
        ({"params": {"thinking_token_budget": 3}}, "thinking_token_budget: .* reasoning_parser"),
    ],
)
def test_a_mistake_is_refused_with_its_field(options, problem):
    with pytest.raises(InvalidParameterError, match=f"^{problem}"):
        model_of("qwen2.5").admit(**options)


@pytest.mark.parametrize("option", ["tool_call_parser", "reasoning_parser"])
def test_an_unknown_parser_is_refused_with_the_known_ones(option):
    with pytest.raises(InvalidParameterError, match=f"^{option}: should be one of auto, none, "):
        Model(PLAIN, **{option: "hermit"})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_replaces_the_models_however_it_was_saved(encoding, tmp_path):
    path = tmp_path / "chat.jinja"
    path.write_text(template_of("qwen2_5"), encoding, newline="\r\n")
    model = Model(PLAIN, chat_template=path)
    expected = model_of("qwen2.5").admit(tools=SMALL_TOOLS)
    assert model.admit(tools=SMALL_TOOLS).prompt == expected.prompt
    assert model.read(CALL, tools=SMALL_TOOLS).finish_reason == "tool_calls"


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, "cannot be read: No such file"),
        (b"", "never reads `messages`"),
        (b"{% for m in messages %}", "is not a Jinja template"),
        (b"caf\xe9 {{ messages }}", "has bytes that are not UTF-8"),
        (b" " * (2**20 + 1), "is over 1048576 bytes"),
    ],
    ids=["missing", "empty", "unclosed", "latin-1", "large"],
)
def test_a_file_that_is_no_template_is_refused(content, problem, tmp_path):
    if content is not None:
        (tmp_path / "chat.jinja").write_bytes(content)
    with pytest.raises(InvalidParameterError, match=f"^chat_template: .*chat.jinja' {problem}"):
        Model(PLAIN, chat_template=tmp_path / "chat.jinja")


def test_each_option_changes_the_digest_that_a_job_compares(tmp_path):
    path = tmp_path / "chat.jinja"
    path.write_text("{{ messages }}")
    options = [{}, {}, {"chat_template": path}]
    options += [{"tool_call_parser": "hermes"}, {"reasoning_parser": "qwen3"}]
    models = [Model(PLAIN, **one) for one in options]
    assert len({tokenizer_digest(model.tokenizer) for model in models}) == 4
