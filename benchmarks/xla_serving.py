"""What top-p costs beside top-k when serving on JAX, and how long a pool takes to start.

Timing noise can exceed that cost, so top-k alone runs twice to show the noise, and the sampler is
also timed by itself.
"""

import argparse
import os
import tempfile
import time
from dataclasses import replace

import numpy as np
from engines import MAX_MODEL_LEN, MODEL, RUNS, VOCAB

from samplepool import Pool, SamplingParams
from samplepool.cluster.bench.workloads import WORKLOADS

CASES = {
    "top-k 8": {"top_k": 8},
    "top-k 8, top-p 0.5": {"top_k": 8, "top_p": 0.5},
    "top-k 8, again": {"top_k": 8},
    "greedy": {"temperature": 0},
}


def open_pool(options):
    return Pool(
        MODEL,
        backend="jax",
        device=options.device,
        max_model_len=MAX_MODEL_LEN,
        max_num_seqs=32,
        kv_cache_tokens=8192,
        enable_prefix_caching=False,
        check_recompilation=True,
    )


def measure(pool, work, run):
    prompts = [{"prompt_token_ids": ids} for ids in work.prompts(VOCAB, run)]
    params = [SamplingParams(**fields) for fields in work.fields()]
    started = time.perf_counter()
    tokens = sum(len(result.outputs[0].token_ids) for result in pool.generate(prompts, params))
    assert tokens == work.num_prompts * work.output_len
    return tokens / (time.perf_counter() - started)


def timed_start(options):
    started = time.perf_counter()
    return open_pool(options), time.perf_counter() - started


def sampler_times(rows):
    """Milliseconds with top-k alone and with top-p, on a larger vocabulary than the model's."""
    import jax.numpy as jnp  # Only now, since it would take the pool's chips.
    from sampler_cases import INPUTS, compare, random_history
    from xla_sampler import our_step

    logits, history = jnp.asarray(INPUTS["normal"](rows).numpy()), random_history(rows)
    steps = [our_step(CASES[name], *history) for name in ("top-k 8", "top-k 8, top-p 0.5")]
    return np.median([compare(steps, lambda: logits) for _ in range(RUNS)], axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--runs", type=int, default=RUNS)
    options = parser.parse_args()
    works = [replace(WORKLOADS["mixed-32"], sampling=fields) for fields in CASES.values()]
    with tempfile.TemporaryDirectory() as os.environ["SAMPLEPOOL_CACHE_DIR"]:
        pool, cold = timed_start(options)
        pool.close()
        pool, warm = timed_start(options)
        with pool:
            measure(pool, works[0], 0)
            speeds = np.zeros((options.runs, len(works)))
            for run, own in enumerate(speeds):
                for at in np.roll(range(len(works)), run):  # No case always follows another.
                    own[at] = measure(pool, works[at], run)
    print(f"A start takes {cold:.0f} s, and {warm:.0f} s with its graphs on disk.")
    print("| Case | Tokens a second | Over top-k 8 | Standard error |\n" + "|---" * 4 + "|")
    for name, own in zip(CASES, speeds.T, strict=True):
        ratios = own / speeds[:, 0]
        error = ratios.std(ddof=1) / len(ratios) ** 0.5
        print(f"| {name} | {np.median(own):.1f} | {ratios.mean():.3f} | {error:.3f} |")
    without, with_top_p = sampler_times(works[0].num_prompts)
    step = 1000 * works[0].num_prompts / np.median(speeds[:, 0])
    print(f"The sampler takes {without:.2f} ms, and {with_top_p:.2f} ms with top-p.")
    print(f"That adds {(with_top_p - without) / step:.2%} to a step of {step:.0f} ms.")


if __name__ == "__main__":
    main()
