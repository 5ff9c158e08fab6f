"""Forced tokens are reported as if they had been drawn, at any depth of drafts."""

import functools
import json
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import transformers as hf
from cuda_shards import long_without_gpu
from sampling_cases import batch_over, described, random_logits, random_request, split_sampler

from samplepool import InvalidParameterError
from samplepool.sampling import SamplingBatch, SamplingParams, SamplingRequest, create_sampler
from samplepool.sampling.conformance import suite
from samplepool.sampling.conformance.cases import MODES, bytes_and_pairs
from samplepool.sampling.grammar.grammar import Grammar
from samplepool.sampling.results import GrammarFailure
from samplepool.sampling.vocabulary import Vocabulary

VOCAB = 211
VOCABULARY = Vocabulary(VOCAB, VOCAB - 6, frozenset({2}))
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
SAMPLERS = [
    ("cpu", 1),
    ("cpu", 3),
    slow("xla", 1),
    pytest.param("xla", 3, marks=pytest.mark.long),
    slow("cuda", 1),
    pytest.param("cuda", 2, marks=[pytest.mark.slow, long_without_gpu]),
]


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


@pytest.mark.parametrize(("device", "slices"), SAMPLERS)
@pytest.mark.parametrize("length", [100, pytest.param(4000, marks=pytest.mark.long)])
def test_long_drafts_give_the_bits_of_the_same_tokens_as_output(device, slices, length):
    rng = np.random.default_rng(3)
    fields = {
        "repetition_penalty": 1.3,
        "frequency_penalty": 0.01,
        "presence_penalty": 0.5,
        "logit_bias": {5: 2},
        "bad_words_token_ids": [[4, 5], [3, 4, 6]],
        "min_tokens": length // 2,
        "max_tokens": None,
        "logprobs": 0,
        "logprobs_mode": "temperature_logprobs",
    }
    conventions = ["transformers", "vllm", "sglang"]
    common = [*range(8), *range(8), *range(90, 120), 200]
    outputs = [rng.choice(common, size).tolist() for size in (length, 5, 20)]
    requests = [
        SamplingRequest(SamplingParams(**fields, convention=name), [3, 9], forced_token_ids=output)
        for name, output in zip(conventions, outputs, strict=True)
    ]
    sampler = sampler_of(device, slices)
    batch = batch_over(VOCABULARY, requests)
    # After this step the sampler has the histories, and the next brings it a token and drafts.
    batch.append(sampler.sample(np.zeros((3, VOCAB)), batch).token_ids)
    snapshot = batch.snapshot(drafts=[output[1:-1] for output in outputs])
    logits = rng.normal(size=(len(snapshot), VOCAB))
    ours = sampler.sample(logits, snapshot)
    assert ours.token_ids.tolist() == [token for output in outputs for token in output[1:]]

    resumed = [
        replace(request, output_token_ids=output[:position])
        for request, output in zip(requests, outputs, strict=True)
        for position in range(1, len(output))
    ]
    assert described(ours) == described(sampler.sample(logits, batch_over(VOCABULARY, resumed)))


def test_logprobs_of_forced_tokens_equal_those_of_transformers():
    rng = np.random.default_rng(4)
    prompt = [3, 9, 4]
    output = rng.integers(12, size=40).tolist()
    logits = torch.tensor(rng.normal(size=(40, VOCAB)), dtype=torch.float32)
    logits[:, :12] += 3
    fields = {"repetition_penalty": 1.4, "temperature": 0.7, "top_k": 20, "top_p": 0.9}
    params = SamplingParams(**fields, logprobs=0, logprobs_mode="processed_logprobs")
    batch = batch_over(VOCABULARY, [SamplingRequest(params, prompt, forced_token_ids=output)])
    result = sampler_of("cpu").sample(logits, batch.snapshot(drafts=[output[:-1]]))
    processors = hf.LogitsProcessorList(
        [
            hf.SuppressTokensLogitsProcessor(range(VOCABULARY.token_limit, VOCAB)),
            hf.RepetitionPenaltyLogitsProcessor(1.4),
            hf.TemperatureLogitsWarper(0.7),
            hf.TopKLogitsWarper(20),
            hf.TopPLogitsWarper(0.9),
        ]
    )
    theirs = []
    for position, token in enumerate(output):
        scores = processors(torch.tensor([prompt + output[:position]]), logits[None, position])
        theirs.append(scores.log_softmax(-1)[0, token].item())
    assert 0 < np.isinf(theirs).sum() < len(output)
    ours = [result.logprobs[position].logprob for position in range(len(output))]
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


def grammar_step(regex, *outputs):
    """Logits, and a snapshot that forces each of `outputs` under one grammar."""
    vocabulary = bytes_and_pairs()
    params = SamplingParams(
        structured_outputs={"regex": regex}, logprobs=2, logprobs_mode="processed_logprobs"
    )
    requests = [SamplingRequest(params, forced_token_ids=output) for output in outputs]
    snapshot = batch_over(vocabulary, requests).snapshot(drafts=[ids[:-1] for ids in outputs])
    return np.random.default_rng(5).normal(size=(len(snapshot), vocabulary.size)), snapshot


def spelled(text):
    return [json.loads(bytes_and_pairs().definition)["model"]["vocab"][letter] for letter in text]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("abcx1ab", 'it does not allow the earlier token "x"'),
        ("ab1aaaa", "it was complete, and does not allow the token that came next"),
    ],
)
def test_a_token_that_the_grammar_refuses_fails_the_later_positions_of_its_row(text, reason):
    logits, snapshot = grammar_step("[a-o]*1", spelled(text), spelled("abcdefg"))
    ours = sampler_of("cpu").sample(logits, snapshot)
    assert ours.logprobs[3].logprob == -np.inf
    assert ours.errors == dict.fromkeys([4, 5, 6], f"the grammar failed: {reason}")
    assert {type(error) for error in ours.errors.values()} == {GrammarFailure}
    expected = sampler_of("reference").sample(logits, snapshot)
    assert suite.first_difference(described(ours), described(expected)) is None


def test_a_grammar_reads_each_of_many_drafts_about_once():
    logits, snapshot = grammar_step("([a-c][d-f][g-i])*", spelled("adgbeh" * 30))
    with mock.patch.object(Grammar, "feed", autospec=True, side_effect=Grammar.feed) as feed:
        ours = sampler_of("cpu").sample(logits, snapshot)
    assert sum(len(call.args[2]) for call in feed.call_args_list) < 2 * len(snapshot)
    expected = sampler_of("reference").sample(logits, snapshot)
    assert suite.first_difference(described(ours), described(expected)) is None
    assert not ours.errors


@pytest.mark.slow
def test_a_staged_step_leaves_forced_tokens_on_the_device_and_fits_the_same_graph():
    sampler = sampler_of("cuda")
    logits = np.eye(2, VOCAB)
    plain = SamplingRequest(SamplingParams(temperature=0))
    key = sampler.stage(logits, batch_over(VOCABULARY, [plain, plain])).key
    step = sampler.stage(logits, batch_over(VOCABULARY, [forcing(plain, [77]), plain]))
    step.launch()
    assert step.token_ids.tolist() == [77, 1]
    assert step.key == key


@pytest.mark.parametrize("token_ids", [[VOCAB], [3, -1], [1.5], None])
def test_a_bad_forced_id_is_refused(token_ids):
    batch = SamplingBatch(VOCAB)
    with pytest.raises(InvalidParameterError, match=r"^forced_token_ids: "):
        batch.add(SamplingRequest(SamplingParams(), forced_token_ids=token_ids))
    assert len(batch) == 0
