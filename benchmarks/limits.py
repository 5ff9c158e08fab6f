"""How near a Pool's steps come to what this machine's memory and arithmetic can do."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from engines import CORES, MODEL, RUNS, VOCAB

from samplepool import Pool, SamplingParams
from samplepool.sampling.cpu.jit import kernel
from samplepool.sampling.cpu.memory import data, load
from samplepool.sampling.cpu.simd import LANES, fma, splat, sum_lanes

WEIGHTS, ATTENTION_FLOPS = 134_479_872, 4 * 576 * 30  # In matrix products; for each key.
STREAMS, ROUNDS, PROMPT, STEPS = 12, 20_000_000, 8, 24


@kernel
def read(words):
    """Adds up [streams, length], with all the streams side by side."""
    total = splat(np.float32(0))
    for at in range(0, words.shape[1] - LANES, LANES):
        for stream in range(len(words)):
            total += load(data(words[stream]) + at)
    return sum_lanes(total)


@kernel
def multiply_add(x):
    """Twelve chains that wait for nothing but themselves."""
    a, b, c, d = splat(x), splat(x) + 1, splat(x) + 2, splat(x) + 3
    e, f, g, h, i, j, k, m = a + 4, b + 4, c + 4, d + 4, a + 8, b + 8, c + 8, d + 8
    for _ in range(ROUNDS):
        a, b, c, d = fma(a, x, x), fma(b, x, x), fma(c, x, x), fma(d, x, x)
        e, f, g, h = fma(e, x, x), fma(f, x, x), fma(g, x, x), fma(h, x, x)
        i, j, k, m = fma(i, x, x), fma(j, x, x), fma(k, x, x), fma(m, x, x)
    return sum_lanes(a + b + c + d + e + f + g + h + i + j + k + m)


def best_seconds(threads, function, arguments):
    times = []
    for _ in range(8):
        started = time.perf_counter()
        list(threads.map(function, arguments))
        times.append(time.perf_counter() - started)
    return min(times)


def step_seconds(pool, rows):
    """The time between tokens, in the pool's own process, while all the rows decode."""
    prompts = np.random.default_rng().integers(VOCAB, size=(rows, PROMPT)).tolist()
    params = SamplingParams(temperature=0, max_tokens=STEPS + 1, ignore_eos=True)
    results = pool.generate([{"prompt_token_ids": ids} for ids in prompts], params)
    return (
        statistics.median(x.metrics.latency - x.metrics.time_to_first_token for x in results)
        / STEPS
    )


def main():
    with Pool(MODEL, max_num_batched_tokens=4096) as pool, ThreadPoolExecutor(CORES) as threads:
        stored = pool.status().shards[0].weight_bytes
        length = stored // 4 // CORES // STREAMS // LANES | 1
        memory = np.ones((CORES, STREAMS, length * LANES), np.float32)
        rounds = [
            (
                memory.nbytes / best_seconds(threads, read, memory),
                stored / step_seconds(pool, 1),
                CORES
                * ROUNDS
                * 12
                * 2
                * LANES
                / best_seconds(threads, multiply_add, [np.float32(0.5)] * CORES),
                256
                * (2 * WEIGHTS + ATTENTION_FLOPS * (PROMPT + STEPS / 2))
                / step_seconds(pool, 256),
            )
            for _ in range(RUNS + 1)
        ]
    can_read, reads, can_add, adds = (
        statistics.median(x[1:]) / 1e9 for x in zip(*rounds, strict=True)
    )
    print(f"1 row: {stored / 1e6:.0f} MB of weights in {stored / reads / 1e6:.2f} ms a step")
    print(f"  {reads:.1f} of {can_read:.1f} GB/s: {reads / can_read:.0%}")
    print(f"256 rows: {adds:.0f} of {can_add:.0f} GFLOP/s: {adds / can_add:.0%}")


if __name__ == "__main__":
    main()
