"""Seeded random rows that lean toward the awkward: ties, flat rows, masks and extreme settings."""

import numpy as np

from samplepool.sampling import SamplingBatch, SamplingParams, SamplingRequest
from samplepool.sampling.conformance.cases import CONVENTIONS, MODES, PLUGINS
from samplepool.sampling.conformance.suite import describe
from samplepool.sampling.cpu.sampler import CpuSampler
from samplepool.sampling.split import SplitSampler, even_cuts
from samplepool.sampling.vocabulary import Vocabulary

STRUCTURES = [{"json_object": True}, {"regex": "[a-o]*1?"}, {"choice": ["no", "none", "{a}"]}]


def picker(rng):
    return lambda *values: values[rng.integers(len(values))]


def random_controls(rng, vocab, output):
    """Bias and masks. Some of the bad words go on from the end of `output`."""
    pick = picker(rng)

    def ids(most):
        return rng.integers(vocab, size=rng.integers(1, most + 1)).tolist()

    recent = [output[len(output) - length :] for length in (0, 1, 2) if length <= len(output)]
    return {
        "logit_bias": pick(None, None, {t: rng.uniform(-8, 8) for t in ids(9) + output[:3]}),
        "allowed_token_ids": pick(None, None, None, ids(6), ids(vocab)),
        "bad_words_token_ids": pick(
            [], [ids(3) for _ in range(9)], [lead + ids(1) for lead in recent * 4]
        ),
        "stop_token_ids": pick([], ids(4)),
        "min_tokens": pick(0, 0, len(output), len(output) + 1, len(output) + 3),
        "max_tokens": None,
    }


def random_adaptive_filters(rng):
    """No share is a round one, at which a row of equal logits would be a near tie."""
    pick = picker(rng)
    return {
        "top_n_sigma": pick(0, 0, 1e-9, 0.4137, 2.7391, 1e30),
        "typical_p": pick(1, 1, 1e-8, 0.2137, 0.9173),
        "epsilon_cutoff": pick(0, 0, 1e-30, 0.00317, 0.9713),
        "eta_cutoff": pick(0, 0, 1e-30, 0.00213, 0.6173),
    }


def random_request(rng, vocab, plugins=False, grammars=False):
    pick = picker(rng)
    # Few distinct tokens, so that counts, bad words and drafts meet.
    common = pick(vocab, min(vocab, 12))
    prompt, output = (rng.integers(common, size=rng.integers(40)).tolist() for _ in range(2))
    fields = {
        "temperature": pick(0, 1e-4, 0.3, 0.8, 1, 1, 2.5),
        "top_k": pick(0, 0, -1, 1, 2, 8, 50, 65, 300, 1024, 1025, 2000, 2**31),
        "top_p": pick(1, 1, 1e-8, 0.3137, 0.7719, 0.9531),
        "min_p": pick(0, 0, 0, 0.02, 0.4, 1),
        "repetition_penalty": pick(1, 1, 0.1, 1.1, 1.9),
        "presence_penalty": pick(0, 0, -2, 0.5, 2),
        "frequency_penalty": pick(0, 0, -2, 0.25, 2),
        "seed": int(rng.integers(-(2**63), 2**63)),
        "convention": pick(*CONVENTIONS),
        "logprobs": pick(None, None, 0, 1, 5, 200),
        "logprobs_mode": pick(*MODES),
        "return_sampling_mask": pick(False, False, True),
        **pick({}, random_controls(rng, common, output)),
    }
    if rng.random() < 0.3:
        fields |= random_adaptive_filters(rng)
    fields["no_repeat_ngram_size"] = pick(0, 0, 0, 0, 0, 2, 3)
    if rng.random() < 0.1:
        fields["logprob_token_ids"] = rng.integers(common, size=pick(1, 5)).tolist()
    if plugins:
        favour = {"name": "favour", "args": {"after": int(rng.integers(3))}}
        fields["logits_processors"] = pick([], [], ["halve"], [favour, "halve"], ["halve", favour])
        fields["observers"] = pick([], [], [{"name": "pick", "args": {"id": pick(0, 5, -1)}}])
    if grammars and rng.random() < 0.3:
        fields = fields | {"structured_outputs": pick(*STRUCTURES)}
        output = []
        fields |= {"allowed_token_ids": None, "min_tokens": pick(0, 5), "max_tokens": None}
    return SamplingRequest(SamplingParams(**fields), prompt, output, choice=pick(0, 0, 3))


def batch_over(vocabulary, requests):
    batch = SamplingBatch.over(vocabulary, PLUGINS)
    for request in requests:
        batch.add(request)
    return batch


def random_case(seed, rows, vocab, token_limit=None, plugins=False):
    rng = np.random.default_rng(seed)
    requests = [random_request(rng, vocab, plugins) for _ in range(rows)]
    vocabulary = Vocabulary(vocab, token_limit or vocab, frozenset({min(2, vocab - 1)}))
    return random_logits(rng, rows, vocab), batch_over(vocabulary, requests)


def described(result):
    return [describe(result, row) for row in range(len(result.token_ids))]


def split_sampler(cuts):
    """`cuts` is a number of even slices, or the ids at which to cut."""
    where = even_cuts(cuts) if isinstance(cuts, int) else lambda _: cuts
    return SplitSampler(CpuSampler.of_slice, where)


def random_logits(rng, rows, vocab):
    logits = rng.normal(size=(rows, vocab)) * rng.choice([0.01, 1, 3, 30], (rows, 1))
    for row in logits:
        kind = rng.integers(6)
        if kind == 0:
            row[:] = row.round()
        elif kind == 1:
            row[rng.permutation(vocab)[1 : vocab * 9 // 10]] = -np.inf
        elif kind == 2:
            row[: vocab // 2] = -np.inf
        elif kind == 3:
            row[:] = np.sort(row) - 100
    return logits.astype(np.float32)


def batch_of(vocab, *params, **history):
    requests = [SamplingRequest(SamplingParams(**fields), **history) for fields in params]
    return SamplingBatch.from_requests(requests, vocab)


def seeded_rows(vocab, seeds, **fields):
    return batch_of(vocab, *({"seed": seed, **fields} for seed in seeds))
