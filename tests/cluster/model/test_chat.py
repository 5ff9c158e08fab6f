"""All of a chat reaches the model in the form that its template takes, or the loss is named."""

import enum
import json
import pickle
import random
import re
from contextlib import suppress

import pytest
from chat_templates import TEMPLATES, call, oracle, parts, say, template
from openai.types.chat import ChatCompletionMessage, ParsedChatCompletionMessage
from pydantic import BaseModel

from samplepool import InvalidParameterError
from samplepool.cluster.model.chat import ChatTemplate
from samplepool.cluster.model.prompts import Chat
from samplepool.cluster.model.tokenizer import load_tokenizer
from samplepool.testing import make_tiny_model

HI = say("user", "Hi")
HELLO = say("assistant", "Hello")
BRIEF = say("system", "Be brief.")
RESULT = say("tool", "Sunny", tool_call_id="call00001")
OSLO = {"city": "Tromsø"}
OSLO_TEXT = json.dumps(OSLO, ensure_ascii=False)
NO_COMMENTS = "{% for m in messages if m.content[0] != '#' %}{{ m.content }}{% endfor %}"


def asks(arguments, content=None):
    return say("assistant", content, tool_calls=[call(arguments)])


@pytest.mark.parametrize("name", ["qwen", "smol", "llama", "mistral", "gemma"])
def test_developer_is_system_where_the_template_has_no_such_role(name):
    chat = template(name)
    assert chat.render([say("developer", "Be brief."), HI], {}) == oracle(chat, [BRIEF, HI])


@pytest.mark.parametrize("name", ["gpt-oss", "mistral", "gemma"])
def test_opening_instructions_are_merged_for_a_template_that_takes_only_one(name, caplog):
    chat = template(name)
    messages = [BRIEF, say("developer", parts("a", "b")), say("developer", ""), HI]
    assert chat.render(messages, {}) == oracle(chat, [say("system", "Be brief.\n\na\nb"), HI])
    assert caplog.messages == []


@pytest.mark.parametrize("name", ["qwen", "smol", "llama"])
def test_opening_instructions_stay_apart_for_a_template_that_takes_several(name):
    chat = template(name)
    prompt = chat.render([BRIEF, say("developer", "a"), HI], {})
    assert prompt == oracle(chat, [BRIEF, say("system", "a"), HI])


def test_developer_stays_only_where_the_template_writes_that_role():
    loop = "{% for m in messages if m.role in ROLES %}{{ m.role }}={{ m.content }};{% endfor %}"
    messages = [say("developer", "a"), HI]
    knows = template(loop.replace("ROLES", "['developer', 'system', 'user']"))
    assert knows.render(messages, {}) == "developer=a;user=Hi;"
    only_prints_it = template("{{ 'developer' }}:" + loop.replace("ROLES", "['system', 'user']"))
    assert only_prints_it.render(messages, {}) == "developer:system=a;user=Hi;"


@pytest.mark.parametrize(
    ("name", "messages", "index"),
    [
        ("qwen", [HI, say("critic", "Hi"), HI], 1),  # Its text is in the prompt all the same.
        ("qwen", [say("ipython", "a"), HI], 0),
        ("gpt-oss", [HI, HELLO, BRIEF, HI], 2),
        ("gpt-oss", [BRIEF, BRIEF, HI], 1),
        ("gpt-oss", [BRIEF, say("developer", "a", name="Ann"), HI], 1),
        ("gpt-oss", [BRIEF, say("developer", "a"), HI, say("developer", "b")], 3),
        ("mistral", [BRIEF, HI, asks(OSLO), RESULT], 0),
        ("gemma", [BRIEF], 0),
        ("{% for m in messages if m.role != 'tool' %}{{ m.content }}{% endfor %}", [HI, RESULT], 1),
        ("{% for m in messages[-2:] %}{{ m.content }}{% endfor %}", [HI, HELLO, HI], 0),
        ("{% for m in messages if 'x' not in m.content %}{{ m }}{% endfor %}", [say("a", "x")], 0),
        (NO_COMMENTS, [HI, say("user", "# A note"), HI], 1),
    ],
)
def test_a_message_that_the_template_drops_is_an_error(name, messages, index):
    cause = f"^messages: .* drops the message at index {index}, .*'{messages[index]['role']}'"
    with pytest.raises(InvalidParameterError, match=cause):
        template(name).render(messages, {})


def test_a_template_that_refuses_a_renamed_role_says_so():
    with pytest.raises(InvalidParameterError, match=r"Only user .* 'developer' as 'system'"):
        template("mistral").render([HI, HELLO, say("developer", "a"), HI], {})


TWO_CALLS = say("assistant", "", tool_calls=[call(OSLO), call(OSLO, "time")])
ELSE = "{% for m in messages %}{{ 'U' if m.role == 'user' else 'A' }}{{ m.content }}{% endfor %}"
SWITCH = "{{ 'fast' if messages[0].content == '/no_think' }}{{ messages[1].content }}"


@pytest.mark.parametrize(
    ("name", "messages", "variables", "named"),
    [
        ("smol", [HI, asks(OSLO, "Wait"), HI], {}, "tool_calls"),
        ("gpt-oss", [HI, TWO_CALLS], {}, "tool_calls"),
        ("llama", [HI, asks(OSLO, "Wait")], {}, "content .* also has tool_calls"),
        ("llama", [HI, asks('{"city": "Os', "")], {}, "JSON object"),
        ("qwen", [HI | {"name": "Ann"}], {}, "the name of"),
        ("qwen", [HI, HELLO | {"refusal": "No"}], {}, "'refusal'"),
        ("qwen", [HI, HELLO | {"audio": {"id": "a"}}], {}, "'audio'"),
        ("smol", [HI, HELLO | {"reasoning_content": "Hm"}], {}, "'reasoning_content'$"),
        ("qwen", [HI | {"images": ["a"], "x\ny": 1}], {}, r"'images', 'x\\ny'"),
        ("gemma", [say("user", [{"type": "text", "text": "a", "url": "b"}])], {}, "'url'"),
        ("{{ messages[0].content[:30] }}", [say("user", "a" * 50)], {}, "a part of the content"),
        ("{{ {'Hi': 'a'}[messages[0].content].upper() }}", [HI], {}, "fails on a marked copy"),
        (ELSE, [BRIEF, HI], {}, "role 'system' as it writes 'assistant'"),
        (SWITCH, [say("system", "/no_think"), HI], {}, "acts on the text"),
        ("qwen", [HI], {"enable_thinkin": False}, "'enable_thinkin'"),
        ("smol", [HI], {"tools": [{"type": "function"}]}, "'tools'"),
        ("smol", [HI], {"truncation": True, "max_length": 2}, "'truncation'"),
        ("mistral", [HI], {"add_generation_prompt": False}, "add_generation_prompt"),
        ("llama", [HI], {"date_string": object()}, "'<object>'"),
    ],
)
def test_a_smaller_loss_keeps_the_prompt_and_is_named_once(
    name, messages, variables, named, caplog
):
    chat = template(name)
    for _ in range(2):
        assert chat.render(messages, variables) == oracle(chat, messages, **variables)
    assert len([message for message in caplog.messages if re.search(named, message)]) == 1


@pytest.mark.parametrize(
    ("name", "messages"),
    [
        ("qwen", [HI, say("assistant", "<think>Hm</think>\n\nYes"), HI]),
        ("qwen", [HI, say("assistant", "<think>Hm</think>"), HI]),
        ("qwen", [HI, HELLO | {"reasoning_content": "Hm"}, HI]),
        ("qwen", [HI, HELLO | {"reasoning": "Hm"}]),
        ("qwen", [HI, asks(OSLO, ""), RESULT | {"name": "weather"}]),
        ("gpt-oss", [HI, asks(OSLO, "") | {"reasoning_content": "Hm"}]),
        ("llama", [say("system", " \n"), say("user", "  Hi \n"), say("assistant", ""), HI]),
        ("mistral", [HI, asks(OSLO, ""), say("tool", '"é"\n', tool_call_id="call00001")]),
        ("{{ messages | tojson(ensure_ascii=true) | upper | e }}", [say("user", "<é>", name="a")]),
        ("smol", [say("critic", "a"), say("function", "b"), HELLO | {"annotations": [{"a": 1}]}]),
    ],
)
def test_what_a_template_does_on_purpose_is_neither_refused_nor_warned_of(name, messages, caplog):
    chat = template(name)
    assert chat.render(messages, {}) == oracle(chat, messages)
    assert caplog.messages == []


def test_content_comes_in_the_form_that_the_template_takes():
    two = [say("user", parts("a", "b"))]
    for name in ("smol", "qwen", "llama"):  # With a list, they fail, write nothing, or print it.
        chat = template(name)
        assert chat.render(two, {}) == oracle(chat, [say("user", "a\nb")])
    gemma = template("gemma")
    assert gemma.render(two, {}) == oracle(gemma, two)
    with_system = gemma.render([say("system", parts("c", "d")), *two], {})
    assert with_system == oracle(gemma, [say("system", "c\nd"), *two])
    assert template("llava").render([BRIEF, HI, HELLO], {}) == (
        "SYSTEM: Be brief.;USER: Hi;ASSISTANT: Hello;"
    )


def test_every_spelling_of_a_text_part_is_text():
    spellings = ["a", {"text": "b"}, {"type": "input_text", "text": "c"}]
    spellings += [{"type": "refusal", "refusal": "d"}]
    assert template("llava").render([say("assistant", spellings)], {}) == "ASSISTANT: a b c d;"


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (say("user", [{"type": "image_url", "image_url": {}, "text": "a"}]), "'image_url' is not"),
        (say("user", [{"type": "input_audio", "input_audio": {}}]), "'input_audio' is not"),
        (say("user", [{"type": "file", "file": {}}]), "'file' is not"),
        (say("user", [{"type": ["text"], "text": "a"}]), "is not supported"),
        (say("user", [{"type": "text", "text": None}]), "should be text"),
        (say("user", None), "should be text"),
        (say("user", b"a"), "should be text"),
        (say("user", ["a", object()]), "should be text"),
        (say("user", parts(b"a")), "should be text"),
        (say(b"user", "a"), "should have a role"),
        (say("assistant", None, audio={"id": "a"}), "audio is not"),
        (say("Developer", "a"), "should be 'developer'"),
    ],
)
def test_what_is_not_text_is_refused(message, cause):
    with pytest.raises(InvalidParameterError, match=f"^messages: .*{cause}"):
        template("smol").render([message], {})


@pytest.mark.parametrize("name", ["qwen", "llama", "mistral", "gpt-oss"])
@pytest.mark.parametrize("content", [None, "", []])
def test_a_turn_with_only_tool_calls_is_written_as_from_a_mapping(name, content):
    chat = template(name)
    prompt = chat.render([HI, asks(OSLO_TEXT, content), RESULT], {})
    assert prompt == oracle(chat, [HI, asks(OSLO), RESULT])
    assert OSLO_TEXT in prompt


def test_arguments_come_in_the_form_that_the_template_takes():
    assert '{"a":1.10}' in template("qwen").render([HI, asks('{"a":1.10}')], {})
    assert '"parameters": {}}' in template("llama").render([HI, asks("")], {})
    for turn in (asks(OSLO), asks(OSLO_TEXT, "")):
        assert template("deepseek").render([HI, turn], {}) == f"<user>Hi<call>weather {OSLO_TEXT}"
    own_syntax = template(
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}"
        "{% set a = c.function.arguments %}{{ a if a is string else a | xmlattr }}"
        "{% endfor %}{% endfor %}"
    )
    assert own_syntax.render([HI, asks(OSLO_TEXT)], {}) == 'Hiweather city="Tromsø"'


def test_a_template_with_no_tools_takes_a_turn_of_calls_and_says_that_it_drops_them(caplog):
    chat = template("smol")
    prompt = chat.render([HI, asks(OSLO_TEXT), RESULT], {})
    assert prompt == oracle(chat, [HI, say("assistant", ""), RESULT])
    assert "drops some or all of the tool_calls" in caplog.text


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("calls", [None, []])
def test_fields_that_say_nothing_change_nothing(name, calls, caplog):
    dumped = ChatCompletionMessage(**HELLO, annotations=[], tool_calls=calls).model_dump()
    assert dumped.keys() >= {"refusal", "audio", "function_call"}
    chat = template(name)
    assert chat.render([HI, dumped, HI], {}) == chat.render([HI, HELLO, HI], {})
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (say("assistant", None, refusal="No"), say("assistant", "No")),
        (say("assistant", None, function_call=call(OSLO_TEXT)["function"]), asks(OSLO)),
        (say("function", "Sunny", name="weather"), RESULT),
        (say("function", None, name="weather"), say("tool", "")),
        (
            {
                "role": "assistant",
                "tool_calls": [{"type": "custom", "custom": {"name": "weather", "input": "a"}}],
            },
            asks({"input": "a"}),
        ),
        (say(enum.Enum("Role", {"A": "assistant"}, type=str).A, "Hello"), HELLO),
    ],
)
def test_openais_other_forms_become_those_that_templates_read(given, meant):
    chat = template("qwen")
    assert chat.render([HI, given], {}) == oracle(chat, [HI, meant])


def test_the_clients_own_objects_are_messages_here_and_plain_data_in_another_process():
    class Place(BaseModel):
        city: str

    sent = call(OSLO_TEXT)
    sent["function"]["parsed_arguments"] = Place(**OSLO)
    parsed = ParsedChatCompletionMessage[Place](role="assistant", tool_calls=[sent])
    whole = ChatCompletionMessage(role="assistant", tool_calls=[call(OSLO_TEXT)])
    chat = template("mistral")
    expected = f'<end>[INST]Hi[/INST][CALL]{{"arguments": {OSLO_TEXT}, "name": "weather", '
    for turn in (parsed, whole, say("assistant", None, tool_calls=whole.tool_calls)):
        assert chat.render([HI, turn], {}) == expected + '"id": "call00001"}<end>'
        pickled = pickle.dumps(Chat([HI, turn], date="2020-01-02"))
        assert b"openai" not in pickled
        received = pickle.loads(pickled)
        assert received.date == "2020-01-02"
        assert chat.render(received.messages, {}) == chat.render([HI, turn], {})


def test_a_tool_may_be_a_function():
    def weather(city: str):
        """Tell the weather.

        Args:
            city: Where.
        """

    chat = template("qwen")
    assert chat.render([HI], {"tools": [weather]}) == oracle(chat, [HI], tools=[weather])


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"chat_template": "a"}, "without chat_template"),
        ({1: 2}, "names as its keys"),
        ({"sanitize_control_tokens": True}, "sanitize_control_tokens is not supported"),
        ({"add_generation_prompt": "false"}, "true or false"),
        ({"add_generation_prompt": True, "continue_final_message": True}, "cannot both"),
        ({"continue_final_message": "thinking"}, "has no 'thinking'"),
        ({"tools": "weather"}, "tools should be a list"),
        ({"documents": ["a"]}, "documents should be a list"),
    ],
)
def test_variables_that_cannot_be_applied_are_refused(variables, cause):
    with pytest.raises(InvalidParameterError, match=cause):
        template("qwen").render([HI, HELLO], variables)


def test_named_templates_are_chosen_as_in_transformers(tmp_path):
    folder = make_tiny_model(tmp_path)
    (folder / "chat_template.jinja").write_text(TEMPLATES["qwen"])
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text(TEMPLATES["gpt-oss"])
    chat = load_tokenizer(folder, required=True).chat
    assert chat.reads_date
    messages = [say("developer", "Be brief."), HI]
    assert chat.render(messages, {}) == oracle(chat, [BRIEF, HI])
    assert chat.render(messages, {"tools": []}) == oracle(chat, messages, tools=[])

    del chat.pretrained.chat_template["default"]
    with pytest.raises(InvalidParameterError, match=r"\('tool_use'\) is named 'default'"):
        ChatTemplate(chat.pretrained, None).render([HI], {})


@pytest.mark.parametrize(
    "source", ["{% for %}", "{{ messages.append(1) }}", "{{ ''.__class__() }}"]
)
def test_a_template_that_is_broken_or_leaves_its_sandbox_fails_the_request(source):
    with pytest.raises(InvalidParameterError, match=r"^messages: the chat template failed"):
        template(source).render([HI], {})


KEYS = ["role", "content", "name", "tool_calls", "function", "function_call", "arguments", "type"]
KEYS += ["text", "refusal", "custom", "input", "id", "thinking", "tools", "continue_final_message"]
ATOMS = [None, True, 0, 1.5, "", "a", "{}", "[1", "text", "custom", "refusal", "content", "\ud800"]
ATOMS += ["user", "developer", "function", "tool", [call("{}")], call(OSLO), parts("a", "")]


def odd_value(rng, depth=3):
    size = range(rng.randrange(4))
    match rng.randrange(5) if depth else None:
        case 0:
            return [odd_value(rng, depth - 1) for _ in size]
        case 1:
            return {rng.choice(KEYS): odd_value(rng, depth - 1) for _ in size}
    return rng.choice(ATOMS)


@pytest.mark.parametrize("name", TEMPLATES)
def test_any_chat_is_written_or_refused_as_invalid(name):
    rng = random.Random(name)
    chat = template(name)
    written = 0
    for _ in range(400):
        fields = {rng.choice(KEYS): odd_value(rng) for _ in range(rng.randrange(1, 4))}
        variables = {rng.choice(KEYS): odd_value(rng)} if rng.random() < 0.3 else {}
        messages = [HI, rng.choice([HELLO, asks(odd_value(rng))]) | fields]
        with suppress(InvalidParameterError):
            written += isinstance(chat.render(messages, variables), str)
    assert 50 < written < 400
