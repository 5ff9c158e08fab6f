"""Logprobs and sampling masks, against values worked out by hand."""

from dataclasses import replace

import numpy as np
import pytest
from sampling_cases import batch_of, random_case
from scipy.special import log_softmax

from samplepool import InvalidParameterError
from samplepool.sampling import SamplingBatch


def told(sampler, row, **fields):
    return sampler.sample(np.float32([row]), batch_of(len(row), {"seed": 0, **fields}))


@pytest.mark.parametrize(
    ("mode", "scores", "best"),
    [
        ("raw_logprobs", [1, 3, 0, 2, 5], [4, 1, 3, 0]),
        ("temperature_logprobs", [8, 6, 0, 4, -np.inf], [0, 1, 3, 2]),
        ("processed_logprobs", [8, 6, -np.inf, -np.inf, -np.inf], [0, 1]),
    ],
)
def test_the_three_modes(sampler, mode, scores, best):
    fields = {"logit_bias": {0: 3}, "bad_words_token_ids": [[4]], "temperature": 0.5, "top_k": 2}
    result = told(sampler, [1, 3, 0, 2, 5], logprobs=4, logprobs_mode=mode, **fields)
    [token] = result.token_ids
    found = result.logprobs[0]
    expected = log_softmax(np.float64(scores))
    assert (found.top_token_ids, found.top_ranks) == (best, list(range(1, len(best) + 1)))
    assert found.top_logprobs == pytest.approx(expected[best], abs=1e-6)
    assert (found.logprob, found.rank) == (
        pytest.approx(expected[token], abs=1e-6),
        best.index(token) + 1,
    )


@pytest.mark.parametrize("greedy", [{"temperature": 0}, {"top_k": 1, "temperature": 0.3}])
def test_a_greedy_row_skips_the_temperature_and_is_certain(sampler, greedy):
    processed = told(sampler, [1, 3, 3], logprobs=5, logprobs_mode="processed_logprobs", **greedy)
    assert processed.logprobs[0] == (0.0, 1, [1], [0.0], [1])
    tempered = told(sampler, [1, 3, 3], logprobs=0, logprobs_mode="temperature_logprobs", **greedy)
    assert tempered.logprobs[0][:2] == (pytest.approx(log_softmax([1.0, 3, 3])[1]), 2)


def test_a_rank_counts_ties_also_past_the_alternatives(sampler):
    [found] = sampler.score(np.float32([[1, 2, 2, 1, 1, 0, 1]]), [6], 3)
    assert (found.rank, found.top_token_ids, found.top_ranks) == (6, [1, 2, 0], [2, 2, 6])


def test_scoring_a_broken_row_or_an_impossible_token(sampler):
    logits = np.float32([[0, np.nan], [-np.inf, -np.inf], [0, -np.inf]])
    assert sampler.score(logits, [0, 0, 1], 2) == [None, None, (-np.inf, 2, [0], [0], [1])]
    with pytest.raises(InvalidParameterError, match="token_ids"):
        sampler.score(logits, [0, 0, 2])


def test_raw_logprobs_of_a_row_whose_mask_hides_a_nan_are_an_error(sampler):
    result = told(
        sampler, [0, np.nan], allowed_token_ids=[0], logprobs=0, return_sampling_mask=True
    )
    assert "NaN" in result.errors[0]
    assert (result.token_ids[0], result.logprobs, result.sampling_masks) == (-1, {}, {})


def test_the_processed_logprob_is_that_of_the_distribution_drawn_from(sampler):
    logits, batch = random_case(4, 300, 700)
    asking = {"logprobs": 0, "logprobs_mode": "processed_logprobs", "return_sampling_mask": True}
    silent = {"logprobs": None, "return_sampling_mask": False}
    results = []
    for update in (asking, silent):
        changed = SamplingBatch(700, [2])
        for request in (batch.history(row).request for row in range(300)):
            params = request.params.model_copy(update=update)
            changed.add(replace(request, params=params))
        results.append(sampler.sample(logits, changed))
    np.testing.assert_array_equal(results[0].token_ids, results[1].token_ids)
    probabilities = sampler.probabilities(logits, batch)
    assert len(results[0].logprobs) > 250
    for row, found in results[0].logprobs.items():
        expected = np.log(probabilities[row, results[0].token_ids[row]])
        assert found.logprob == pytest.approx(expected, abs=1e-5)
        assert set(probabilities[row].nonzero()[0]) <= set(results[0].sampling_masks[row].token_ids)


def test_a_mask_that_is_cut_says_so_and_keeps_the_likeliest(sampler):
    row = [0.0] * 5000 + [1.0] * 96
    cut = told(sampler, row, return_sampling_mask=True).sampling_masks[0]
    assert cut == ([*range(4000), *range(5000, 5096)], True)
    assert told(sampler, row[1000:], return_sampling_mask=True).sampling_masks[0] == (
        [*range(4096)],
        False,
    )
