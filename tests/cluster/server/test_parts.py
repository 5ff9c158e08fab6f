"""What a live server's timing would decide, decided here instead."""

import asyncio
import json
import socket
import threading
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from live_server import events, join

from samplepool import InvalidParameterError, SamplingParams
from samplepool.cluster.messages import Progress
from samplepool.cluster.model.served import Provenance
from samplepool.cluster.model.tokenizer import Tokenizer
from samplepool.cluster.openai import json_size
from samplepool.cluster.openai.requests import OpenAIRequest
from samplepool.cluster.requests.state import RequestState
from samplepool.cluster.server import bodies, runner
from samplepool.cluster.server.answers import whole_answer
from samplepool.cluster.server.calls import CompletionCall
from samplepool.cluster.server.chunks import ChunkEncoder
from samplepool.cluster.server.errors import ApiError
from samplepool.cluster.server.isolation.executors import BoundedExecutor
from samplepool.cluster.server.service import Service
from samplepool.sampling.results import Logprobs
from samplepool.workers.messages import TokenDetails

TRICKY = st.text('[]{},"\\é', max_size=6)
JSON = st.recursive(
    st.integers() | TRICKY,
    lambda inner: st.lists(inner, min_size=1) | st.dictionaries(TRICKY, inner, min_size=1),
    max_leaves=12,
)


def depth_and_values(value):
    if not isinstance(value, list | dict):
        return 0, 0
    inner = list(map(depth_and_values, value.values() if isinstance(value, dict) else value))
    return 1 + max(depth for depth, _ in inner), len(inner) + sum(count for _, count in inner)


@settings(max_examples=200)
@given(JSON, st.integers(1, 40))
def test_the_limits_on_a_body_are_exact_whatever_its_strings_hold(value, slice_size):
    body = {"a": value}
    raw, (depth, values) = json.dumps(body, ensure_ascii=False).encode(), depth_and_values(body)
    exact = {"MAX_JSON_NESTING": depth, "MAX_JSON_VALUES": values}
    with mock.patch.multiple(json_size, **exact, _SLICE_BYTES=slice_size):
        assert bodies.parse_body(raw) == body
        for (name, limit), cause in zip(exact.items(), ["deep", "values"], strict=True):
            with (
                mock.patch.object(json_size, name, limit - 1),
                pytest.raises(InvalidParameterError, match=cause),
            ):
                bodies.parse_body(raw)


@pytest.fixture(scope="module")
def smol():
    from models import SMOL, tokenizer

    return Tokenizer(tokenizer(SMOL))


def scored(token_id):
    return Logprobs(-token_id / 1000, 2, [7], [-0.001], [1])


TEXTS = st.lists(st.sampled_from([" the", " then", " end", "🐝", "é", "<|im_start|>"]), min_size=1)


@settings(max_examples=200)
@given(st.tuples(TEXTS, TEXTS), st.booleans(), st.randoms())
def test_chunks_join_to_the_answer_in_any_order_and_grouping(smol, texts, echo, random):
    prompt = smol.encode("Café 🐝", 99)
    params = SamplingParams(n=2, logprobs=1, prompt_logprobs=1, stop=[" the end", "é🐝"])
    outputs = [[*smol.encode("".join(text), 9999), 0] for text in texts]

    def start():
        state = RequestState(
            request_id="r",
            prompt="Café 🐝",
            prompt_token_ids=prompt,
            params=params,
            seed=1,
            max_tokens=9999,
            end_token_ids=frozenset([0]),
            tokenizer=smol,
        )
        for choice in state.choices:
            choice.start_on(choice.index, 0)
        return state

    def advance(choice):
        at, token_id = len(choice.token_ids), outputs[choice.index][len(choice.token_ids)]
        scores = [] if at or choice.index else list(map(scored, prompt[1:]))
        details = [TokenDetails(scored(token_id), None, None)]
        progress = Progress(0, at, [token_id], details=details, prompt_logprobs=scores)
        choice.accept(0, progress._replace(prompt_index=1))

    whole, streamed = start(), start()
    request = OpenAIRequest(prompt="Café 🐝", fields={}, echo=echo, return_token_ids=True)
    call = CompletionCall(
        request=request, states=[streamed], stream=True, include_usage=True, continuous_usage=False
    )
    chunks, text, results = ChunkEncoder("r", "m", call, smol), b"", []
    while going := [choice for choice in streamed.choices if not choice.finish_reason]:
        choice = random.choice(going)
        advance(choice)
        advance(whole.choices[choice.index])
        results.append((0, streamed.take_output([choice])))
        if random.random() < 0.5:
            text, results = text + chunks.events(results, is_large=True), []
    text += chunks.events(results, is_large=False) + chunks.ending()
    expected = whole_answer("r", "m", call, [whole.take_output(whole.choices)], smol)
    assert join(events(text.decode())) == expected


def test_prompts_and_choices_on_either_side_of_an_update_each_say_so():
    def run(*versions):
        params = SamplingParams(n=2)
        state = RequestState(
            request_id="r", prompt_token_ids=[1], params=params, seed=1, max_tokens=1
        )
        for choice, version in zip(state.choices, versions, strict=True):
            choice.start_on(choice.index, 0)
            choice.note_weights(Provenance(str(version), version), is_current=True)
            choice.accept(0, Progress(choice.index, 0, [2]))
        return state

    states = [run(None, None), run(None, "new")]
    request = OpenAIRequest(prompt="a", fields={}, echo=False)
    call = CompletionCall(
        request=request, states=states, stream=False, include_usage=False, continuous_usage=False
    )
    results = [state.take_output(state.choices) for state in states]
    choices = whole_answer("r", "m", call, results, None)["choices"]
    text = ChunkEncoder("r", "m", call, None).events(list(enumerate(results)), is_large=False)
    chunks = events(text.decode() + "data: [DONE]\n\n")
    for naming in (choices, chunks):
        assert [one.get("weight_version") for one in naming] == [None, None, "new", "new"]
    for own in (choices, [chunk["choices"][0] for chunk in chunks]):
        assert [one.get("weight_versions") for one in own] == [None, None, [[0, None]], None]


@pytest.mark.parametrize(
    ("body", "adapter"), [({}, "usual"), ({"model": "m"}, None), ({"model": "other"}, "other")]
)
def test_a_default_adapter_is_only_for_requests_that_name_no_model(body, adapter):
    pool = mock.MagicMock()
    pool.last_status().loras = {"usual": "1", "other": "2"}
    service = Service("m", {"lora": "usual"})
    service.open(pool)
    fields = asyncio.run(service.run_on_body(json.dumps(body).encode(), dict))
    assert {**service.parser.defaults, **fields}.get("lora") == adapter


def test_work_beyond_a_queues_length_is_refused_and_cancelled_work_never_starts():
    executor, release, done = BoundedExecutor("things", 1, max_pending=2), threading.Event(), []

    async def main():
        first = asyncio.create_task(executor.run(release.wait))
        second = asyncio.create_task(executor.run(done.append, "second"))
        await asyncio.sleep(0)
        with pytest.raises(ApiError) as refused:
            await executor.run(done.append, "third")
        assert refused.value.status == 429
        second.cancel()
        await asyncio.wait([second])
        release.set()
        await first
        await executor.run(done.append, "fourth")

    try:
        asyncio.run(main())
    finally:
        release.set()
    assert done == ["fourth"]


def test_large_bodies_with_grammars_are_bounded_too_and_delay_no_plain_request():
    service, release = Service("m", {}), threading.Event()
    large = json.dumps({"prompt": "a" * 2**16, "response_format": {"type": "json_object"}}).encode()
    small = b'{"structured_outputs": {"regex": "a"}}'

    async def main():
        held = []
        for raw in [small] * 32 + [large] * 256:
            held.append(asyncio.create_task(service.run_on_body(raw, lambda _: release.wait())))
            await asyncio.sleep(0)
            await service.run_on_body(b"{}" + b" " * 2**16, len)  # The parsers keep up.
        async with asyncio.timeout(10):
            assert await service.run_on_body(b'{"response_format": {"type": "text"}}', len) == 1
            await asyncio.sleep(0.1)  # The last of them may still be with the other parser.
            with pytest.raises(ApiError, match="256 large requests"):
                await service.run_on_body(large, len)
        release.set()
        await asyncio.gather(*held)

    try:
        asyncio.run(main())
    finally:
        release.set()


def test_a_port_that_is_held_for_front_ends_is_no_other_servers():
    with runner.hold_for_sharing(runner.listen("127.0.0.1", 0)) as holder:
        _, port = holder.getsockname()
        with pytest.raises(InvalidParameterError, match="Address already in use"):
            runner.listen("127.0.0.1", port)
        with runner.listen("127.0.0.1", port, True), runner.listen("127.0.0.1", port, True):
            socket.create_connection(("127.0.0.1", port)).close()
