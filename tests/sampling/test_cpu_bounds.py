"""The CPU's kernels check no index, so this looks for what they write past their arrays."""

import numpy as np
import pytest
from sampling_cases import random_logits, random_request

from samplepool.sampling import SamplingBatch, create_sampler

VOCAB = 700
MARGIN = 256
UNTOUCHED = 0xA5


@pytest.fixture
def margins(monkeypatch):
    """The bytes that follow each array of `np.empty`."""
    found = []

    def empty(shape, dtype=float):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        memory = np.full(size + MARGIN, UNTOUCHED, np.uint8)
        found.append(memory[size:])
        return memory[:size].view(dtype).reshape(shape)

    class Guarded:
        def __getattr__(self, name):
            return empty if name == "empty" else getattr(np, name)

    for module in ("rows", "sampler", "seen"):
        monkeypatch.setattr(f"samplepool.sampling.cpu.{module}.np", Guarded())
    return found


@pytest.mark.parametrize("token_limit", [VOCAB, 640, 300])
def test_no_kernel_writes_past_an_array_even_for_ids_that_pad_the_layer(token_limit, margins):
    rng = np.random.default_rng(token_limit)
    sampler = create_sampler("cpu")
    for rows in rng.integers(1, 5, 60):
        batch = SamplingBatch(VOCAB, token_limit=token_limit)
        for _ in range(rows):
            batch.add(random_request(rng, token_limit))
        batch.append(rng.integers(VOCAB, size=rows).tolist())
        drafts = rng.integers(VOCAB, size=(rows, rng.integers(3))).tolist()
        snapshot = batch.snapshot(drafts=drafts)
        sampler.sample(random_logits(rng, len(snapshot), VOCAB), snapshot)
    assert margins
    assert (np.array(margins) == UNTOUCHED).all()
