"""The CPU sampler against vLLM's Sampler, on the same logits in the same process.

docs/performance.md has the commands. It exits with 1 if a top-p case without logprobs is under the
target.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import torch
import vllm
from vllm.platforms import current_platform
from vllm.utils import torch_utils

from samplepool.sampling import SamplingBatch, SamplingParams, SamplingRequest, create_sampler

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB, PROMPT, OUTPUT = 128_256, 1720, 128
RUNS, TARGET = 5, 30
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


def our_step(fields, prompts, outputs):
    requests = [
        SamplingRequest(SamplingParams(**fields, seed=seed), prompt, output)
        for seed, (prompt, output) in enumerate(zip(prompts, outputs, strict=True))
    ]
    sampler, batch = create_sampler("cpu"), SamplingBatch.from_requests(requests, VOCAB)
    return lambda logits: batch.append(sampler.sample(logits, batch).token_ids)


def vllm_step(fields, prompts, outputs):
    from vllm.v1.sample.logits_processor import LogitsProcessors
    from vllm.v1.sample.metadata import SamplingMetadata
    from vllm.v1.sample.sampler import Sampler

    rows, greedy, histories = len(prompts), fields["temperature"] == 0, outputs.tolist()

    def column(name):
        return torch.full((rows,), fields[name]) if name in fields else None

    metadata = SamplingMetadata(
        temperature=None if greedy else column("temperature"),
        all_greedy=greedy,
        all_random=not greedy,
        top_p=column("top_p"),
        top_k=column("top_k"),
        generators={row: torch.Generator().manual_seed(row) for row in range(rows)},
        max_num_logprobs=fields.get("logprobs"),
        no_penalties="repetition_penalty" not in fields,
        prompt_token_ids=prompts,
        frequency_penalties=column("frequency_penalty"),
        presence_penalties=column("presence_penalty"),
        repetition_penalties=column("repetition_penalty"),
        output_token_ids=histories,
        allowed_token_ids_mask=None,
        bad_words_token_ids={},
        logitsprocs=LogitsProcessors(),
    )
    sampler = Sampler(fields.get("logprobs_mode", "raw_logprobs"))

    def step(logits):
        tokens = sampler(logits, metadata).sampled_token_ids.tolist()
        for history, new in zip(histories, tokens, strict=True):
            history += new

    return step


def time_run(step, logits):
    """Mean seconds a call. Each call gets a fresh copy, since vLLM writes into its input."""
    time.sleep(0.05)  # Lets the last runner's threads stop spinning.
    copy, spent, calls = torch.empty_like(logits), 0.0, 0
    while spent < 0.1:
        copy.numpy()[:] = logits.numpy()
        started = time.perf_counter()
        step(copy)
        spent, calls = spent + time.perf_counter() - started, calls + 1
    return spent / calls


def compare(steps, logits):
    """Each step's median in milliseconds, over interleaved runs after one that warms up."""
    runs = [[time_run(step, logits) for step in steps] for _ in range(RUNS + 1)]
    return [1000 * statistics.median(times) for times in zip(*runs[1:], strict=True)]


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("--logits", choices=INPUTS, nargs="+", default=list(INPUTS))
    arguments = parser.parse_args()
    torch_utils.PIN_MEMORY = False
    current_platform.import_kernels()
    torch.manual_seed(0)

    print(f"vLLM {vllm.__version__} on {type(current_platform).__name__}, times in ms")
    print("| logits | rows | case | one read | samplepool | vLLM | ratio |\n" + "|---" * 7 + "|")
    worst = float("inf")
    for kind in arguments.logits:
        for rows in arguments.rows:
            logits = INPUTS[kind](rows)
            history = torch.randint(VOCAB, (rows, PROMPT)), torch.randint(VOCAB, (rows, OUTPUT))
            for name, fields in CASES.items():
                steps = [make({"temperature": 0.8, **fields}, *history) for make in MAKERS]
                read, ours, theirs = compare([lambda x: x.amax(1), *steps], logits)
                figures = f"{read:.2f} | {ours:.2f} | {theirs:.1f} | {theirs / ours:.0f}"
                print(f"| {kind} | {rows} | {name} | {figures} |", flush=True)
                if "top_p" in fields and "logprobs" not in fields:
                    worst = min(worst, theirs / ours)
    print(f"The worst top-p case is {worst:.0f} times vLLM's speed; the target is {TARGET}.")
    sys.exit(worst < TARGET)


MAKERS = (our_step, vllm_step)

if __name__ == "__main__":
    main()
