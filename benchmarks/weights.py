"""Weight updates, adapters and `verify`, each beside what it is held to in the same run.

It exits with 1 if a target is missed. It needs torch, transformers and PEFT.
"""

import argparse
import hashlib
import itertools
import statistics
import sys
import threading
import time
from pathlib import Path

import psutil
import torch
import transformers

from samplepool import Pool, SamplingParams

sys.path.append(str(Path(__file__).parent.parent / "tests" / "support"))
from trainers import trained_adapter

PROMPT = {"prompt_token_ids": list(range(100, 108))}
GIB = 2**30
MISSES = []


def report(name, figure, target, holds):
    print(f"| {name} | {figure} | {target} | {'yes' if holds else 'NO'} |", flush=True)
    if not holds:
        MISSES.append(name)


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def copy_and_hash(tensors):
    """Tied matrices count once."""
    for tensor in {tensor.data_ptr(): tensor for tensor in tensors.values()}.values():
        hashlib.sha256(tensor.view(torch.uint8).numpy().copy())


def train(tensors, names):
    """The pool skips a tensor that has not changed, so every one gets another value."""
    for tensor in {tensors[name].data_ptr(): tensors[name] for name in names}.values():
        tensor.view(torch.int16).view(-1)[0] += 1


def update_to_first_token(pool, tensors, names):
    train(tensors, names)

    def work():
        pool.update_weights({name: tensors[name] for name in names})
        pool.generate(PROMPT, SamplingParams(max_tokens=1))

    return seconds(work)


def longest_silence(pool, tensors):
    """The longest gap between the tokens of short requests, while an update goes on."""
    train(tensors, tensors)
    update = threading.Thread(target=pool.update_weights, args=[tensors])
    moments = [time.perf_counter()]
    update.start()
    while update.is_alive():
        chunks = pool.stream(PROMPT, SamplingParams(max_tokens=4, ignore_eos=True))
        moments += [time.perf_counter() for _ in chunks]
    return max(later - earlier for earlier, later in itertools.pairwise(moments))


def memory_in_use(pool):
    """Of this process and the shards. The spool is a file, which the system can write out."""
    pids = [None, *(shard.pid for shard in pool.status().shards)]
    return sum(psutil.Process(pid).memory_info().rss for pid in pids)


def peak_memory(pool, work):
    worker = threading.Thread(target=work)
    worker.start()
    peak = 0
    while worker.is_alive():
        peak = max(peak, memory_in_use(pool))
        time.sleep(0.02)
    return peak


def measure_updates(name, updates):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    tensors = {key: tensor.detach().clone() for key, tensor in model.named_parameters()}
    del model
    size = sum(tensor.nbytes for tensor in tensors.values())
    few = [key for key in tensors if "down_proj" in key][: max(len(tensors) // 100, 1)]
    with Pool(name, max_model_len=1024) as pool:
        first_few = update_to_first_token(pool, tensors, few)
        rounds = [
            (seconds(lambda: copy_and_hash(tensors)), update_to_first_token(pool, tensors, tensors))
            for _ in range(5)
        ]
        floor, whole = map(statistics.median, zip(*rounds, strict=True))
        figure = f"{whole:.2f} s, {whole / floor:.2f} of a copy and a hash ({floor:.2f} s)"
        report("Whole update, to the first token", figure, "3", whole <= 3 * floor)
        pause = statistics.median(longest_silence(pool, tensors) for _ in range(3))
        figure = f"{pause:.2f} s, {pause / whole:.2f} of the update"
        report("Longest gap between tokens meanwhile", figure, "0.2", pause < whole / 5)
        part = statistics.median(update_to_first_token(pool, tensors, few) for _ in range(5))
        figure = f"{part:.2f} s, {part / whole:.3f} of a whole one; {first_few:.2f} s as a first"
        report(f"{len(few)} of {len(tensors)} tensors", figure, "0.1", part < whole / 10)

        before = memory_in_use(pool)
        extra = peak_memory(pool, lambda: update_to_first_token(pool, tensors, tensors)) - before
        figure = f"{extra / GIB:.2f} GiB, {extra / size:.2f} of the weights"
        report("More memory during an update", figure, "1", extra <= size)
        for _ in range(updates):
            update_to_first_token(pool, tensors, tensors)
        growth = memory_in_use(pool) - before
        figure = f"{growth / 2**20:.0f} MiB, {growth / size:.3f} of the weights"
        report(f"Growth over {updates} updates", figure, "0", growth < size / 20)

        awake = memory_in_use(pool)
        asleep = seconds(pool.sleep)
        freed = (awake - memory_in_use(pool)) / GIB
        print(f"| Sleep | frees {freed:.2f} GiB in {asleep:.2f} s; ", end="")
        print(f"wakes in {seconds(pool.wake_up):.2f} s | | |")


def measure_adapters(name):
    prompts = [{"prompt_token_ids": list(range(row, row + 64))} for row in range(100, 132)]
    plain = SamplingParams(seed=0, max_tokens=64, ignore_eos=True)
    mixed = [plain.model_copy(update={"lora": str(row % 4)}) for row in range(32)]
    options = {"max_model_len": 1024, "enable_prefix_caching": False}
    with Pool(name, **options) as base, Pool(name, max_loras=4, **options) as pool:
        for seed in range(4):
            pool.load_lora(str(seed), trained_adapter(name, seed, r=16))
        ratio = statistics.median(
            seconds(lambda: base.generate(prompts, plain))
            / seconds(lambda: pool.generate(prompts, mixed))
            for _ in range(5)
        )
    figure = f"{ratio:.2f} of the model's own throughput"
    report("Four adapters of rank 16 over 32 rows", figure, "0.85", ratio >= 0.85)


def measure_verify(name):
    params = SamplingParams(seed=0, max_tokens=512, ignore_eos=True)
    with Pool(name, max_model_len=1024, enable_prefix_caching=False) as pool:
        results = []
        as_long = {"prompt_token_ids": list(range(100, 620))}
        rounds = [
            (
                seconds(lambda: results.extend(pool.generate(PROMPT, params))),
                seconds(lambda: pool.verify(results[-1])),
                seconds(lambda: pool.generate(as_long, SamplingParams(max_tokens=0))),
            )
            for _ in range(3)
        ]
        assert pool.verify(results[0])[0].checked_tokens == 512
    drawn, checked, prefill = map(statistics.median, zip(*rounds, strict=True))
    figure = f"{checked:.2f} s, {checked / drawn:.2f} of drawing them"
    figure += f"; {checked / prefill:.2f} of scoring as long a prompt"
    report("Verifying 512 tokens", figure, "0.1", checked <= drawn / 10)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["updates", "adapters", "verify"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--updates", type=int, default=100)
    arguments = parser.parse_args()
    print("| Work | Measured | Target | Met |\n|---|---|---|---|")
    if "updates" in arguments.parts:
        measure_updates(arguments.model, arguments.updates)
    if "adapters" in arguments.parts:
        measure_adapters(arguments.model)
    if "verify" in arguments.parts:
        measure_verify(arguments.model)
    sys.exit(bool(MISSES))


if __name__ == "__main__":
    main()
