"""Random chats, as OpenAI's clients send them, against transformers' apply_chat_template."""

import copy
import json
import random
import re

import pytest
from chat_templates import call, oracle, parts, say, template
from jinja2 import TemplateError

from samplepool import InvalidParameterError

PIECES = ["a", " ", "\n", "é🐝", '"', "\\", "{{ x }}", "<|end|>", "Hi", "0"]
TAKES_PARTS = {("gemma", "user"), ("gemma", "assistant")}
TAKES_ONE_INSTRUCTION = {"mistral", "gemma", "gpt-oss"}


def random_text(rng):
    """It has a word that is found nowhere else, so that its loss can be seen."""
    before, after = ("".join(rng.choices(PIECES, k=rng.randrange(3))) for _ in range(2))
    return f"{before}word{rng.randrange(10**9)}{after}"


def random_turn(rng, name, role):
    """The message as a client sends it, and as transformers wants it for this template."""
    texts = [random_text(rng) for _ in range(rng.choice([1, 1, 2]))]
    if role == "call":
        arguments = {"q": texts[0], "n": [1, None]}
        text = json.dumps(arguments, ensure_ascii=False)
        sent = say("assistant", None, tool_calls=[call(text)], refusal=None)
        return sent, say("assistant", "", tool_calls=[call(arguments)])
    fields = {"tool_call_id": "call00001"} if role == "tool" else {}
    if role == "assistant" and rng.random() < 0.3:
        fields[rng.choice(["reasoning_content", "reasoning", "thinking"])] = "Hm"
    known_role = "system" if role == "developer" else role
    wanted = say(known_role, "\n".join(texts), **fields)
    sent = wanted | {"role": role, "tool_calls": rng.choice([None, []])}
    if rng.random() < 0.3:
        sent["content"] = parts(*texts)
        if (name, role) in TAKES_PARTS:
            wanted["content"] = parts(*texts)
    return sent, wanted


def random_roles(rng):
    roles = [*rng.choice([[], ["system"], ["developer"]]), "user"]
    for _ in range(rng.randrange(3)):
        roles += [*rng.choice([[], ["call", "tool"]]), "assistant", "user"]
    if rng.random() < 0.3:
        roles.append("assistant")
    if rng.random() < 0.3:
        roles.insert(rng.randrange(1, len(roles) + 1), rng.choice(["system", "critic", "user"]))
    return roles


@pytest.mark.parametrize("name", ["smol", "qwen", "llama", "mistral", "gemma", "gpt-oss"])
def test_a_prompt_is_transformers_own_unless_that_lacks_a_message(name):
    rng = random.Random(name)
    chat = template(name)
    equal = 0
    for _ in range(250):
        roles = random_roles(rng)
        turns = [random_turn(rng, name, role) for role in roles]
        sent, wanted = map(list, zip(*turns, strict=True))
        if roles[:2] == ["developer", "system"] and name in TAKES_ONE_INSTRUCTION:
            wanted[:2] = [say("system", f"{wanted[0]['content']}\n\n{wanted[1]['content']}")]
        options = [{}, {"add_generation_prompt": False}, {"enable_thinking": False}]
        if sent[-1]["content"]:
            options.append({"continue_final_message": True})
        variables = rng.choice(options)
        try:
            expected = oracle(chat, wanted, **variables)
        except (TemplateError, ValueError):
            expected = None

        words = re.findall(r"word\d+", str([message["content"] for message in wanted]))
        before = copy.deepcopy(sent)
        if expected is not None and all(word in expected for word in words):
            assert chat.render(sent, variables) == expected
            equal += 1
        else:
            cause = "failed" if expected is None else "drops the message"
            with pytest.raises(InvalidParameterError, match=cause):
                chat.render(sent, variables)
        assert sent == before
    assert equal > 60
