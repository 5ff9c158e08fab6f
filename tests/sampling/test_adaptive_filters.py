"""Typical-p, epsilon, eta and n-gram bans against transformers, and top-n-sigma against torch."""

import itertools

import numpy as np
import pytest
import torch
import transformers as hf
from sampling_cases import batch_of, batch_over, picker, random_adaptive_filters, random_logits

from samplepool.sampling import SamplingParams, SamplingRequest, create_sampler
from samplepool.sampling.vocabulary import Vocabulary

VOCAB = 300
ROUNDING = 1e-5
SHARES = ("typical_p", "epsilon_cutoff", "eta_cutoff")


def expected_scores(row, params, tokens=()):
    """transformers' processors in the order of its `generate`, in float64."""
    scores = torch.tensor(np.float32([row]), dtype=torch.float64)
    history = torch.tensor([tokens], dtype=torch.long)
    if params.no_repeat_ngram_size:
        scores = hf.NoRepeatNGramLogitsProcessor(params.no_repeat_ngram_size)(history, scores)
    if params.top_n_sigma:  # transformers lacks it.
        sigma = scores[scores.isfinite()].std(correction=0)
        scores[scores - scores.max() < -params.top_n_sigma * sigma] = -torch.inf
    steps = [hf.TemperatureLogitsWarper(params.temperature)]
    if params.top_k:
        steps.append(hf.TopKLogitsWarper(params.top_k))
    if params.min_p:
        steps.append(hf.MinPLogitsWarper(params.min_p))
    if params.typical_p < 1:
        steps.append(hf.TypicalLogitsWarper(params.typical_p))
    if params.epsilon_cutoff:
        steps.append(hf.EpsilonLogitsWarper(params.epsilon_cutoff))
    if params.eta_cutoff:
        steps.append(hf.EtaLogitsWarper(params.eta_cutoff))
    return hf.LogitsProcessorList(steps)(history, scores)[0]


def survivors_of(scores):
    return scores.isfinite().nonzero()[:, 0].tolist()


def test_random_rows_have_transformers_survivors_and_probabilities(sampler):
    rng = np.random.default_rng(0)
    pick = picker(rng)
    logits = random_logits(rng, 120, VOCAB)
    requests = []
    for row in logits:
        params = SamplingParams(
            temperature=pick(0.4, 1, 2.5),
            top_k=pick(0, 0, 40),
            min_p=pick(0, 0, 0.02),
            no_repeat_ngram_size=pick(0, 1, 2, 3),
            return_sampling_mask=True,
            seed=0,
            **random_adaptive_filters(rng),
        )
        tokens = rng.choice(np.argsort(row)[-4:], 20).tolist()
        requests.append(SamplingRequest(params, tokens[:9], tokens[9:]))
    batch = batch_over(Vocabulary(VOCAB, VOCAB), requests)
    result = sampler.sample(logits, batch)
    probabilities = sampler.probabilities(logits, batch)
    for row, request in enumerate(requests):
        tokens = [*request.prompt_token_ids, *request.output_token_ids]
        expected = expected_scores(logits[row], request.params, tokens)
        assert result.sampling_masks[row].token_ids == survivors_of(expected), request.params
        assert result.token_ids[row] in survivors_of(expected)
        np.testing.assert_allclose(probabilities[row], expected.softmax(0), rtol=0, atol=ROUNDING)


AWKWARD_ROWS = [
    [0, 0, 0, 0, 0, 0],
    [-0.0, 0, -0.0, 0, -1, -1],
    [3, 3, 1, 1, 1, -np.inf],
    [-np.inf, -np.inf, 7, -np.inf, -np.inf, -np.inf],
    [1, 0, 0, 0, 0, 0],  # The best token is not a typical one.
    [1e4, -1e4, 0, 1e4, 9999, 5],
    [1e38, -1e38, 0, 1e38, 1, 2],
    [5, 4, np.finfo(np.float32).min, 0, 4, 1],
    [1e-3, 0, -3e-3, 0, 0, 0],
]
EDGES = [{name: value} for name in SHARES for value in (1e-30, 1e-9, 0.23, 0.57, 0.999)]
EDGES += [{"top_n_sigma": value} for value in (1e-30, 0.7, 2.1, 1e30)]


def test_ties_and_edge_values_give_transformers_survivors(sampler):
    rows, fields = zip(*itertools.product(AWKWARD_ROWS, EDGES), strict=True)
    batch = batch_of(6, *({**one, "return_sampling_mask": True} for one in fields))
    masks = sampler.sample(np.float32(rows), batch).sampling_masks
    wrong = [
        (row, one, masks[index].token_ids)
        for index, (row, one) in enumerate(zip(rows, fields, strict=True))
        if masks[index].token_ids != survivors_of(expected_scores(row, SamplingParams(**one)))
    ]
    assert wrong == []


@pytest.mark.parametrize("name", SHARES)
def test_a_threshold_that_a_token_just_meets_or_misses(sampler, name):
    # Typical-p takes the token of 1/4 first, and eta is its own threshold at this entropy.
    exact = {"typical_p": 1 / 4, "epsilon_cutoff": 1 / 4, "eta_cutoff": 1 / 16}[name]
    row = np.log([1 / 2, 1 / 4, 3 / 16, 1 / 16])
    fields = [{name: exact * (1 + sign * ROUNDING)} for sign in (-1, 1)]
    ours = sampler.probabilities(np.float32([row, row]), batch_of(4, *fields))
    expected = [survivors_of(expected_scores(row, SamplingParams(**one))) for one in fields]
    assert [np.flatnonzero(own).tolist() for own in ours] == expected
    assert expected[0] != expected[1]


def test_a_greedy_row_has_no_filter_but_keeps_its_ngram_bans(sampler):
    logits = np.float32([[1, 0, 0, 0, 0, 0]] * 2)
    greedy = {"temperature": 0, "typical_p": 0.1}
    batch = batch_of(6, greedy, greedy | {"no_repeat_ngram_size": 1}, prompt_token_ids=[0])
    assert sampler.sample(logits, batch).token_ids.tolist() == [0, 1]


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_ngram_bans_follow_the_output_and_its_drafts(size):
    rng = np.random.default_rng(size)
    params = SamplingParams(no_repeat_ngram_size=size, return_sampling_mask=True)
    tokens = [0]
    batch = batch_over(Vocabulary(4, 4), [SamplingRequest(params, tokens)])
    tokens = list(tokens)
    sampler = create_sampler("cpu")
    snapshots = []
    for token in rng.integers(3, size=40).tolist():
        drafts = rng.integers(3, size=2).tolist()
        snapshots.append((batch.snapshot(drafts=[drafts]), tokens + drafts))
        batch.append([token])
        tokens.append(token)
    for snapshot, known in snapshots + snapshots[::7]:  # An earlier snapshot stays as it was.
        masks = sampler.sample(np.zeros((3, 4), np.float32), snapshot).sampling_masks
        for row in range(3):
            expected = expected_scores([0] * 4, params, known[: len(known) - 2 + row])
            assert masks[row].token_ids == survivors_of(expected)


@pytest.mark.parametrize("mode", ["raw_logprobs", "temperature_logprobs", "processed_logprobs"])
def test_named_tokens_have_the_bits_that_they_have_among_the_likeliest(sampler, mode):
    logits = np.tile(np.random.default_rng(0).normal(size=200).round(1), (2, 1))
    named = list(range(199, 71, -1))
    shared = {"temperature": 0.7, "typical_p": 0.5, "logprobs_mode": mode, "seed": 0}
    batch = batch_of(200, shared | {"logprob_token_ids": named}, shared | {"logprobs": 200})
    ours, listed = sampler.sample(logits, batch).logprobs.values()
    by_id = {token: (logprob, rank) for token, logprob, rank in zip(*listed[2:], strict=True)}
    assert ours[:3] == (*listed[:2], named)
    assert list(zip(*ours[3:], strict=True)) == [by_id.get(x, (-np.inf, 200)) for x in named]
    assert (len(by_id) < 200) == (mode == "processed_logprobs")
