"""The CPU sampler against vLLM's Sampler, on the same logits in the same process.

docs/performance.md has the commands. It exits with 1 if a top-p case without logprobs is under the
target.
"""

import argparse
import sys

import torch
import vllm
from sampler_cases import CASES, INPUTS, compare, is_filtered, random_history, seeded_batch
from vllm.platforms import current_platform
from vllm.utils import torch_utils

from samplepool.sampling import create_sampler

TARGET = 30


def our_step(fields, prompts, outputs):
    sampler = create_sampler("cpu")
    batch = seeded_batch(fields, prompts, outputs)
    return lambda logits: batch.append(sampler.sample(logits, batch).token_ids)


def vllm_step(fields, prompts, outputs):
    from vllm.v1.sample.logits_processor import LogitsProcessors
    from vllm.v1.sample.metadata import SamplingMetadata
    from vllm.v1.sample.sampler import Sampler

    rows = len(prompts)
    greedy = fields["temperature"] == 0
    histories = outputs.tolist()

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


def refilling(logits):
    """Each call gets a fresh copy, since vLLM writes into its input."""
    copy = torch.empty_like(logits)

    def fresh():
        copy.numpy()[:] = logits.numpy()
        return copy

    return fresh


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
            logits = refilling(INPUTS[kind](rows))
            history = random_history(rows)
            for name, fields in CASES.items():
                steps = [make({"temperature": 0.8, **fields}, *history) for make in MAKERS]
                read, ours, theirs = compare([lambda logits: logits.amax(1), *steps], logits)
                figures = f"{read:.2f} | {ours:.2f} | {theirs:.1f} | {theirs / ours:.0f}"
                print(f"| {kind} | {rows} | {name} | {figures} |", flush=True)
                if is_filtered(fields):
                    worst = min(worst, theirs / ours)
    print(f"The worst top-p case is {worst:.0f} times vLLM's speed; the target is {TARGET}.")
    sys.exit(worst < TARGET)


MAKERS = (our_step, vllm_step)

if __name__ == "__main__":
    main()
