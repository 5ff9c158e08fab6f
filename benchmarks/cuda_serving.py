"""Whole requests on one GPU, through the real driver to a shard in its own process, with no Ray.

The model has Llama-3.1-8B's shapes and random weights. Each workload runs with one step in flight,
where the GPU waits for the host, and with two. It exits with 1 if the GPU still waits with two.
"""

import argparse
import itertools
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

from samplepool.cluster.messages import Admit
from samplepool.sampling import SamplingParams, SamplingRequest
from samplepool.workers.messages import ShardSpec

sys.path.append(str(Path(__file__).parent.parent / "tests" / "support"))
from random_llama import LLAMA_8B, TINY_SIZES, random_llama
from shard_processes import ShardProcesses

LEAST_BUSY = 0.97
PROMPT = 448
OUTPUT = 128
ROW_IDS = itertools.count()


def load(config, spec, rank, collective, stage):
    from samplepool.workers.cuda.shard import start
    from samplepool.workers.cuda.target import find_target
    from samplepool.workers.models.split import Split

    model, source = random_llama(config, Split())
    target = find_target(spec.dtype)
    return start(spec, stage, target=target, peers=None, model=model, source=source)


def run(driver, rows, prompt, output, vocab):
    """Prompt tokens a second; and for a full decode step, its seconds in all and on the GPU."""
    prompts = np.random.default_rng(0).integers(vocab, size=(rows, prompt)).tolist()
    commands = []
    for seed, ids in enumerate(prompts):
        request = SamplingRequest(SamplingParams(seed=seed, top_k=50, top_p=0.9), ids)
        commands.append(Admit(next(ROW_IDS), request, output, frozenset()))
    started = last = time.perf_counter()
    prefill_seconds = None
    steps = []
    while True:
        report = driver.step(commands)
        commands = []
        now = time.perf_counter()
        if len(report.progress) == rows and prefill_seconds is None:
            prefill_seconds = now - started
        elif len(report.progress) == rows:
            steps.append((now - last, report.seconds["forward"] + report.seconds["sample"]))
        last = now
        if not report.busy:
            return rows * prompt / prefill_seconds, *map(statistics.mean, zip(*steps, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="rehearse, and judge nothing")
    tiny = parser.parse_args().tiny
    sizes, prompt, output = ((2,), 3, 3) if tiny else ((1, 32, 256), PROMPT, OUTPUT)
    config = LLAMA_8B | (TINY_SIZES if tiny else {})
    spec = ShardSpec(
        model="",
        folder="",
        device="cuda",
        max_model_len=4096,
        max_num_seqs=sizes[-1],
        max_num_batched_tokens=16 if tiny else 4096,
    )
    started = time.perf_counter()
    with ShardProcesses(spec, partial(load, config)) as shards:
        [info] = shards.infos
        print(
            f"{info.device_kind} started in {time.perf_counter() - started:.0f} s", *info.warnings
        )
        print("| rows | steps in flight | prompt tokens a second | ms a step | GPU busy |")
        print("|---" * 5 + "|")
        driver = shards.driver()
        shares = []
        for rows, in_flight in itertools.product(sizes, (1, 2)):
            driver._max_steps_in_flight = in_flight
            prefill, seconds, on_gpu = run(driver, rows, prompt, output, config["vocab_size"])
            figures = f"{prefill:,.0f} | {1000 * seconds:.2f} | {on_gpu / seconds:.3f}"
            print(f"| {rows} | {in_flight} | {figures} |", flush=True)
            shares.append(on_gpu / seconds)
    if not tiny and min(shares[1::2]) < LEAST_BUSY:
        sys.exit(f"With two steps in flight, the GPU should be busy {LEAST_BUSY} of the time.")


if __name__ == "__main__":
    main()
