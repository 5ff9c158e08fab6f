"""The CPU sampler against one read of the logits and against vLLM's Sampler, in one process.

docs/performance.md has the commands; `--alone` leaves vLLM out, and takes seconds. It exits with 1
if a case misses a target.
"""

import argparse
import sys

import torch
from sampler_cases import CASES, INPUTS, compare, is_filtered, random_history, seeded_batch

from samplepool.sampling import create_sampler

LEAST_SPEEDUP = 30  # Over vLLM, for the top-p cases without logprobs.
# The most time that a case may take, in reads of the logits.
MOST_READS = {
    "greedy": 4,
    "temperature": 4,
    "top-k 8, top-p 0.5": 4,
    "top-p 0.95": 4,
    "top-k 50, top-p 0.9, penalties": 4,
    "top-p 0.95, processed logprob": 8,
}
# With fewer rows, a read is shorter than one call of Python, and is no yardstick.
LEAST_ROWS = 32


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


def one_read(logits):
    return logits.amax(1)


def load_vllm():
    import vllm
    from vllm.platforms import current_platform
    from vllm.utils import torch_utils

    torch_utils.PIN_MEMORY = False
    current_platform.import_kernels()
    print(f"vLLM {vllm.__version__} on {type(current_platform).__name__}")


def measure(kind, rows, cases, makers):
    """Print a line of the table for each case, and yield the targets that are missed."""
    logits = refilling(INPUTS[kind](rows))
    history = random_history(rows)
    for name in cases:
        fields = {"temperature": 0.8, **CASES[name]}
        steps = [make(fields, *history) for make in makers]
        read, ours, *peers = compare([one_read, *steps], logits)
        figures = [f"{read:.2f}", f"{ours:.2f}", f"{ours / read:.1f}"]
        where = f"{name}, on {rows} rows of {kind} logits"
        if rows >= LEAST_ROWS and name in MOST_READS and ours / read > MOST_READS[name]:
            yield f"{where}: {ours / read:.1f} reads, and the target is {MOST_READS[name]}"
        for theirs in peers:
            figures += [f"{theirs:.1f}", f"{theirs / ours:.0f}"]
            if is_filtered(fields) and theirs / ours < LEAST_SPEEDUP:
                yield f"{where}: {theirs / ours:.0f} times vLLM, and the target is {LEAST_SPEEDUP}"
        print(f"| {kind} | {rows} | {name} | {' | '.join(figures)} |", flush=True)


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("--logits", choices=INPUTS, nargs="+", default=list(INPUTS))
    parser.add_argument("--cases", default="", help="only the cases whose name has this text")
    parser.add_argument("--alone", action="store_true", help="do not run vLLM")
    arguments = parser.parse_args()
    cases = [name for name in CASES if arguments.cases in name]
    if not cases:
        parser.error(f"no case has {arguments.cases!r} in its name")
    torch.manual_seed(0)

    makers = [our_step]
    columns = ["logits", "rows", "case", "one read, ms", "samplepool, ms", "reads"]
    if not arguments.alone:
        load_vllm()
        makers.append(vllm_step)
        columns += ["vLLM, ms", "ratio"]
    print(f"| {' | '.join(columns)} |\n" + "|---" * len(columns) + "|")
    missed = []
    for kind in arguments.logits:
        for rows in arguments.rows:
            missed += measure(kind, rows, cases, makers)
    for miss in missed:
        print(f"Missed: {miss}.")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
