"""An agent's run of several turns, with reasoning and calls, is the same however it is served."""

import asyncio
import functools
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jsonschema
import pytest
from job_runs import responses, run_job, saved_numbers, write_lines
from live_server import PLUGIN_FILE
from models import GRANITE
from tool_models import FAMILIES, QUESTION, SMALL_ANSWER, SMALL_TOOLS, calls_of, write_model

from samplepool import Pool, SamplingParams
from samplepool.cluster.jobs import job as job_module
from samplepool.cluster.jobs.inputs.input_file import InputSpec
from samplepool.cluster.jobs.verify.verifier import Verifier
from samplepool.cluster.pool import client_of
from samplepool.cluster.server.deltas import join_deltas
from samplepool.testing import kill_shard

BUDGET = 12
FIELDS = {"max_tokens": 1000, "thinking_token_budget": BUDGET}
TURNS = [
    ({"tool_choice": "required"}, {}),
    ({"tool_choice": {"type": "function", "function": {"name": "weather"}}}, {}),
    ({"tool_choice": "required", "parallel_tool_calls": False}, {}),
    ({"tool_choice": "none"}, {"structured_outputs": {"json": SMALL_ANSWER}}),
]


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    # Its prompts open the reasoning, which a model with random weights would seldom do.
    folder = write_model(tmp_path_factory.mktemp("agent"), FAMILIES["qwen3.5"])
    options = {"tensor_parallel_size": 2, "speculative_config": {}, "kv_cache_tokens": 32768}
    options |= {"name": "agent", "max_num_seqs": 4}
    with Pool(folder, logits_processors={"hold": f"{PLUGIN_FILE}:hold"}, **options) as pool:
        yield pool


def run_agent(ask, seed):
    """Each turn's output. A tool's result repeats its call's id, so later prompts depend on it."""
    messages = list(QUESTION)
    outputs = []
    for options, fields in TURNS:
        params = SamplingParams(**FIELDS, **fields, seed=seed, logprobs=1)
        output = ask(messages, params, tools=SMALL_TOOLS, **options)
        outputs.append(output)
        messages.append(output.message)
        for call in output.tool_calls:
            messages.append({"role": "tool", "tool_call_id": call.id, "content": f"Did {call.id}"})
    return outputs


def whole(pool):
    return lambda *given, **options: pool.chat(*given, **options)[0].outputs[0]


def joined(chunks):
    return join_deltas([output for chunk in chunks for output in chunk.outputs])


@pytest.fixture(scope="module")
def alone(pool):
    return run_agent(whole(pool), seed=1)


def test_each_turn_reasons_and_then_has_what_it_was_asked_for(alone):
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in SMALL_TOOLS}
    assert [output.finish_reason for output in alone] == ["tool_calls"] * 3 + ["stop"]
    assert [call.name for call in alone[1].tool_calls] == ["weather"]
    assert len(alone[2].tool_calls) == 1
    jsonschema.validate(json.loads(alone[3].text), SMALL_ANSWER)
    for output in alone:
        assert output.reasoning
        assert 0 < output.num_reasoning_tokens <= BUDGET
        for call in output.tool_calls:
            jsonschema.validate(json.loads(call.arguments), schemas[call.name])


def test_a_run_is_the_same_in_a_crowd(pool, alone):
    seeds = [2, 1, 3, 1]
    with ThreadPoolExecutor(len(seeds)) as threads:
        runs = list(threads.map(lambda seed: run_agent(whole(pool), seed), seeds))
    assert [run == alone for run in runs] == [seed == 1 for seed in seeds]


def test_a_run_is_the_same_streamed_to_asyncio_in_a_connected_client(alone):
    async def ask(*given, **options):
        return joined([chunk async for chunk in client.stream_chat_async(*given, **options)])

    with Pool.connect("agent") as client:
        assert run_agent(lambda *given, **options: asyncio.run(ask(*given, **options)), 1) == alone


def test_a_run_is_the_same_when_a_shard_dies_in_the_reasoning_and_in_a_call(pool, alone, tmp_path):
    # By turn, after how many of its tokens.
    deaths = iter([BUDGET // 2, len(alone[1].token_ids) - 20, None, None])

    def ask(messages, params, **options):
        at = next(deaths)
        if at is None:
            return joined(pool.stream_chat(messages, params, **options))
        killed = tmp_path / f"killed at {at}"
        hold = {"name": "hold", "args": {"at": at, "until": str(killed)}}
        params = SamplingParams(**params.model_dump() | {"logits_processors": [hold]})
        chunks = []
        for chunk in pool.stream_chat(messages, params, **options):
            chunks.append(chunk)
            # The last few may be in a step that is held.
            if len(joined(chunks).token_ids) >= at - 5 and not killed.exists():
                kill_shard(pool, 0, 1)
                killed.touch()
        return joined(chunks)

    assert run_agent(ask, seed=1) == alone
    assert pool.status().replicas[0].restarts == 2


def test_a_result_with_calls_is_verified_and_goes_on_from_its_token_ids(pool):
    params = SamplingParams(**FIELDS, seed=1)
    [result] = pool.chat(QUESTION, params, tools=SMALL_TOOLS, tool_choice="required")
    [output] = result.outputs
    forged = replace(result, outputs=[replace(output, tool_calls=[])])
    assert [report.ok for report in pool.verify([result, forged])] == [True, False]

    begun = {"prompt_token_ids": result.prompt_token_ids, "output_token_ids": output.token_ids[:30]}
    assert pool.generate(begun, result.params)[0].outputs == [output]


def test_a_job_has_the_same_calls_and_is_verified(pool, alone, tmp_path):
    line = {"messages": QUESTION, "tools": SMALL_TOOLS, "tool_choice": "required", "seed": 1}
    unknown = {"type": "function", "function": {"name": "other"}}
    source = write_lines(tmp_path / "in.jsonl", [line, line | {"tool_choice": unknown}])
    target = tmp_path / "out.jsonl"
    assert run_job(pool, source, target, FIELDS).failed == 1
    good, bad = responses(target.read_bytes())
    [choice] = good["response"]["body"]["choices"]
    assert (choice["message"], choice["finish_reason"]) == (alone[0].message, "tool_calls")
    assert bad["error"]["message"] == "line 2: tool_choice: no tool is named 'other'"

    def findings():
        with Verifier(InputSpec(str(source)), str(target), {}, None) as verifier:
            return list(filter(None, verifier.run(client_of(pool))))

    assert findings() == []
    target.write_text(target.read_text().replace(alone[0].tool_calls[0].id, "call_forged"))
    [finding] = findings()
    assert "tool_calls[0].id" in finding.reason


def test_a_job_that_the_release_began_keeps_reasoning_in_its_texts(pool, tmp_path, monkeypatch):
    source = write_lines(tmp_path / "in.jsonl", [{"messages": QUESTION, "seed": 1}] * 40)
    flags = {"max_tokens": 4}

    def messages(target):
        run_job(pool, source, target, flags)
        with Verifier(InputSpec(str(source)), str(target), {}, None) as verifier:
            assert not any(verifier.run(client_of(pool)))
        lines = responses(target.read_bytes())
        return [line["response"]["body"]["choices"][0]["message"] for line in lines]

    def interrupt(progress):
        if progress.done:
            raise KeyboardInterrupt

    as_released = job_module.pool_settings(client_of(pool))
    del as_released["reasoning"]
    with monkeypatch.context() as patch:
        patch.setattr(job_module, "pool_settings", lambda _: as_released)
        patch.setattr(job_module, "_REPORT_SECONDS", 0)
        with pytest.raises(KeyboardInterrupt):
            run_job(pool, source, tmp_path / "old", flags, on_progress=interrupt)
    assert 0 < len(saved_numbers(tmp_path / "old")) < 40

    new = messages(tmp_path / "new")[0]
    assert new["content"] == ""
    assert messages(tmp_path / "old") == [{"role": "assistant", "content": new["reasoning"]}] * 40


@pytest.mark.long
def test_a_model_that_was_trained_for_tools_calls_one_unforced_and_uses_its_result():
    def get_weather(city: str):
        """Get the current weather in a city.

        Args:
            city: The city's name.
        """

    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    params = SamplingParams(temperature=0, max_tokens=50)
    with Pool(GRANITE, max_model_len=1024, chat_date="2025-06-01") as pool:
        ask = functools.partial(whole(pool), tools=[get_weather])
        free = ask(messages, params)
        forced = ask(messages, params, tool_choice="required")
        assert calls_of(free) == calls_of(forced) == [("get_weather", {"city": "Oslo"})], free.text
        result = {"role": "tool", "tool_call_id": free.tool_calls[0].id, "content": "17 degrees"}
        assert "17" in ask([*messages, free.message, result], params).text
