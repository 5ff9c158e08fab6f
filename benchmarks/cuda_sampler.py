"""The CUDA sampler against a sort-based torch sampler, eager and compiled, on one GPU.

The peer draws all rows from one generator, which is faster than any seeded sampler of its kind.
It exits with 1 if a target is missed.
"""

import argparse
import statistics
import sys

import torch
from sampler_cases import CASES, VOCAB, compare, is_filtered, random_history, seeded_batch

from samplepool.sampling.cuda.sampler import CudaSampler
from samplepool.sampling.cuda.transfers import current_device

TIMES_THE_PEER = 2
MOST_MICROSECONDS = 150
SPREADS = {"normal": 3, "flat": 0.01}


def sort_and_draw(logits, prompted, counts, fields):
    if penalty := fields.get("repetition_penalty"):
        scaled = torch.where(logits > 0, logits / penalty, logits * penalty)
        logits = torch.where(prompted | (counts > 0), scaled, logits)
        logits = logits - fields["frequency_penalty"] * counts
        logits = logits - fields["presence_penalty"] * (counts > 0)
    if not fields["temperature"]:
        return logits.argmax(1)
    logits = logits / fields["temperature"]
    if "top_k" in fields or "top_p" in fields:
        best = logits.sort(1, descending=True).values[:, : fields.get("top_k")]
        shares = best.softmax(1)
        kept = shares.cumsum(1) - shares < fields.get("top_p", 2)
        least = torch.where(kept, best, torch.inf).amin(1, keepdim=True)
        logits = torch.where(logits >= least, logits, -torch.inf)
    return (logits - torch.empty_like(logits).exponential_().log()).argmax(1)


def peer_step(sample, fields, history, like):
    prompted, counts = (
        torch.zeros_like(like).scatter_(1, ids.to(like.device), 1, reduce="add") for ids in history
    )
    prompted = prompted > 0

    def step(logits):
        tokens = sample(logits, prompted, counts, fields)
        counts.scatter_(1, tokens[:, None], 1, reduce="add")
        return tokens.tolist()

    return step


def kernel_microseconds(sampler, logits, batch):
    """The GPU's own time for a step, with the logits pushed out of its cache."""
    times = []
    filler = torch.empty(2**26, device=logits.device)
    for _ in range(20):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        step = sampler.stage(logits, batch)
        filler.zero_()  # It also keeps the GPU busy until the launch is queued.
        start.record()
        step.launch()
        end.record()
        batch.append(step.result().token_ids)
        times.append(1000 * start.elapsed_time(end))
    return statistics.median(times)


def measure(sampler, logits, fields):
    """Milliseconds for one read, for us and for the faster peer; and our kernels' microseconds."""
    history = random_history(*logits.shape)
    batch = seeded_batch(fields, *history, logits.shape[1])
    torch.compiler.reset()
    peers = [sort_and_draw, torch.compile(sort_and_draw, dynamic=False)]
    if not (logits.is_cuda and is_filtered(fields)):
        peers.pop()
    steps = [
        lambda logits: logits.amax(1).tolist(),
        lambda logits: batch.append(sampler.sample(logits, batch).token_ids),
    ]
    steps += [peer_step(peer, fields, history, logits) for peer in peers]
    read, ours, *theirs = compare(steps, lambda: logits)
    kernels = kernel_microseconds(sampler, logits, batch) if logits.is_cuda else float("nan")
    return read, ours, min(theirs), kernels


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("--logits", choices=SPREADS, nargs="+", default=list(SPREADS))
    parser.add_argument("--tiny", action="store_true", help="rehearse, and judge nothing")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    device = current_device()
    sampler = CudaSampler()
    missed = []
    vocab = 6000 if arguments.tiny else VOCAB
    sizes = [(kind, rows) for kind in arguments.logits for rows in arguments.rows]
    if arguments.tiny:
        sizes = [("normal", 2)]

    print(
        "| logits | rows | case | one read, ms | samplepool | sorting | ratio | our kernels, µs |"
    )
    print("|---" * 8 + "|")
    for kind, rows in sizes:
        logits = torch.randn(rows, vocab, device=device) * SPREADS[kind]
        for name, fields in CASES.items():
            if "logprobs" in fields:
                continue
            read, ours, theirs, kernels = measure(sampler, logits, {"temperature": 0.8, **fields})
            figures = (
                f"{read:.3f} | {ours:.3f} | {theirs:.3f} | {theirs / ours:.1f} | {kernels:.0f}"
            )
            print(f"| {kind} | {rows} | {name} | {figures} |", flush=True)
            is_slow = theirs / ours < TIMES_THE_PEER or kernels > MOST_MICROSECONDS
            if is_filtered(fields) and is_slow and not arguments.tiny:
                missed.append(f"{name} on {rows} {kind} rows")
    if missed:
        sys.exit(f"Under {TIMES_THE_PEER} times the peer, or over {MOST_MICROSECONDS} µs: {missed}")


if __name__ == "__main__":
    main()
