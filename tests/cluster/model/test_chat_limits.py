"""A chat's limits hold wherever it comes from, and bound what it can cost."""

import time

import pytest
from chat_templates import call, pretrained, say, template

from samplepool import InvalidParameterError
from samplepool.cluster.errors import PromptTooLongError
from samplepool.cluster.model import chat_program
from samplepool.cluster.model.chat_limits import MAX_MESSAGES, MAX_VARIABLES
from samplepool.cluster.model.chat_program import TemplateProgram
from samplepool.cluster.model.prompts import Chat, encode_prompt
from samplepool.cluster.model.tokenizer import Tokenizer

HI = say("user", "Hi")
CYCLE = []
CYCLE.append(CYCLE)


@pytest.fixture
def runs(monkeypatch):
    """For each run of a template, how many messages it had."""
    sizes = []
    run = TemplateProgram.run

    def counted(self, messages, *arguments, **options):
        sizes.append(len(messages))
        return run(self, messages, *arguments, **options)

    monkeypatch.setattr(TemplateProgram, "run", counted)
    return sizes


@pytest.mark.parametrize(
    ("messages", "variables", "cause"),
    [
        ([HI] * (MAX_MESSAGES + 1), {}, "^messages: .* at most 16384"),
        ([say("user", "a" * 2**20)] * 17, {}, "^messages: has over 16777216 characters"),
        ([say("user", ["a"] * 2**18)], {}, "^messages: has more than 262144 values"),
        ([HI | {"a": CYCLE}], {}, "^messages: is nested more than 128"),
        ([HI], {f"v{n}": 1 for n in range(MAX_VARIABLES + 1)}, "^chat_template_kwargs: .* 1024"),
        ([HI], {"a": [[0] * 2**17] * 2**17}, "^chat_template_kwargs: .* values"),
    ],
    ids=["messages", "characters", "parts", "depth", "variables", "values"],
)
def test_a_chat_over_a_limit_is_refused_before_the_template_runs(messages, variables, cause, runs):
    tokenizer = Tokenizer(pretrained("qwen"))
    with pytest.raises(InvalidParameterError, match=cause):
        encode_prompt(Chat(messages, variables), tokenizer, 257, 2**20)
    assert runs == []


def test_more_messages_than_the_model_has_tokens_are_refused_before_the_template_runs(runs):
    with pytest.raises(PromptTooLongError, match=r"101 messages .* max_model_len"):
        encode_prompt(Chat([HI] * 101), Tokenizer(pretrained("qwen")), 257, 100)
    assert runs == []


def test_arguments_count_against_the_limit_before_they_are_parsed():
    arguments = '{"a": [' + "[]," * 2**17 + "0]}"
    with pytest.raises(InvalidParameterError, match="more than 262144 values"):
        template("llama").render([HI, say("assistant", None, tool_calls=[call(arguments)])], {})


def test_a_chat_of_any_length_takes_two_runs_and_three_to_refuse(runs):
    chat = template("qwen")
    turns = [HI, say("assistant", None, tool_calls=[call("{}")]), say("tool", "a")]
    chat.render(turns * 2, {})
    runs.clear()
    chat.render(turns * 100, {})
    assert runs == [300, 300]
    with pytest.raises(InvalidParameterError, match=r"index 1, .* and 99 more"):
        chat.render([HI, *(say(f"role{n}", "a") for n in range(100))], {})
    assert runs.count(101) == 3
    assert len(runs) < 12


def test_a_template_that_runs_too_long_is_stopped(monkeypatch):
    monkeypatch.setattr(chat_program, "MAX_RENDER_SECONDS", 0.1)
    chat = template("gpt-oss")  # It takes quadratic time: half a minute for these.
    messages = [HI, *[say("assistant", None, tool_calls=[call({})])] * 4000]
    started = time.thread_time()
    with pytest.raises(InvalidParameterError, match=r"takes over 0\.1 s"):
        chat.render(messages, {})
    assert time.thread_time() - started < 2
    assert "Hi" in chat.render([HI], {})


@pytest.mark.parametrize(
    "source", ["{{ '-' * n }}", "{% for _ in range(100) %}{{ messages[0].content }}{% endfor %}"]
)
def test_a_template_that_writes_too_much_is_stopped(source):
    with pytest.raises(PromptTooLongError, match="writes over 33554432 characters"):
        template(source).render([say("user", "a" * 2**20)], {"n": 2**40})
