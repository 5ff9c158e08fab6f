"""A shard's peak memory in each arithmetic, from its start until its KV cache is full.

The variable MODEL chooses the model, which has to be a Llama. The exit status is 1 if a peak is
over the target.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

from engines import ARITHMETICS, MODEL

from samplepool import Pool, SamplingParams
from samplepool.testing import make_tiny_model
from samplepool.workers.weights.checkpoint import locate_weights

ROWS = 4
LENGTH = 256
TARGET = 1.15
MIB = 1 << 20


def peak_and_weights(model, options):
    """In bytes."""
    limits = {"max_model_len": LENGTH, "kv_cache_tokens": ROWS * LENGTH}
    prompts = [{"prompt_token_ids": [3 + row] * (LENGTH - 2)} for row in range(ROWS)]
    with Pool(model, **limits, **options) as pool:
        pool.generate(prompts, SamplingParams(max_tokens=2, ignore_eos=True))
        [shard] = pool.status().shards
        status = Path(f"/proc/{shard.pid}/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1]), shard.weight_bytes


def cache_bytes(options):
    config = json.loads(Path(locate_weights(MODEL, None), "config.json").read_text())
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    values = 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * head_dim
    return ROWS * LENGTH * values * (2 if "kv_cache_dtype" in options else 4)


def main():
    with tempfile.TemporaryDirectory() as folder:
        empty, _ = peak_and_weights(make_tiny_model(folder), {})
    print(f"With a tiny model, Ray, Python and the kernels take {empty / MIB:.0f} MiB.")
    print("| Setting | Weights, MiB | KV cache, MiB | Peak less that, MiB | Ratio |")
    print("|---" * 5 + "|")
    ratios = []
    for name, options in ARITHMETICS.items():
        peak, weights = peak_and_weights(MODEL, options)
        sizes = weights, cache_bytes(options), peak - empty
        ratios.append(sizes[2] / (sizes[0] + sizes[1]))
        cells = name, *(f"{size / MIB:.0f}" for size in sizes), f"{ratios[-1]:.2f}"
        print("|", " | ".join(cells), "|", flush=True)
    return max(ratios) > TARGET


if __name__ == "__main__":
    sys.exit(main())
