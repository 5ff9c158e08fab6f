"""How near a Pool's steps come to what this machine's memory and arithmetic can do.

Its arguments are the arithmetics to try. The variable MODEL chooses the model, a Llama.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
from engines import ARITHMETICS, CORES, MODEL, RUNS, VOCAB
from llvmlite import ir
from numba.core import cgutils

from samplepool import Pool, SamplingParams
from samplepool.sampling.cpu.jit import kernel
from samplepool.sampling.cpu.memory import data, load
from samplepool.sampling.cpu.simd import FLOATS, LANES, emit_fma, primitive, splat, sum_lanes
from samplepool.workers.cpu.arena import Arena
from samplepool.workers.cpu.kernels.matrices.bfloat16 import emit_pair_products
from samplepool.workers.cpu.kernels.matrices.byte_products import emit_byte_products
from samplepool.workers.cpu.kernels.matrices.features import AVX512, AVX512_BF16
from samplepool.workers.weights.checkpoint import locate_weights

STREAMS = 1, 2, 4, 12  # The best number depends on the CPU.
CHAINS = 16 if AVX512 else 6  # As many sums as stay in registers.
ROUNDS = 10_000_000
STEPS = 24
PROMPT = 512


@kernel
def read(words):
    """Adds up [streams, length], with all the streams side by side."""
    total = splat(np.float32(0))
    for at in range(0, words.shape[1] - LANES, LANES):
        for stream in range(len(words)):
            total += load(data(words[stream]) + at)
    return sum_lanes(total)


def emit_integer_products(builder, first, second, sums):
    words = ir.VectorType(ir.IntType(32), LANES)
    operands = (builder.bitcast(vector, words) for vector in (sums, first, second, second))
    return builder.bitcast(emit_byte_products(builder, *operands), sums.type)


def multiply_add_with(emit_products):
    """A function that keeps the CPU's multipliers busy with independent chains of such products."""

    @primitive
    def chains(*kinds):
        def emit(_, builder, x):
            starts = (builder.fadd(x, x.type([at] * LANES)) for at in range(CHAINS))
            sums = [cgutils.alloca_once_value(builder, start) for start in starts]
            with cgutils.for_range(builder, ir.IntType(64)(ROUNDS)):
                for own in sums:
                    so_far = builder.load(own)
                    builder.store(emit_products(builder, so_far, x, so_far), own)
            for own in sums:
                x = builder.fadd(x, builder.load(own))
            return x

        return FLOATS, emit

    return numba.njit(nogil=True)(lambda x: sum_lanes(chains(splat(x))))


def instruction_of(options):
    """What such a pool multiplies with, and how many products that makes in each lane."""
    if "quantization" in options:
        return emit_integer_products, 4
    if "compute_dtype" in options and AVX512_BF16:
        return emit_pair_products, 2
    return emit_fma, 1


def best_seconds(function, arguments):
    times = []
    with ThreadPoolExecutor(CORES) as threads:
        for _ in range(5):
            started = time.perf_counter()
            list(threads.map(function, arguments))
            times.append(time.perf_counter() - started)
    return min(times)


def bandwidth(memory):
    def in_streams(count):
        length = (len(memory) // CORES // count // LANES - 1 | 1) * LANES
        return memory[: CORES * count * length].reshape(CORES, count, length)

    return max(own.nbytes / best_seconds(read, own) for own in map(in_streams, STREAMS))


def run(pool, prompt_length, max_tokens):
    ids = np.random.default_rng().integers(VOCAB, size=prompt_length).tolist()
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
    return pool.generate({"prompt_token_ids": ids}, params)[0].metrics


def prefill_operations():
    config = json.loads(Path(locate_weights(MODEL, None), "config.json").read_text())
    width = config["hidden_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    for_token = width * (2 * width + 2 * keys + 3 * config["intermediate_size"] + PROMPT)
    return 2 * PROMPT * config["num_hidden_layers"] * for_token


def measure(pool, memory, multiply_add, products):
    """Bytes a second that the pool and the machine read, and then the same for operations."""
    decode = run(pool, 8, STEPS + 1)
    peak_operations = CORES * ROUNDS * CHAINS * LANES * products * 2
    return (
        memory.nbytes * STEPS / (decode.latency - decode.time_to_first_token),
        bandwidth(memory),
        prefill_operations() / run(pool, PROMPT, 1).time_to_first_token,
        peak_operations / best_seconds(multiply_add, [np.float32(0)] * CORES),
    )


def main():
    print("| Setting | One row reads, GB/s | Of | Share | A prefill does, GOP/s | Of | Share |")
    print("|---" * 7 + "|")
    for name in sys.argv[1:] or ["float32"]:
        emit_products, products = instruction_of(ARITHMETICS[name])
        multiply_add = multiply_add_with(emit_products)
        with Pool(MODEL, **ARITHMETICS[name]) as pool:
            arena = Arena()  # It has huge pages, as the weights do.
            memory = arena.allocate(pool.status().shards[0].weight_bytes // 4 * 4).view(np.float32)
            memory[:] = 1
            runs = [measure(pool, memory, multiply_add, products) for _ in range(RUNS)]
        reads, can_read, does, can_do = np.median(runs, 0) / 1e9
        print(f"| {name} | {reads:.1f} | {can_read:.1f} | {reads / can_read:.0%} ", end="")
        print(f"| {does:.0f} | {can_do:.0f} | {does / can_do:.0%} |", flush=True)


if __name__ == "__main__":
    main()
