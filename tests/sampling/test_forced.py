"""Forced tokens are reported as if they had been drawn, at any depth of drafts."""

import functools
from dataclasses import replace

import numpy as np
import pytest
from sampling_cases import batch_over, described, random_logits, random_request, split_sampler

from samplepool import InvalidParameterError
from samplepool.sampling import SamplingBatch, SamplingParams, SamplingRequest, create_sampler
from samplepool.sampling.conformance import suite
from samplepool.sampling.conformance.cases import MODES
from samplepool.sampling.vocabulary import Vocabulary

VOCAB = 211
VOCABULARY = Vocabulary(VOCAB, VOCAB - 6, frozenset({2}))
SAMPLERS = [("cpu", 1), ("cpu", 3)]


@functools.cache
def sampler_of(device, slices=1):
    if slices == 1:
        return create_sampler(device)
    if device == "cpu":
        return split_sampler(slices)
    return type(sampler_of(device)).in_slices(slices)


def reporting_requests(rng, rows):
    """Random requests that all ask for logprobs, in each mode by turns."""
    requests = []
    for row in range(rows):
        request = random_request(rng, VOCAB, plugins=True)
        fields = {"logprobs": request.params.logprobs or 0, "logprobs_mode": MODES[row % 3]}
        requests.append(replace(request, params=request.params.model_copy(update=fields)))
    return requests


def forcing(request, token_ids):
    return replace(request, forced_token_ids=[*request.output_token_ids, *token_ids])


@pytest.mark.parametrize(("device", "slices"), [("reference", 1), *SAMPLERS])
def test_forcing_what_was_drawn_gives_the_same_bits_in_one_step(device, slices):
    rows = 24
    steps = 3
    rng = np.random.default_rng(1)
    sampler = sampler_of(device, slices)
    requests = reporting_requests(rng, rows)
    logits = random_logits(rng, rows * steps, VOCAB).reshape(rows, steps, VOCAB)
    batch = batch_over(VOCABULARY, requests)
    drawn = []
    for step in range(steps):
        result = sampler.sample(logits[:, step], batch)
        drawn.append(described(result))
        batch.append(result.token_ids.clip(0))
    outputs = [batch.history(row).output[-steps:] for row in range(rows)]

    # Another choice has other noise, so only forcing can give these tokens again.
    forced = [replace(forcing(*pair), choice=9) for pair in zip(requests, outputs, strict=True)]
    snapshot = batch_over(VOCABULARY, forced).snapshot(drafts=[output[:-1] for output in outputs])
    result = sampler.sample(logits.reshape(-1, VOCAB), snapshot)
    assert described(result) == [drawn[step][row] for row in range(rows) for step in range(steps)]
    assert len(result.logprobs) > rows * steps // 2


@pytest.mark.parametrize(("device", "slices"), SAMPLERS)
def test_forcing_any_tokens_equals_the_reference(device, slices):
    rows = 30
    rng = np.random.default_rng(2)
    requests = reporting_requests(rng, rows)
    drafts = rng.choice([*range(12), 100, VOCAB - 1], (rows, 3))
    # From none of a row's four positions to three are forced, and the rest are drawn.
    forced = [forcing(requests[row], drafts[row, : row % 4]) for row in range(rows)]
    snapshot = batch_over(VOCABULARY, forced).snapshot(drafts=drafts)
    logits = random_logits(rng, len(snapshot), VOCAB)
    logits[4] = np.nan
    ours = sampler_of(device, slices).sample(logits, snapshot)
    expected = sampler_of("reference").sample(logits, snapshot)
    assert suite.first_difference(described(ours), described(expected)) is None
    assert ours.errors == expected.errors
    assert 4 in ours.errors
    excluded = [found for found in ours.logprobs.values() if found.logprob == -np.inf]
    assert len(excluded) > 10
    assert {found.rank for found in excluded} == {VOCAB}


@pytest.mark.parametrize("token_ids", [[VOCAB], [3, -1], [1.5], None])
def test_a_bad_forced_id_is_refused(token_ids):
    batch = SamplingBatch(VOCAB)
    with pytest.raises(InvalidParameterError, match=r"^forced_token_ids: "):
        batch.add(SamplingRequest(SamplingParams(), forced_token_ids=token_ids))
    assert len(batch) == 0
