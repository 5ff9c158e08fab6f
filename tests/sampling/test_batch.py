from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sampling_cases import batch_of, random_logits, random_request

from samplepool import InvalidParameterError
from samplepool.sampling import SamplingBatch, create_sampler
from samplepool.sampling.cpu.seen import SeenTokens

VOCAB = 90


def outcome(sampler, logits, batch):
    tokens = sampler.sample(logits, batch).token_ids
    return tokens.tolist(), sampler.probabilities(logits, batch).tolist()


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from(["merge", "filter", "append", "append", "check"]), max_size=25),
    st.integers(0, 2**32),
)
def test_any_sequence_of_merge_filter_and_append_behaves_as_a_fresh_batch(actions, seed):
    rng, sampler = np.random.default_rng(seed), create_sampler("cpu")
    batch, requests, snapshots = SamplingBatch(VOCAB), [], []
    for action in ["merge", *actions, "check"]:
        if action == "merge":
            arrivals = [random_request(rng, VOCAB) for _ in range(rng.integers(7))]
            other = SamplingBatch.from_requests(arrivals, VOCAB)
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
            tokens = rng.integers(VOCAB, size=len(requests))
            batch.append(tokens)
            requests = [
                replace(request, output_token_ids=[*request.output_token_ids, token])
                for request, token in zip(requests, tokens, strict=True)
            ]
        if action == "check" or rng.random() < 0.7:
            logits = random_logits(rng, len(requests), VOCAB)
            fresh = SamplingBatch.from_requests(requests, VOCAB)
            expected = outcome(create_sampler("cpu"), logits, fresh)
            assert outcome(sampler, logits, batch) == expected
            snapshots.append((batch.snapshot(), logits, expected))
    for snapshot, logits, expected in snapshots:
        assert outcome(sampler, logits, snapshot) == expected


def test_a_step_does_not_rebuild_from_the_history(monkeypatch):
    sampler, logits = create_sampler("cpu"), np.zeros((1, 50_000), np.float32)
    batch = batch_of(50_000, {"presence_penalty": 2}, output_token_ids=range(30_000))
    batch.append(sampler.sample(logits, batch).token_ids)
    monkeypatch.delattr(SeenTokens, "_rebuild")
    for _ in range(100):
        batch.append(sampler.sample(logits, batch).token_ids)
    expected = create_sampler("reference").probabilities(logits, batch)
    np.testing.assert_allclose(sampler.probabilities(logits, batch), expected, rtol=1e-6)


def test_an_unseeded_row_keeps_the_seed_that_it_was_given():
    sampler, logits = create_sampler("cpu"), np.zeros((8, 10_000), np.float32)
    batch, merged = batch_of(10_000, *[{}] * 8), SamplingBatch(10_000)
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
        ("prompt_token_ids", lambda _: batch_of(9, {}, prompt_token_ids=[9])),
    ],
)
def test_a_bad_change_is_refused_and_changes_nothing(field, change):
    batch = batch_of(9, {}, {})
    with pytest.raises(InvalidParameterError, match=f"^{field}:"):
        change(batch)
    assert batch.snapshot().positions.tolist() == [0, 0]
