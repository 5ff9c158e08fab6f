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

WEIGHTS = 134_479_872  # Those that take part in matrix products.
ATTENTION_FLOPS = 4 * 576 * 30  # For each key.
STREAMS = 12
CHAINS = 12  # In `multiply_add`.
ROUNDS = 20_000_000
PROMPT = 8
STEPS = 24
ROWS = 256  # In the batch that is bound by arithmetic.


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
    """Twelve independent chains, which keep the FMA units busy.

    They are twelve variables because a kernel would keep an array in memory, and not in registers.
    """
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
    decoding = [result.metrics.latency - result.metrics.time_to_first_token for result in results]
    return statistics.median(decoding) / STEPS


def measure(pool, threads, memory, stored):
    """Bytes a second that the machine and the pool read, and then the same for FLOP a second."""
    peak_flops = CORES * ROUNDS * CHAINS * 2 * LANES
    step_flops = ROWS * (2 * WEIGHTS + ATTENTION_FLOPS * (PROMPT + STEPS / 2))
    return (
        memory.nbytes / best_seconds(threads, read, memory),
        stored / step_seconds(pool, 1),
        peak_flops / best_seconds(threads, multiply_add, [np.float32(0.5)] * CORES),
        step_flops / step_seconds(pool, ROWS),
    )


def main():
    with Pool(MODEL, max_num_batched_tokens=4096) as pool, ThreadPoolExecutor(CORES) as threads:
        stored = pool.status().shards[0].weight_bytes
        length = stored // 4 // CORES // STREAMS // LANES | 1
        memory = np.ones((CORES, STREAMS, length * LANES), np.float32)
        measure(pool, threads, memory, stored)  # To warm up.
        runs = [measure(pool, threads, memory, stored) for _ in range(RUNS)]
    can_read, reads, can_add, adds = (
        statistics.median(rates) / 1e9 for rates in zip(*runs, strict=True)
    )
    print(f"1 row: {stored / 1e6:.0f} MB of weights in {stored / reads / 1e6:.2f} ms a step")
    print(f"  {reads:.1f} of {can_read:.1f} GB/s: {reads / can_read:.0%}")
    print(f"{ROWS} rows: {adds:.0f} of {can_add:.0f} GFLOP/s: {adds / can_add:.0%}")


if __name__ == "__main__":
    main()
