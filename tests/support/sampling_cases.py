"""Seeded random rows that lean toward the awkward: ties, flat rows, masks and extreme settings."""

import numpy as np

from samplepool.sampling import SamplingBatch, SamplingParams, SamplingRequest


def random_request(rng, vocab):
    def pick(*values):
        return values[rng.integers(len(values))]

    params = SamplingParams(
        temperature=pick(0, 1e-4, 0.3, 0.8, 1, 1, 2.5),
        top_k=pick(0, 0, -1, 1, 2, 8, 50, 1024, 1025, 2000, 2**31),
        top_p=pick(1, 1, 1e-8, 0.31, 0.77, 0.953),
        min_p=pick(0, 0, 0, 0.02, 0.4, 1),
        repetition_penalty=pick(1, 1, 0.1, 1.1, 1.9),
        presence_penalty=pick(0, 0, -2, 0.5, 2),
        frequency_penalty=pick(0, 0, -2, 0.25, 2),
        seed=int(rng.integers(-(2**63), 2**63)),
    )
    prompt, output = (rng.integers(vocab, size=rng.integers(40)).tolist() for _ in range(2))
    return SamplingRequest(params, prompt, output, choice=pick(0, 0, 3))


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
