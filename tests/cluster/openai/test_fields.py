"""Every field that OpenAI's client or vLLM's server knows is applied, harmless or refused."""

import ast
import importlib.util
import json
import typing
from pathlib import Path

import numpy as np
import pytest
from admitting_pool import AdmittingPool
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from samplepool import InvalidParameterError
from samplepool.cluster.openai.requests import read_request
from samplepool.testing import make_tiny_model

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
COMPLETION = {"prompt": "Hi"}
FUNCTION = {"name": "look_up", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": FUNCTION}]
TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for page in documents or [] %}({{ page.text }}){% endfor %}"
    "{{ messages[0].content }}{{ reasoning_effort }}"
    "{% if enable_thinking is false %}<no thought>{% endif %}"
)

# For each of OpenAI's fields, values that its types allow, by what has to become of them.
APPLIED = {
    "echo": [True],
    "frequency_penalty": [-2, 2],
    "logit_bias": [{"65": -100}],
    "max_completion_tokens": [3],
    "max_tokens": [3],
    "n": [128],
    "presence_penalty": [-2, 2],
    "response_format": [{"type": "json_object"}],
    "seed": [-(2**63), 0, 2**63 - 1],
    "stop": ["a", ["a", "b"]],
    "temperature": [0, 2],
    "top_p": [0, 0.5],
}
HARMLESS = {
    "best_of": [1],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "logit_bias": [{}],
    "metadata": [{"a": "b"}],
    "modalities": [["text"]],
    "model": ["any"],
    "parallel_tool_calls": [False, True],
    "prediction": [{"type": "content", "content": "a"}],
    "prompt_cache_key": ["a"],
    "prompt_cache_options": [{"mode": "explicit", "ttl": "30m"}],
    "prompt_cache_retention": ["in_memory", "24h"],
    "reasoning_effort": ["none"],
    "response_format": [{"type": "text"}, {"type": "text", "json_schema": None}],
    "safety_identifier": ["a"],
    "service_tier": ["auto", "flex"],
    "stop": ["", [], [""]],
    "store": [False, True],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_logprobs": [0],
    "user": ["a"],
    "verbosity": ["medium"],
}
REFUSED = {
    "audio": [{"format": "wav", "voice": "alloy"}],
    "best_of": [2],
    "function_call": [{"name": "look_up"}],
    "functions": [[FUNCTION]],
    "modalities": [["text", "audio"]],
    "moderation": [{"model": "omni-moderation-latest"}],
    "reasoning_effort": ["minimal", "high"],
    "suffix": ["a"],
    "tool_choice": ["required", {"type": "function", "function": {"name": "look_up"}}],  # No tools.
    "tools": [TOOLS],  # This model has no format for calls.
    "top_logprobs": [2],
    "verbosity": ["low", "high"],
    "web_search_options": [{}],
}
TESTED_ELSEWHERE = {"messages", "prompt", "logprobs", "stream", "stream_options"}


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    return AdmittingPool(make_tiny_model(tmp_path_factory.mktemp("plain")))


@pytest.fixture(scope="module")
def agent_pool(tmp_path_factory):
    folder = make_tiny_model(tmp_path_factory.mktemp("agent"))
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"chat_template": TEMPLATE}))
    return AdmittingPool(folder)


def meaning(pool, body):
    """All that decides the answer."""
    request = read_request(body, {})
    prompt = pool.admit(request.prompt_for(pool), None, None).prompt
    return prompt, request.params(pool).model_dump(), request.echo


@pytest.mark.parametrize(
    ("types", "base"), [(completion_create_params, COMPLETION), (chat_create_params, CHAT)]
)
def test_each_field_of_openais_client_is_applied_harmless_or_refused_by_name(pool, types, base):
    plain = meaning(pool, base)
    names = typing.get_type_hints(types.CompletionCreateParamsStreaming).keys() - TESTED_ELSEWHERE
    assert len(names) > 10
    assert names - {*APPLIED, *HARMLESS, *REFUSED} == set()
    for name in names:
        for value in APPLIED.get(name, ()):
            assert meaning(pool, base | {name: value}) != plain, name
        for value in [None, *HARMLESS.get(name, ())]:
            assert meaning(pool, base | {name: value}) == plain, name
        for value in REFUSED.get(name, ()):
            with pytest.raises(InvalidParameterError, match=f"^{name}: (not supported|needs)"):
                meaning(pool, base | {name: value})


def vllm_defaults(route, class_name):
    """Its server's fields, with their literal defaults. Importing them would take seconds."""
    spec = importlib.util.find_spec("vllm") or pytest.skip("vllm is not installed")
    source = Path(spec.origin).parent / "entrypoints" / "openai" / route / "protocol.py"
    classes = ast.parse(source.read_text()).body
    [request] = [node for node in classes if getattr(node, "name", "") == class_name]
    for node in (node for node in request.body if isinstance(node, ast.AnnAssign)):
        default = node.value
        if isinstance(default, ast.Call):
            default = next((word.value for word in default.keywords if word.arg == "default"), None)
        if not node.target.id.startswith("_"):
            yield node.target.id, default and ast.literal_eval(default)


@pytest.mark.parametrize(
    ("route", "class_name", "base"),
    [
        ("completion", "CompletionRequest", COMPLETION),
        ("chat_completion", "ChatCompletionRequest", CHAT),
    ],
)
def test_vllms_defaults_change_nothing_and_none_of_its_fields_is_unknown(
    pool, route, class_name, base
):
    defaults = dict(vllm_defaults(route, class_name))
    assert len(defaults) > 40
    assert meaning(pool, defaults | base) == meaning(pool, base)
    problems = []
    for name in defaults.keys() - TESTED_ELSEWHERE:
        try:
            meaning(pool, base | {name: 7})
        except InvalidParameterError as error:
            problems.append(str(error))
    assert [problem for problem in problems if "unknown" in problem] == []


def test_a_top_p_of_zero_keeps_only_the_best_token_even_of_the_largest_vocabulary(pool):
    from samplepool.sampling.batch import MAX_VOCAB_SIZE

    top_p = read_request(COMPLETION | {"top_p": 0}, {}).params(pool).top_p
    assert 0 < np.float32(top_p) < 1 / MAX_VOCAB_SIZE
    with pytest.raises(InvalidParameterError, match="top_p"):
        meaning(pool, COMPLETION | {"top_p": False})


def test_an_empty_stop_is_left_out_and_overrides_a_default(pool):
    assert read_request(COMPLETION | {"stop": ["", "a"]}, {}).params(pool).stop == ("a",)
    assert read_request(COMPLETION | {"stop": ""}, {"stop": "b"}).params(pool).stop == ()


def test_best_of_may_equal_n(pool):
    assert meaning(pool, COMPLETION | {"n": 3, "best_of": 3})[1]["n"] == 3


def test_tokens_are_named_by_their_ids_only_on_request():
    assert read_request(CHAT | {"return_tokens_as_token_ids": True}, {}).return_tokens_as_token_ids
    assert not read_request(CHAT, {}).return_tokens_as_token_ids


@pytest.mark.parametrize(
    ("described", "structure"),
    [
        ({"name": "a", "strict": None, "description": "b", "schema": {}}, {"json": {}}),
        ({"name": "a", "strict": True}, {"json_object": True}),
        ({"name": "a", "schema": None}, {"json_object": True}),
        ({"name": "a", "parameters": {"type": "integer"}}, None),
        ({"type": "integer"}, None),
        ({}, None),
    ],
)
def test_a_schema_may_be_left_out_but_not_misplaced(described, structure):
    body = CHAT | {"response_format": {"type": "json_schema", "json_schema": described}}
    if structure:
        assert read_request(body, {}).fields["structured_outputs"] == structure
    else:
        with pytest.raises(InvalidParameterError, match="response_format"):
            read_request(body, {})


@pytest.mark.parametrize(
    ("fields", "variables"),
    [
        ({"tools": TOOLS, "tool_choice": "none"}, {"tools": TOOLS}),
        ({"functions": [FUNCTION], "function_call": "none"}, {"tools": TOOLS}),
        ({"documents": [{"text": "page"}]}, {"documents": [{"text": "page"}]}),
        ({"reasoning_effort": "none"}, {"reasoning_effort": "none", "enable_thinking": False}),
        ({"reasoning_effort": "high"}, {"reasoning_effort": "high"}),
        (
            {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}},
            {"reasoning_effort": "none"},
        ),
    ],
)
def test_a_template_gets_the_fields_that_it_reads(agent_pool, fields, variables):
    render = agent_pool.tokenizer.pretrained.apply_chat_template
    expected = render(CHAT["messages"], tokenize=False, **variables)
    assert expected != "Hi"
    assert read_request(CHAT | fields, {}).admit(agent_pool, None).prompt == expected


def test_a_template_may_ignore_tools_that_are_not_to_be_called_but_not_documents(pool):
    assert meaning(pool, CHAT | {"tools": TOOLS, "tool_choice": "none"}) == meaning(pool, CHAT)
    with pytest.raises(InvalidParameterError, match=r"^documents: not supported by this model"):
        meaning(pool, CHAT | {"documents": [{"text": "page"}]})


def test_a_template_that_only_mentions_a_field_does_not_read_it(pool, monkeypatch, caplog):
    source = "{# documents, enable_thinking #}{{ messages[0].content }}{{ messages[0].tools }}"
    monkeypatch.setattr(pool.tokenizer.pretrained, "chat_template", source)
    idle = {"tools": TOOLS, "tool_choice": "none", "reasoning_effort": "none"}
    assert meaning(pool, CHAT | idle) == meaning(pool, CHAT)
    assert caplog.messages == []
    with pytest.raises(InvalidParameterError, match=r"^documents: not supported by this model"):
        meaning(pool, CHAT | {"documents": [{"text": "page"}]})


def test_tools_reach_the_named_template_that_reads_them(pool, monkeypatch):
    templates = {"default": "{{ messages[0].content }}", "tool_use": "{{\ntools | length }}"}
    templates["tool_use"] += templates["default"]
    monkeypatch.setattr(pool.tokenizer.pretrained, "chat_template", templates)
    assert meaning(pool, CHAT | {"tools": TOOLS, "tool_choice": "none"})[0] == "1Hi"
