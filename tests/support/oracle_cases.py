"""Mixed batches for other engines' samplers, and what it means to equal one of them."""

import numpy as np
from sampling_cases import picker, random_controls
from scipy.special import softmax

from samplepool.sampling import SamplingBatch, SamplingParams, SamplingRequest

# Small enough for a sampling mask to list every survivor.
VOCAB = 4000
END = 2
ROUNDING = 1e-5


def mixed_batch(seed, rows, convention):
    """The logits are of a size that the oracles' own float32 arithmetic can bear."""
    rng = np.random.default_rng([seed, rows])
    pick = picker(rng)
    requests = []
    logits = rng.normal(size=(rows, VOCAB)) * rng.choice([0.3, 1, 3], (rows, 1))
    logits[:, :12] += logits.max(1, keepdims=True) * 0.8  # Histories and masks favour these ids.
    tied = rng.random(rows) < 0.2
    logits[tied] = logits[tied].round()
    for _ in range(rows):
        common = pick(12, 12, VOCAB)
        prompt, output = (rng.integers(common, size=rng.integers(n, 9)).tolist() for n in (1, 0))
        controls = random_controls(rng, common, output)
        if controls["allowed_token_ids"]:
            controls["allowed_token_ids"] += [100, 101, 102]
        params = SamplingParams(
            temperature=pick(0, 0.4, 0.8, 1, 1.7),
            top_k=pick(0, 0, 2, 8, 50, 2000),
            top_p=pick(1, 1, 0.3, 0.8, 0.95),
            min_p=pick(0, 0, 0.02, 0.3),
            repetition_penalty=pick(1, 0.1, 1.2, 1.9),
            presence_penalty=pick(0, -2, 0.5, 2),
            frequency_penalty=pick(0, -2, 0.25, 2),
            convention=convention,
            return_sampling_mask=True,
            seed=0,
            **controls,
        )
        requests.append(SamplingRequest(params, prompt, output))
    return logits.astype(np.float32), requests


def assert_equal_to_oracle(sampler, logits, requests, final, before_top_p):
    """`final` has the oracle's scores, -inf where masked, and `before_top_p` what its top-p saw."""
    batch = SamplingBatch.from_requests(requests, logits.shape[1], [END])
    result = sampler.sample(logits, batch)
    probabilities = sampler.probabilities(logits, batch)
    assert not result.errors
    for row, request in enumerate(requests):
        params = request.params
        scores = np.asarray(final[row], np.float64)
        if not params.temperature:
            assert result.token_ids[row] == scores.argmax(), params
            continue
        ours = np.isin(np.arange(len(scores)), result.sampling_masks[row].token_ids)
        theirs = scores > -np.inf
        measured = softmax(np.asarray(before_top_p[row], np.float64))
        for token in np.flatnonzero(ours != theirs):
            # vLLM applies a top-p of 1 too, and so drops what underflows in float32.
            underflows = before_top_p[row][token] > -np.inf and measured[token] < 1e-37
            assert (underflows and ours[token]) or _at_a_threshold(measured, token, params), (
                token,
                params,
            )
        shared = ours & theirs
        if shared.any():  # Otherwise the two kept different ones of the best tokens.
            expected = softmax(scores[shared])
            own = probabilities[row, shared]
            np.testing.assert_allclose(own / own.sum(), expected, rtol=0, atol=ROUNDING)
        assert ours[result.token_ids[row]]
        assert abs(probabilities[row, ours].sum() - 1) < ROUNDING


def _at_a_threshold(measured, token, params):
    above, with_ties = (
        measured[measured > measured[token] * (1 + sign * 1e-6)].sum() for sign in (1, -1)
    )
    at_top_p = params.top_p < 1 and above - ROUNDING <= params.top_p <= with_ties + ROUNDING
    return (
        at_top_p or abs(measured[token] / measured.max() - params.min_p) < ROUNDING * params.min_p
    )
