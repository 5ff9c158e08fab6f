from dataclasses import replace

import numpy as np
import pytest
from sampling_cases import (
    batch_of,
    batch_over,
    described,
    random_case,
    random_logits,
    random_request,
    seeded_rows,
    split_sampler,
)

from samplepool.sampling import SamplingParams, SamplingRequest, create_sampler
from samplepool.sampling.vocabulary import Vocabulary

WIDE = 128_256
FILTERED = [
    {"top_k": 8, "top_p": 0.5},
    {"top_k": 50},
    {"top_k": 64, "top_p": 0.9},
    {"top_k": 256, "top_p": 0.9},
    {"top_k": 5000, "top_p": 0.9},
    {"top_k": 50, "top_p": 0.9, "convention": "sglang"},
    {"top_p": 0.95},
    {"top_p": 0.05},
    {"top_p": 1e-8},
    {"top_p": 0.95, "logprobs": 0, "logprobs_mode": "processed_logprobs"},
    {"top_p": 0.95, "logprobs": 5},
]


@pytest.mark.slow
def test_100_000_draws_are_the_same_in_1_2_3_and_8_slices():
    rows = 2200
    vocab = 1201
    draws = 0
    rng = np.random.default_rng(0)
    silent = {"logprobs": None, "logprob_token_ids": (), "return_sampling_mask": False}
    requests = [random_request(rng, vocab) for _ in range(rows)]
    # Long lists of logprobs and masks are slow to compare, so only the first rows ask for them.
    requests[200:] = [replace(r, params=r.params.model_copy(update=silent)) for r in requests[200:]]
    batch = batch_over(Vocabulary(vocab, 1190, frozenset({2})), requests)
    whole = create_sampler("cpu")
    splits = [split_sampler(slices) for slices in (1, 2, 3, 8)]
    for step in range(50):
        logits = random_logits(np.random.default_rng(step), rows, vocab)
        logits[step::50] = 0
        snapshot = batch.snapshot()
        expected = whole.sample(logits, snapshot)
        for split in splits:
            result = split.sample(logits, snapshot)
            np.testing.assert_array_equal(result.token_ids, expected.token_ids)
            assert result.logprobs == expected.logprobs
            assert result.sampling_masks == expected.sampling_masks
            assert result.errors == expected.errors
        draws += rows - len(expected.errors)
        batch.append(expected.token_ids.clip(0))
    assert draws >= 100_000


@pytest.mark.parametrize("cuts", [[1500], [1, 2990], [7, 8, 9, 2500, 2981]])
def test_uneven_slices_with_plugins_drafts_and_broken_rows(cuts):
    logits, batch = random_case(1, 200, 3001, token_limit=2980, plugins=True)
    step = batch.snapshot(drafts=[[3, 2600]] * 200)
    logits = logits.repeat(3, 0)
    logits[5, 2000] = np.nan
    logits[6] = -np.inf
    whole = create_sampler("cpu")
    split = split_sampler(cuts)
    expected = whole.sample(logits, step)
    result = split.sample(logits, step)
    assert 6 in expected.errors
    assert described(result) == described(expected)
    assert result.errors == expected.errors
    ours = split.probabilities(logits, step)
    theirs = whole.probabilities(logits, step)
    np.testing.assert_allclose(ours, theirs, rtol=1e-6)
    tokens = expected.token_ids.clip(0)
    assert split.score(logits, tokens, 70) == whole.score(logits, tokens, 70)


@pytest.mark.parametrize("vocab", [2047, 2048, 20_011])
def test_the_shortcuts_for_whole_rows_give_the_bits_of_the_search_over_slices(vocab):
    rng = np.random.default_rng(vocab)
    logits = random_logits(rng, 240, vocab)
    logits[::8, :: vocab // 512] += 20  # These mislead the guess at the nucleus's end.
    logits[1::8, :: vocab // 512] = -np.inf
    rows = [
        {
            "temperature": rng.choice([0.3, 1, 4]),
            "top_p": rng.choice([1e-3, 0.06, 0.5, 0.95, 0.9999]),
            "logprobs": rng.choice([None, 0]),
            "logprobs_mode": "processed_logprobs",
            "seed": seed,
        }
        for seed in range(len(logits))
    ]
    batch = batch_of(vocab, *rows)
    expected = split_sampler([vocab // 3]).sample(logits, batch)
    assert described(create_sampler("cpu").sample(logits, batch)) == described(expected)


def bytes_a_row(slices, vocab, fields, spread=3):
    logits = np.random.default_rng(0).normal(0, spread, (32, vocab)).astype(np.float32)
    split = split_sampler(slices)
    split.sample(logits, seeded_rows(vocab, range(32), temperature=0.8, **fields))
    return split.bytes_sent / 32


@pytest.mark.slow
@pytest.mark.parametrize("slices", [2, 3, 8])
@pytest.mark.parametrize("fields", FILTERED, ids=str)
def test_a_hundredth_of_the_logits_bytes_cross_shards(slices, fields):
    for spread in (3, 0.01):
        assert 0 < bytes_a_row(slices, WIDE, fields, spread) <= 4 * WIDE / 100


def test_an_exact_cutoff_costs_the_same_bytes_for_any_vocabulary():
    fields = {"top_k": 600, "top_p": 0.9, "logprobs": 5, "logprobs_mode": "processed_logprobs"}
    assert bytes_a_row(3, 2000, fields) == bytes_a_row(3, WIDE, fields)


def test_only_the_rows_with_a_plugin_are_gathered():
    fields = [{}] * 30 + [{"logits_processors": ["halve"]}]
    requests = [SamplingRequest(SamplingParams(**one)) for one in fields]
    split = split_sampler(2)
    split.sample(np.zeros((31, WIDE)), batch_over(Vocabulary(WIDE, WIDE), requests))
    assert 2 * 4 * WIDE < split.bytes_sent < 2.01 * 4 * WIDE  # There and back.
