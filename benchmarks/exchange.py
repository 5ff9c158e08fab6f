"""Bytes that shards send for a row, against gathering its logits. It counts, and times nothing."""

import numpy as np

from samplepool.sampling import SamplingBatch, SamplingParams, SamplingRequest
from samplepool.sampling.cpu.sampler import CpuSampler
from samplepool.sampling.split import SplitSampler, even_cuts

VOCAB = 128_256
ROWS = 32
SLICES = (2, 3, 8)
PROCESSED = {"logprobs": 0, "logprobs_mode": "processed_logprobs"}
CASES = {
    "temperature": {},
    "top-k 8, top-p 0.5": {"top_k": 8, "top_p": 0.5},
    "top-k 50, top-p 0.9": {"top_k": 50, "top_p": 0.9},
    "top-k 5,000": {"top_k": 5000},
    "top-p 0.95": {"top_p": 0.95},
    "top-p 0.95, 5 raw logprobs": {"top_p": 0.95, "logprobs": 5},
    "top-p 0.95, processed logprob": {"top_p": 0.95, **PROCESSED},
    "top-k 50, top-p 0.9, processed logprob": {"top_k": 50, "top_p": 0.9, **PROCESSED},
}


def bytes_a_row(logits, fields, slices):
    params = [SamplingParams(temperature=0.8, seed=seed, **fields) for seed in range(ROWS)]
    sampler = SplitSampler(CpuSampler.of_slice, even_cuts(slices))
    sampler.sample(logits, SamplingBatch.from_requests(map(SamplingRequest, params), VOCAB))
    return sampler.bytes_sent / ROWS


def main():
    logits = np.random.default_rng(0).normal(0, 3, (ROWS, VOCAB)).astype(np.float32)
    print(f"| Case | {' | '.join(f'{slices} shards' for slices in SLICES)} |\n" + "|---" * 4 + "|")
    for name, fields in CASES.items():
        sent = [bytes_a_row(logits, fields, slices) for slices in SLICES]
        cells = [f"{count:,.0f} ({logits[0].nbytes / count:,.0f})" for count in sent]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
