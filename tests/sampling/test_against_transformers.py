import itertools

import numpy as np
import pytest
import torch
import transformers as hf
from models import SMOL, oracle_logits, tokenizer
from oracle_cases import END, assert_equal_to_oracle, mixed_batch
from sampling_cases import batch_of, seeded_rows
from scipy import stats

from samplepool.sampling import create_sampler

SAMPLERS = ["reference", "cpu"]
GRID = [
    dict(zip(("temperature", "top_k", "top_p", "min_p"), values, strict=True))
    for values in itertools.product((0.3, 1.0, 1.7), (0, 5, 50, 3000), (1, 0.5, 0.95), (0, 0.05))
]
DRAWN = [
    {"top_k": 50},
    {"temperature": 1.3},
    {"top_p": 0.6},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
    {"temperature": 1.5, "min_p": 0.1},
]


@pytest.fixture(scope="module")
def prompt():
    return tokenizer(SMOL).encode("Hello, my name is")


@pytest.fixture(scope="module")
def logits(prompt):
    return oracle_logits(SMOL, prompt)[-1:]


def expected_distribution(logits, ids=(), temperature=1.0, top_k=0, top_p=1, min_p=0, penalty=1.0):
    steps = [hf.RepetitionPenaltyLogitsProcessor(penalty), hf.TemperatureLogitsWarper(temperature)]
    steps += [hf.TopKLogitsWarper(top_k)] if top_k else []
    steps += [hf.TopPLogitsWarper(top_p)] if top_p < 1 else []
    steps += [hf.MinPLogitsWarper(min_p)] if min_p else []
    scores = hf.LogitsProcessorList(steps)(torch.tensor([ids], dtype=torch.long), logits.clone())
    return scores.double().softmax(-1)[0].numpy()


def assert_equal_distributions(ours, theirs, logits, temperature=1.0, top_p=1, **_):
    """The same survivors, except for tokens within rounding of the top-p threshold."""
    shared = (ours > 0) & (theirs > 0)
    disputed = (ours > 0) != (theirs > 0)
    if disputed.any():
        assert top_p < 1
        whole = (logits[0].double() / temperature).softmax(-1).numpy()
        assert whole[disputed].sum() < 2e-5
        assert whole[disputed].max() <= whole[shared].min()
    np.testing.assert_allclose(
        ours[shared] / ours[shared].sum(), theirs[shared] / theirs[shared].sum(), atol=1e-5, rtol=0
    )
    assert ours.sum() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("device", SAMPLERS)
def test_top_k_50_after_hello_my_name_is(device, logits):
    ours = create_sampler(device).probabilities(logits, batch_of(logits.shape[1], {"top_k": 50}))
    assert (ours > 0).sum() == 50
    assert_equal_distributions(ours[0].numpy(), expected_distribution(logits, top_k=50), logits)


@pytest.mark.parametrize("device", SAMPLERS)
def test_a_grid_of_filters_in_one_batch(device, logits):
    batch = batch_of(logits.shape[1], *GRID)
    ours = create_sampler(device).probabilities(logits.expand(len(GRID), -1), batch).numpy()
    for row, fields in zip(ours, GRID, strict=True):
        assert_equal_distributions(row, expected_distribution(logits, **fields), logits, **fields)


@pytest.mark.parametrize("device", SAMPLERS)
@pytest.mark.parametrize("penalty", [0.1, 1.2, 1.9])
def test_repetition_penalty(device, penalty, logits, prompt):
    output = [*logits[0].topk(3).indices.tolist() * 2, int(logits.argmin())]
    fields = {"repetition_penalty": penalty}
    batch = batch_of(logits.shape[1], fields, prompt_token_ids=prompt, output_token_ids=output)
    ours = create_sampler(device).probabilities(logits, batch)[0].numpy()
    theirs = expected_distribution(logits, prompt + output, penalty=penalty)
    assert_equal_distributions(ours, theirs, logits)


@pytest.mark.slow
@pytest.mark.parametrize("fields", DRAWN, ids=str)
def test_drawn_frequencies_pass_a_chi_square_test(fields, logits):
    rows = 500
    steps = 60
    vocab = logits.shape[1]
    sampler = create_sampler("cpu")
    batch = seeded_rows(vocab, range(rows), **fields)
    counts = np.zeros(vocab)
    for _ in range(steps):
        tokens = sampler.sample(logits.expand(rows, -1), batch).token_ids
        batch.append(tokens)
        counts += np.bincount(tokens, minlength=vocab)

    expected = expected_distribution(logits, **fields) * rows * steps
    assert counts[expected == 0].sum() == 0
    # Rare tokens share bins, by rank, so that each bin expects at least five draws.
    ranked = np.argsort(-expected)[: (expected > 0).sum()]
    bins = np.unique((np.cumsum(expected[ranked]) - 1e-6) // 20, return_inverse=True)[1]
    bins = np.minimum(bins, bins.max() - 1)
    observed, expected = (np.bincount(bins, values[ranked]) for values in (counts, expected))
    assert expected.min() >= 5
    assert stats.chisquare(observed, expected).pvalue > 0.001 / len(DRAWN)


def transformers_scores(row, request, top_p):
    params = request.params
    prompt = request.prompt_token_ids
    output = request.output_token_ids
    history = torch.tensor([prompt + output], dtype=torch.long)
    scores = torch.tensor(row[None])
    if params.logit_bias:
        bias = {(token,): value for token, value in params.logit_bias.items()}
        scores = hf.SequenceBiasLogitsProcessor(bias)(history, scores)
    scores = hf.RepetitionPenaltyLogitsProcessor(params.repetition_penalty)(history, scores)
    # transformers has neither of OpenAI's penalties, so this is the formula in OpenAI's reference.
    counts = torch.bincount(torch.tensor(output, dtype=torch.long), minlength=len(row))
    scores = scores - counts * params.frequency_penalty - (counts > 0) * params.presence_penalty

    ends = [END, *params.stop_token_ids]
    steps = []
    steps += [hf.MinNewTokensLengthLogitsProcessor(len(prompt), params.min_tokens, ends)]
    if params.allowed_token_ids:
        steps += [
            hf.SuppressTokensLogitsProcessor(set(range(len(row))) - {*params.allowed_token_ids})
        ]
    if params.bad_words_token_ids:
        # Its bad words also match into the prompt, so it is shown a prompt that none contains.
        shown = torch.tensor([[-1, *output]])
        words = [list(word) for word in params.bad_words_token_ids]
        scores = hf.NoBadWordsLogitsProcessor(words)(shown, scores)
    if params.temperature:
        steps += [hf.TemperatureLogitsWarper(params.temperature)]
        steps += [hf.TopKLogitsWarper(params.top_k)] if params.top_k else []
        steps += [hf.TopPLogitsWarper(params.top_p)] if top_p and params.top_p < 1 else []
        steps += [hf.MinPLogitsWarper(params.min_p)] if top_p and params.min_p else []
    return hf.LogitsProcessorList(steps)(history, scores)[0].numpy()


@pytest.mark.parametrize("device", SAMPLERS)
@pytest.mark.parametrize(("rows", "batches"), [(1, 40), (2, 20), (32, 3), (256, 1)])
def test_random_mixed_batches(device, rows, batches):
    for seed in range(batches):
        logits, requests = mixed_batch(seed, rows, "transformers")
        final, before_top_p = (
            [transformers_scores(*pair, top_p) for pair in zip(logits, requests, strict=True)]
            for top_p in (True, False)
        )
        assert_equal_to_oracle(create_sampler(device), logits, requests, final, before_top_p)
