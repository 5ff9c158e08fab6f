"""The inputs, cases and timing that the samplers' benchmarks share."""

import argparse
import statistics
import time
from pathlib import Path

import torch

from samplepool.sampling import SamplingBatch, SamplingParams, SamplingRequest

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 128_256
PROMPT = 1720
OUTPUT = 128
RUNS = 5
PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.3, "frequency_penalty": 0.2}
CASES = {
    "greedy": {"temperature": 0},
    "temperature": {},
    "top-k 8, top-p 0.5": {"top_k": 8, "top_p": 0.5},
    "top-p 0.95": {"top_p": 0.95},
    "top-k 50, top-p 0.9, penalties": {"top_k": 50, "top_p": 0.9, **PENALTIES},
    "top-k 5,000": {"top_k": 5000},
    "top-p 0.95, 5 raw logprobs": {"top_p": 0.95, "logprobs": 5},
    "top-p 0.95, processed logprob": {
        "top_p": 0.95,
        "logprobs": 0,
        "logprobs_mode": "processed_logprobs",
    },
}


def real_logits(rows):
    """A real model's rows, widened to the vocabulary with copies of their lower half."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    ids = AutoTokenizer.from_pretrained(MODEL).encode(Path(argparse.__file__).read_text()[:4000])
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    logits = model(torch.tensor([ids[: rows + 30]])).logits[0, 30:]
    lower = logits.sort(1).values[:, : logits.shape[1] // 2]
    filler = lower[:, torch.randint(lower.shape[1], (VOCAB - logits.shape[1],))]
    return torch.cat([logits, filler], 1)


INPUTS = {
    "normal": lambda rows: torch.randn(rows, VOCAB) * 3,
    "real": real_logits,
    "flat": lambda rows: torch.randn(rows, VOCAB) * 0.01,
}


def random_history(rows, vocab=VOCAB):
    return torch.randint(vocab, (rows, PROMPT)), torch.randint(vocab, (rows, OUTPUT))


def seeded_batch(fields, prompts, outputs, vocab=VOCAB):
    requests = [
        SamplingRequest(SamplingParams(**fields, seed=seed), prompt, output)
        for seed, (prompt, output) in enumerate(zip(prompts, outputs, strict=True))
    ]
    return SamplingBatch.from_requests(requests, vocab)


def is_filtered(fields):
    """The cases that the targets are set for."""
    return "top_p" in fields and "logprobs" not in fields


def time_run(step, fresh_logits):
    """Mean seconds a call."""
    time.sleep(0.05)  # Lets the last runner's threads stop spinning.
    spent = 0.0
    calls = 0
    while spent < 0.1:
        logits = fresh_logits()
        started = time.perf_counter()
        step(logits)
        spent += time.perf_counter() - started
        calls += 1
    return spent / calls


def compare(steps, fresh_logits):
    """Each step's median in milliseconds, over interleaved runs after one that warms up."""
    runs = [[time_run(step, fresh_logits) for step in steps] for _ in range(RUNS + 1)]
    return [1000 * statistics.median(times) for times in zip(*runs[1:], strict=True)]
