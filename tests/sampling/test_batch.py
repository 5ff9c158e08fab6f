from dataclasses import replace

import numpy as np
import pytest
from cuda_shards import long_without_gpu
from hypothesis import given, settings
from hypothesis import strategies as st
from sampling_cases import batch_of, batch_over, described, random_logits, random_request

from samplepool import InvalidParameterError
from samplepool.sampling import SamplingBatch, SamplingParams, create_sampler
from samplepool.sampling.conformance.cases import bytes_and_pairs
from samplepool.sampling.cpu.seen import SeenTokens

VOCABULARY = bytes_and_pairs()
VOCAB = VOCABULARY.size
ACTIONS = ["merge", "filter", "append", "append", "check"]


def outcome(sampler, logits, batch):
    result = sampler.sample(logits, batch)
    return described(result), sampler.probabilities(logits, batch).tolist()


def extended(request, tokens):
    return replace(request, output_token_ids=[*request.output_token_ids, *tokens])


def likely_tokens(rng, requests):
    """Tokens that a grammar allows, as a rule, and that recur so that they count."""
    logits = np.zeros((len(requests), VOCAB), np.float32)
    logits[:, :12] = rng.normal(8, 2, (len(requests), 12))
    drawn = create_sampler("cpu").sample(logits, batch_over(VOCABULARY, requests)).token_ids
    return np.where(rng.random(len(drawn)) < 0.9, drawn.clip(0), 5).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("width", [0, 1, 3])
@settings(max_examples=50)
@given(actions=st.lists(st.sampled_from(ACTIONS), max_size=25), seed=st.integers(0, 2**32))
def test_any_sequence_of_merge_filter_and_append_behaves_as_a_fresh_batch(width, actions, seed):
    check_churn("cpu", width, actions, seed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "width", "length"),
    [
        ("xla", 0, 60),
        ("xla", 3, 60),
        ("cuda", 2, 5),
        pytest.param("cuda", 3, 60, marks=long_without_gpu),
    ],
)
def test_a_devices_own_histories_follow_the_batch(device, width, length):
    check_churn(device, width, np.random.default_rng(width).choice(ACTIONS, length), width)


def check_churn(device, width, actions, seed):
    """Each position after a draft has to behave as a fresh row whose output ends in the drafts."""
    rng = np.random.default_rng(seed)
    sampler = create_sampler(device)
    batch = batch_over(VOCABULARY, [])
    requests = []
    snapshots = []
    for action in ["merge", *actions, "check"]:
        if action == "merge":
            arrivals = [random_request(rng, VOCAB, True, True) for _ in range(rng.integers(7))]
            other = batch_over(VOCABULARY, arrivals)
            batch.merge(other)
            other.append([0] * len(other))
            requests += arrivals
        elif action == "filter":
            kept = rng.permutation(len(requests))[rng.integers(4) :]
            slots = [batch.slots[row] for row in kept]
            batch.filter(kept)
            assert list(batch.slots) == slots
            requests = [requests[row] for row in kept]
        elif action == "append":
            tokens = likely_tokens(rng, requests)
            batch.append(tokens)
            requests = [extended(r, [token]) for r, token in zip(requests, tokens, strict=True)]
        if action == "check" or rng.random() < 0.6:
            drafts = [[] for _ in requests]
            for _ in range(width):
                tokens = likely_tokens(rng, list(map(extended, requests, drafts)))
                drafts = [
                    d + [t] * (rng.random() < 0.9) for d, t in zip(drafts, tokens, strict=True)
                ]
            positions = [
                extended(request, proposed[:depth])
                for request, proposed in zip(requests, drafts, strict=True)
                for depth in range(len(proposed) + 1)
            ]
            logits = random_logits(rng, len(positions), VOCAB)
            expected = outcome(create_sampler(device), logits, batch_over(VOCABULARY, positions))
            assert (
                outcome(sampler, logits, batch.snapshot(drafts=drafts) if width else batch)
                == expected
            )
            snapshots.append((batch.snapshot(drafts=drafts), logits, expected))
    for snapshot, logits, expected in snapshots:
        assert outcome(sampler, logits, snapshot) == expected


def test_the_random_requests_vary_every_field_that_a_sampler_reads():
    rng = np.random.default_rng(0)
    drawn = [random_request(rng, VOCAB, True, True).params for _ in range(100)]
    varied = {n for n in SamplingParams.model_fields if len({getattr(p, n) for p in drawn}) > 1}
    for_the_pool = {"n", "stop", "ignore_eos", "include_stop_str_in_output", "skip_special_tokens"}
    for_the_pool |= {"device_kind", "lora", "priority", "cache_salt", "repetition_detection"}
    for_the_pool |= {"truncate_prompt_tokens", "truncation_side"}
    for_the_pool |= {"return_routed_experts", "routed_experts_prompt_start"}
    # These need a model's markers, so tests/cluster/answers has them.
    for_chats = {"answer_format", "thinking_token_budget"}
    # Words become ids as a row joins, and a prompt is scored with no batch.
    assert SamplingParams.model_fields.keys() - varied == for_the_pool | for_chats | {
        "bad_words",
        "prompt_logprobs",
    }


def test_a_step_does_not_rebuild_from_the_history(monkeypatch):
    sampler = create_sampler("cpu")
    logits = np.zeros((1, 50_000), np.float32)
    batch = batch_of(50_000, {"presence_penalty": 2}, output_token_ids=range(30_000))
    batch.append(sampler.sample(logits, batch).token_ids)
    monkeypatch.delattr(SeenTokens, "_rebuild")
    for _ in range(100):
        batch.append(sampler.sample(logits, batch).token_ids)
    expected = create_sampler("reference").probabilities(logits, batch)
    np.testing.assert_allclose(sampler.probabilities(logits, batch), expected, rtol=1e-6)


def test_an_unseeded_row_keeps_the_seed_that_it_was_given():
    sampler = create_sampler("cpu")
    logits = np.zeros((8, 10_000), np.float32)
    batch = batch_of(10_000, *[{}] * 8)
    merged = SamplingBatch(10_000)
    merged.merge(batch)
    tokens = sampler.sample(logits, batch).token_ids.tolist()
    assert len(set(tokens)) > 1
    assert sampler.sample(logits, merged).token_ids.tolist() == tokens


@pytest.mark.parametrize(
    ("field", "change"),
    [
        ("rows", lambda batch: batch.filter([0, 0])),
        ("rows", lambda batch: batch.filter([2])),
        ("rows", lambda batch: batch.filter([True, False])),
        ("token_ids", lambda batch: batch.append([1])),
        ("token_ids", lambda batch: batch.append([1, -1])),
        ("token_ids", lambda batch: batch.append([1, 2.0])),
        ("vocab_size", lambda batch: batch.merge(SamplingBatch(8))),
        ("stop_token_ids", lambda _: batch_of(9, {"stop_token_ids": [9]})),
        ("logit_bias", lambda _: batch_of(9, {"logit_bias": {9: 1}})),
        ("allowed_token_ids", lambda _: batch_of(9, {"allowed_token_ids": [1, 9]})),
        ("bad_words_token_ids", lambda _: batch_of(9, {"bad_words_token_ids": [[9, 1]]})),
        ("bad_words", lambda _: batch_of(9, {"bad_words": ["no"]})),
        ("structured_outputs", lambda _: batch_of(9, {"structured_outputs": {"regex": "a"}})),
        ("logits_processors", lambda _: batch_of(9, {"logits_processors": ["unknown"]})),
        ("observers", lambda _: batch_of(9, {"observers": ["unknown"]})),
        ("drafts", lambda batch: batch.snapshot(drafts=[[1]])),
        ("drafts", lambda batch: batch.snapshot(drafts=[[1], [9]])),
        ("prompt_token_ids", lambda _: batch_of(9, {}, prompt_token_ids=[9])),
    ],
)
def test_a_bad_change_is_refused_and_changes_nothing(field, change):
    batch = batch_of(9, {}, {})
    with pytest.raises(InvalidParameterError, match=f"^{field}:"):
        change(batch)
    assert batch.snapshot().positions.tolist() == [0, 0]
