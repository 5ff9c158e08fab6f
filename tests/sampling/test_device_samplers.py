"""What the XLA and the CUDA sampler both have to do. With no GPU, Triton is interpreted."""

import argparse
import functools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from cuda_shards import long_without_gpu
from models import SMOL, oracle_logits, tokenizer
from near_ties import could_win
from sampling_cases import batch_over, described, random_case, random_request, seeded_rows

from samplepool.sampling import create_sampler, noise
from samplepool.sampling.conformance import suite
from samplepool.sampling.conformance.cases import CASES
from samplepool.sampling.vocabulary import Vocabulary

pytestmark = pytest.mark.slow

DEVICES = ["xla", "cuda"]
long = functools.partial(pytest.param, marks=pytest.mark.long)
long_case_without_gpu = functools.partial(pytest.param, marks=long_without_gpu)


def in_slices(device, count):
    whole = create_sampler(device)
    return whole if count == 1 else type(whole).in_slices(count)


@pytest.mark.parametrize(
    ("device", "slices"), [("xla", 1), ("xla", 3), ("cuda", 1), long_case_without_gpu("cuda", 3)]
)
def test_it_conforms(device, slices):
    verdicts = list(suite.check(in_slices(device, slices)))
    assert [verdict.problem for verdict in verdicts] == [None] * len(CASES)


@pytest.mark.parametrize(
    ("device", "rows", "vocab"),
    [
        *((device, *size) for device in DEVICES for size in [(20, 1), (120, 211), (120, 3001)]),
        long("xla", 40, 128_256),
        long_case_without_gpu("cuda", 40, 128_256),
    ],
)
def test_it_equals_the_reference(device, rows, vocab):
    logits, batch = random_case(vocab, rows, vocab, plugins=vocab > 20)
    sampler = create_sampler(device)
    reference = create_sampler("reference")
    ours = sampler.probabilities(logits, batch)
    expected = reference.probabilities(logits, batch)
    np.testing.assert_array_equal(ours > 0, expected > 0)
    np.testing.assert_allclose(ours, expected, atol=1e-6)
    for _ in range(2):
        ours = sampler.sample(logits, batch)
        expected = reference.sample(logits, batch)
        assert suite.first_difference(described(ours), described(expected)) is None
        assert ours.errors == expected.errors
        batch.append(ours.token_ids.clip(0))


@pytest.mark.parametrize("device", DEVICES)
def test_slices_and_neighbours_change_no_bit(device):
    logits, batch = random_case(1, 40, 3001, token_limit=2980, plugins=True)
    drafts = [[3, 2600]] * 40
    logits = logits.repeat(3, 0)
    logits[5, 2000] = np.nan
    logits[6] = -np.inf
    whole = in_slices(device, 1)
    split = in_slices(device, 3)
    step = batch.snapshot(drafts=drafts)
    expected = whole.sample(logits, step)
    result = split.sample(logits, step)
    assert 6 in expected.errors
    assert (described(result), result.errors) == (described(expected), expected.errors)
    tokens = expected.token_ids.clip(0)
    assert split.score(logits, tokens, 70) == whole.score(logits, tokens, 70)
    few = whole.sample(logits[30:36], batch.snapshot([10, 11], drafts[:2]))
    assert described(few) == described(expected)[30:36]


@functools.cache
def real_logits():
    ids = tokenizer(SMOL).encode(Path(argparse.__file__).read_text()[:4000])[:500]
    return oracle_logits(SMOL, ids).numpy()


@pytest.mark.timeout(1800)  # Triton's interpreter can take over ten minutes for its draws.
@pytest.mark.parametrize(
    ("device", "draws"), [("xla", 5000), long("xla", 100_000), long_case_without_gpu("cuda", 5000)]
)
def test_on_real_logits_it_differs_from_the_cpu_only_at_near_ties(device, draws):
    logits = real_logits()
    rng = np.random.default_rng(0)
    rows, vocab = logits.shape
    sampler = create_sampler(device)
    cpu = create_sampler("cpu")
    differences = 0
    silent = {"logprobs": None, "logprob_token_ids": (), "return_sampling_mask": False}
    silent["allowed_token_ids"] = None
    for number in range(draws // rows):
        if number % 10 == 0:
            drawn = (random_request(rng, vocab) for _ in range(rows))
            requests = [replace(x, params=x.params.model_copy(update=silent)) for x in drawn]
            batch = batch_over(Vocabulary(vocab, vocab, frozenset({2})), requests)
        step = batch.snapshot()
        ours = sampler.sample(logits, step)
        theirs = cpu.sample(logits, step)
        assert ours.errors == theirs.errors == {}
        for row in np.flatnonzero(ours.token_ids != theirs.token_ids).tolist():
            assert could_win(ours.token_ids[row], logits, step, row)
            assert could_win(theirs.token_ids[row], logits, step, row)
            differences += 1
        batch.append(theirs.token_ids)
    print(f"{differences} of {draws} draws differ")
    assert differences <= 1 + draws // 10_000


@pytest.mark.parametrize("device", DEVICES)
def test_a_dead_heat_goes_to_one_of_the_tied_and_a_lead_past_rounding_decides(device):
    rows = np.arange(64, dtype=np.uint32)[:, None]
    key = noise.stream_key(rows, 0 * rows, 0 * rows, 0 * rows)
    logits = np.full((64, 200), -50, np.float32)
    logits[:, [7, 150]] = -noise.gumbel(noise.token_bits(key, np.uint32([7, 150])))
    sampler = create_sampler(device)
    step = seeded_rows(200, range(64)).snapshot()
    assert all(could_win(token, logits, step, row) for token in (7, 150) for row in range(64))
    assert set(sampler.sample(logits, step).token_ids) == {7, 150}
    logits[:, 150] += 2e-5
    assert not any(could_win(7, logits, step, row) for row in range(64))
    assert set(sampler.sample(logits, step).token_ids) == {150}
