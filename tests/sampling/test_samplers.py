import copy

import numpy as np
import pytest
import torch
from sampling_cases import (
    batch_of,
    described,
    random_case,
    random_logits,
    random_request,
    seeded_rows,
)
from scipy import stats

from samplepool import InvalidParameterError
from samplepool.sampling import (
    SamplingBatch,
    SamplingParams,
    SamplingRequest,
    create_sampler,
    noise,
)
from samplepool.sampling.conformance.suite import first_difference
from samplepool.sampling.cpu.sampler import CpuSampler
from samplepool.sampling.cpu.team import Team


def survivors(sampler, row, **fields):
    logits = np.array([row], np.float32)
    return sampler.probabilities(logits, batch_of(len(row), fields))[0].nonzero()[0].tolist()


@pytest.mark.parametrize(
    ("rows", "vocab"), [(64, 1), (200, 5), (200, 64), (200, 211), (200, 3001), (24, 128_256)]
)
def test_the_cpu_sampler_equals_the_reference(rows, vocab):
    logits, batch = random_case(vocab, rows, vocab, plugins=vocab > 20)
    cpu = create_sampler("cpu")
    reference = create_sampler("reference")
    for _ in range(3):
        ours = cpu.probabilities(logits, batch)
        expected = reference.probabilities(logits, batch)
        np.testing.assert_array_equal(ours > 0, expected > 0)
        np.testing.assert_allclose(ours, expected, atol=1e-6)
        ours = cpu.sample(logits, batch)
        expected = reference.sample(logits, batch)
        assert first_difference(described(ours), described(expected)) is None
        assert ours.errors == expected.errors
        batch.append(ours.token_ids.clip(0))


@pytest.mark.parametrize("vocab", [64, 211, 3001])
def test_editing_the_logits_in_place_gives_the_references_results(vocab):
    logits, batch = random_case(vocab, 200, vocab, plugins=True)
    given_up = logits.copy()
    ours = CpuSampler(Team(2), owns_logits=True).sample(given_up, batch)
    expected = create_sampler("reference").sample(logits, batch)
    assert first_difference(described(ours), described(expected)) is None
    assert not np.array_equal(given_up, logits, equal_nan=True)


def test_a_copied_batch_reads_nothing_of_the_originals(sampler):
    logits = np.zeros((1, 999), np.float32)
    batch = batch_of(999, {"logit_bias": {777: 50}})
    sampler.sample(logits, batch)
    copied = copy.deepcopy(batch)
    batch.history(0).controls.bias_ids[:] = 5  # As when its memory has been used again.
    assert sampler.sample(logits, copied).token_ids.tolist() == [777]


def test_neither_argument_changes_and_any_layout_works(sampler):
    logits, batch = random_case(2, 16, 300)
    expected = sampler.sample(logits.copy(), batch).token_ids.tolist()
    frozen = logits.copy()
    frozen.flags.writeable = False
    padded = torch.from_numpy(np.pad(logits, [(0, 0), (3, 5)], constant_values=np.nan))[:, 3:-5]
    tracked = torch.tensor(logits, requires_grad=True)
    for form in (frozen, np.asfortranarray(logits), logits.astype(np.float64), padded, tracked):
        result = sampler.sample(form, batch).token_ids
        assert type(result) is type(form)
        assert result.tolist() == expected
        assert form.tolist() == logits.tolist()


def test_an_empty_batch_gives_no_tokens(sampler):
    assert sampler.sample(torch.zeros(0, 9), SamplingBatch(9)).token_ids.tolist() == []


def test_logits_of_the_wrong_shape_are_refused(sampler):
    with pytest.raises(InvalidParameterError, match=r"logits: should have shape \(1, 9\)"):
        sampler.sample(torch.zeros(1, 8), batch_of(9, {}))


def test_the_penalties_follow_the_specification(sampler):
    fields = {"repetition_penalty": 2, "frequency_penalty": 0.5, "presence_penalty": 0.25}
    batch = batch_of(5, fields, prompt_token_ids=[0, 0, 1, 2], output_token_ids=[2, 3, 3])
    ours = sampler.probabilities(torch.tensor([[2.0, -1, 4, -0.5, 1]]), batch)
    torch.testing.assert_close(ours, torch.tensor([[1, -2, 1.25, -2.25, 1]]).softmax(-1))


def test_ties(sampler):
    assert survivors(sampler, [1, 3, 3, 0], top_k=1) == [1]
    assert survivors(sampler, [-0.0, 0.0, -1], temperature=0) == [0]
    assert survivors(sampler, [2, 3, 2, 2, 1], top_k=2) == [0, 1, 2, 3]
    assert survivors(sampler, [-0.0, 0, -0.0, 0], top_p=0.5) == [0, 1]
    assert survivors(sampler, [1, 3, 3, 0], min_p=1) == [1, 2]
    flat = sampler.sample(np.zeros((200, 4)), seeded_rows(4, range(200), top_p=0.5))
    assert set(flat.token_ids) == {0, 1}


@pytest.mark.parametrize(
    "fields", [{"temperature": 1e-4}, {"top_p": 1e-8}, {"top_p": 5e-324}, {"temperature": 1e-30}]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_extreme_settings_give_the_best_token(sampler, fields, dtype):
    logits = (torch.randn(50, 1000, generator=torch.Generator().manual_seed(0)) * 30).to(dtype)
    logits[:, 77] = logits.amax(1) + (0.01 if dtype == torch.float32 else 1)
    assert set(
        sampler.sample(logits, seeded_rows(1000, range(50), **fields)).token_ids.tolist()
    ) == {77}


def test_a_huge_temperature_is_uniform_over_the_unmasked(sampler):
    logits = np.tile(np.float32([-np.inf, 1e4, -1e4, -np.inf]), (100, 1))
    batch = seeded_rows(4, range(100), temperature=1e300, top_p=0.99, min_p=0.5)
    assert set(sampler.sample(logits, batch).token_ids) == {1, 2}


def test_a_masked_token_loses_even_with_the_most_noise(sampler):
    key = noise.stream_key(*np.uint32([[0], [0], [0], [0]]))
    luckiest = noise.token_bits(key, np.arange(2**20, dtype=np.uint32)).argmin()
    logits = np.zeros((1, 2**20), np.float32)
    batch = seeded_rows(2**20, [0])
    assert sampler.sample(logits, batch).token_ids == luckiest
    logits[:] = -np.inf
    logits[0, 5] = -3e38
    assert sampler.sample(logits, batch).token_ids == 5


@pytest.mark.slow
def test_the_far_tail_is_hit_at_its_rate():
    tail = 262_144
    rows = 250
    steps = 320
    row = np.float32([0, *[-20.5] * tail])
    sampler = create_sampler("cpu")
    batch = seeded_rows(tail + 1, range(rows))
    hits = 0
    for _ in range(steps):
        tokens = sampler.sample(np.broadcast_to(row, (rows, tail + 1)), batch).token_ids
        batch.append(tokens)
        hits += np.count_nonzero(tokens)
    rate = tail * np.exp(-20.5) / (1 + tail * np.exp(-20.5))
    assert stats.binomtest(hits, rows * steps, rate).pvalue > 0.001


@pytest.mark.parametrize("column", [0, 130, 299])
def test_a_broken_row_fails_alone(sampler, column):
    rng = np.random.default_rng(3)
    logits = random_logits(rng, 60, 300)
    unmasked = {"allowed_token_ids": None, "bad_words_token_ids": (), "min_tokens": 0}
    batch = batch_of(300, *(dict(random_request(rng, 300).params) | unmasked for _ in range(60)))
    expected = sampler.sample(logits, batch).token_ids
    logits[0:40:4, column] = np.nan
    logits[1:40:4, column] = np.inf
    logits[2:40:4] = -np.inf
    broken = [row for row in range(40) if row % 4 < 3]
    expected[broken] = -1
    result = sampler.sample(logits, batch)
    np.testing.assert_array_equal(result.token_ids, expected)
    assert sorted(result.errors) == broken
    assert all(("no token" if row % 4 == 2 else "NaN") in result.errors[row] for row in broken)
    assert not sampler.probabilities(logits, batch)[broken].any()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_penalty_does_not_hide_a_broken_logit(sampler, value):
    batch = batch_of(3, {"repetition_penalty": 1.5}, output_token_ids=[1])
    assert "NaN" in sampler.sample(np.float32([[0, value, 0]]), batch).errors[0]


def test_ids_that_the_tokenizer_lacks_are_never_drawn(sampler):
    requests = [SamplingRequest(SamplingParams(seed=seed, top_k=80)) for seed in range(50)]
    batch = SamplingBatch.from_requests(requests, 100, tokenizer=range(70))
    logits = np.tile(np.float32([0] * 70 + [99] * 29 + [np.nan]), (50, 1))
    assert set(sampler.sample(logits, batch).token_ids) <= set(range(70))
    np.testing.assert_allclose(sampler.probabilities(logits, batch)[:, :70], 1 / 70, rtol=1e-6)
