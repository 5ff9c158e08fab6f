"""`return_routed_experts` gives the experts that transformers picks, however a request is run."""

import base64
import io
import json
from itertools import count

import numpy as np
import pytest
import torch
from admitting_pool import serving
from family_folders import save_with_tokenizer
from live_server import CHAT, COMPLETIONS
from models import oracle
from threaded_pool import ThreadedPool
from trainers import retrained

from samplepool import InvalidParameterError, SamplingParams
from samplepool.cluster import limits
from samplepool.cluster.config import PoolConfig
from samplepool.cluster.jobs.inputs.input_file import InputSpec
from samplepool.cluster.jobs.job import Job
from samplepool.cluster.jobs.verify.verifier import Verifier
from samplepool.cluster.model.fingerprints import Fingerprints
from samplepool.cluster.pool import client_of
from samplepool.cluster.routing import request_table

PROMPTS = ["a", "one two " * 9, "one two " * 9 + "three"]
FIELDS = {"seed": 3, "n": 2, "max_tokens": 40, "ignore_eos": True, "return_routed_experts": True}
# So few tokens that drafts are often right, and stop strings are met inside them.
NARROW = {"allowed_token_ids": [65, 66], "stop": "abba"}


def params(**fields):
    return SamplingParams(**FIELDS | fields)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Of its three layers, the second has no experts."""
    return save_with_tokenizer("qwen3_moe", tmp_path_factory.mktemp("routed"))


@pytest.fixture(scope="module")
def pool(folder):
    with ThreadedPool(folder, max_model_len=128) as pool:
        yield pool


@torch.no_grad()
def picked_by(model, token_ids):
    picked = np.zeros((len(token_ids), 3, 3), np.uint8)
    logits = model(torch.tensor([token_ids]), output_router_logits=True).router_logits
    picked[:, [0, 2]] = torch.stack(logits, 1).topk(3).indices.sort().values
    return picked


def assert_as_transformers(folder, results, start=0):
    for result in results:
        for output in result.outputs:
            expected = picked_by(oracle(folder), result.prompt_token_ids + output.token_ids[:-1])
            np.testing.assert_array_equal(output.routed_experts, expected[start:], strict=True)


def test_all_tokens_but_the_last_have_their_experts_though_the_prompt_is_cached(pool, folder):
    plain = pool.generate(PROMPTS, params(return_routed_experts=False))
    results = pool.generate(PROMPTS, params())
    assert_as_transformers(folder, results)
    assert [result.outputs for result in results] == [result.outputs for result in plain]
    assert plain[0].outputs[0].routed_experts is None
    assert all(pool.verify(results))


@pytest.mark.parametrize(("shards", "stages"), [(1, 3), pytest.param(2, 1, marks=pytest.mark.long)])
def test_chunks_preemption_drafts_stops_and_splits_change_nothing(folder, shards, stages):
    options = {"max_num_batched_tokens": 13, "kv_cache_tokens": 160, "max_model_len": 128}
    options |= {"speculative_config": {"prompt_lookup_min": 1}, "tensor_parallel_size": shards}
    with ThreadedPool(folder, pipeline_parallel_size=stages, **options) as pool:
        results = pool.generate(PROMPTS * 2, [params()] * 3 + [params(**NARROW, n=4)] * 3)
        assert pool.status().preemptions
    assert any(output.stop_reason for result in results for output in result.outputs)
    assert_as_transformers(folder, results)


@pytest.mark.long
@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "qwen3_5_moe_text", "deepseek_v3"])
def test_windows_states_and_latent_caches_change_nothing(name, tmp_path):
    folder = save_with_tokenizer(name, tmp_path / "model")
    each = [params(), params(**NARROW), params(routed_experts_prompt_start=66)]
    with ThreadedPool(folder, enable_prefix_caching=False) as pool:
        expected = [pool.generate(*one)[0] for one in zip(PROMPTS, each, strict=True)]
    options = {"max_num_batched_tokens": 13, "kv_cache_tokens": 160, "max_model_len": 128}
    with ThreadedPool(folder, speculative_config={"prompt_lookup_min": 1}, **options) as pool:
        found = pool.generate(PROMPTS * 2, each * 2)
    for result, own in zip(found, expected * 2, strict=True):
        first = result.params.routed_experts_prompt_start
        for output, alone in zip(result.outputs, own.outputs, strict=True):
            length = len(result.prompt_token_ids) + len(output.token_ids)
            assert len(output.routed_experts) == length - 1 - first
            assert np.array_equal(output.routed_experts, alone.routed_experts)


def test_a_late_start_leaves_tokens_out_and_lets_the_prefix_cache_have_them(pool, folder):
    pool.generate(PROMPTS[1], params())
    [result] = pool.generate(PROMPTS[2], params(routed_experts_prompt_start=70))
    assert result.num_cached_tokens == 64
    assert_as_transformers(folder, [result], start=70)
    [result] = pool.generate("ab", params(routed_experts_prompt_start=2, max_tokens=1))
    assert result.outputs[0].routed_experts.shape == (0, 3, 3)


def test_given_output_and_a_prompt_that_is_only_scored_are_covered(pool, folder):
    given = {"prompt_token_ids": list(range(40)), "output_token_ids": list(range(50, 80))}
    assert_as_transformers(folder, pool.generate(given, params()))
    assert_as_transformers(folder, pool.score([given], params()))
    assert_as_transformers(folder, pool.generate(PROMPTS, params(max_tokens=0)))


def test_a_stream_has_them_all_when_its_choice_ends(pool):
    [whole] = pool.generate(PROMPTS[1], params())
    outputs = [output for chunk in pool.stream(PROMPTS[1], params()) for output in chunk.outputs]
    assert sum(output.routed_experts is not None for output in outputs) == 2
    for output in filter(lambda output: output.finish_reason, outputs):
        assert np.array_equal(output.routed_experts, whole.outputs[output.index].routed_experts)


@pytest.mark.parametrize("last_step", [pytest.param(2, marks=pytest.mark.long), 20])
def test_a_lost_replica_loses_none(folder, last_step):
    steps = count()

    def kill(replica):
        if replica.driver._scheduler.busy and next(steps) == last_step:
            replica.is_dead = True

    with ThreadedPool(folder, max_num_batched_tokens=16) as pool:
        pool.before_step = kill
        results = pool.generate(PROMPTS[1], params())
        assert len(pool.lives) == 2
    assert_as_transformers(folder, results)


def test_tokens_from_before_an_update_keep_the_experts_that_drew_them(folder):
    new = retrained(folder, 1, torch.float32)
    with ThreadedPool(folder) as pool:
        chunks = pool.stream(PROMPTS[1], params(n=1, max_tokens=170))
        first = next(chunks)
        pool.pause()
        pool.update_weights(new, in_flight="continue")
        pool.resume()
        outputs = [chunk.outputs[0] for chunk in (first, *chunks)]
    history = first.prompt_token_ids + [token for one in outputs for token in one.token_ids]
    _, (switch, _) = outputs[-1].weight_versions
    cut = len(first.prompt_token_ids) + switch - 1
    before, after = (picked_by(model, history[:-1]) for model in (oracle(folder), new))
    assert not np.array_equal(before[:cut], after[:cut])
    assert np.array_equal(outputs[-1].routed_experts, np.concatenate([before[:cut], after[cut:]]))


def decoded(choice):
    return np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))


def test_http_answers_and_streams_have_them_as_vllm_writes_them(pool):
    [result] = pool.generate(PROMPTS[1], params(n=1, routed_experts_prompt_start=5))
    body = FIELDS | {"n": 1, "routed_experts_prompt_start": 5, "logprobs": 1}
    messages = [{"role": "user", "content": "hi"}]
    [chat] = pool.chat(messages, params(n=1, routed_experts_prompt_start=5))
    with serving(client_of(pool)) as client:
        for path, prompt, expected in [
            (COMPLETIONS, {"prompt": PROMPTS[1]}, result),
            (CHAT, {"messages": messages}, chat),
        ]:
            [whole] = client.answer(path, body | prompt)["choices"]
            events = client.post(path, body | prompt | {"stream": True}).text.split("data: ")
            choices = [json.loads(event)["choices"][0] for event in events[1:-1]]
            [streamed] = [choice for choice in choices if "routed_experts" in choice]
            for found in map(decoded, (whole, streamed)):
                own = expected.outputs[0].routed_experts
                np.testing.assert_array_equal(found, own, strict=True)
        assert "routed_experts" not in client.answer(COMPLETIONS, {"prompt": "a"})["choices"][0]


def test_a_jobs_lines_have_them_and_can_be_verified(pool, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(json.dumps({"prompt": PROMPTS[1], **FIELDS}))
    with Job(InputSpec(str(source)), target, {}) as job:
        job.run(client_of(pool), lambda _: None)
    [result] = pool.generate(PROMPTS[1], params())
    choices = json.loads(target.read_text())["response"]["body"]["choices"]
    for choice, output in zip(choices, result.outputs, strict=True):
        assert np.array_equal(decoded(choice), output.routed_experts)
    with Verifier(InputSpec(str(source)), str(target), {}) as verifier:
        assert not any(verifier.run(client_of(pool)))
        assert verifier.tally.verified == 1


def test_what_cannot_be_returned_is_refused_by_name(pool, tiny_model, monkeypatch):
    with pytest.raises(InvalidParameterError, match=r"^routed_experts_prompt_start: 3 is past"):
        pool.generate("ab", params(routed_experts_prompt_start=3))
    with (
        ThreadedPool(tiny_model("llama")) as dense,
        pytest.raises(InvalidParameterError, match=r"^return_routed_experts: .* no experts"),
    ):
        dense.generate({"prompt_token_ids": [1]}, params())

    monkeypatch.setattr(request_table, "MAX_HELD_VALUES", 20)
    assert list(pool.stream("a", params()))[-1].error.code == "too_large"
    monkeypatch.setattr(limits, "MAX_ANSWER_VALUES", 100)
    with pytest.raises(InvalidParameterError, match=r"^return_routed_experts: .* could take over"):
        pool.generate(PROMPTS[1], params(n=100))


def test_a_mixed_pool_keeps_such_requests_away_from_vllm():
    kinds = Fingerprints([("a", PoolConfig(backend="vllm")), ("b", PoolConfig())], str.upper)
    assert kinds.reporting_experts(kinds.matching(None)) == {"b": "B"}
    with pytest.raises(InvalidParameterError, match=r"^return_routed_experts: backend vllm"):
        kinds.reporting_experts(kinds.matching("vllm"))
