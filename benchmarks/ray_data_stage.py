"""The Ray Data stage against `Pool.generate` on one pool, and its memory at ten times the rows."""

import os
import statistics
import tempfile
import threading
import time

import numpy as np
import psutil
import ray

from samplepool import Pool, SamplingParams
from samplepool.ray_data import generate
from samplepool.testing import make_tiny_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = 512
RUNS = int(os.environ.get("RUNS", "3"))
PARAMS = SamplingParams(max_tokens=32, ignore_eos=True)


def run_stage(dataset, pool, params):
    """Returns the seconds until the pool had its first row, and those in all."""
    started = time.perf_counter()
    began = []

    def watch():
        while not pool.status().running:
            time.sleep(0.05)
        began.append(time.perf_counter() - started)

    threading.Thread(target=watch).start()
    for batch in generate(dataset, pool, params=params).iter_batches(batch_format="pyarrow"):
        assert batch["error"].null_count == len(batch)
    return began[0], time.perf_counter() - started


def speed():
    prompts = np.random.default_rng(0).integers(1000, 40_000, (ROWS, 16)).tolist()
    with Pool(MODEL, max_num_seqs=64, enable_prefix_caching=False) as pool:
        dataset = ray.data.from_items([{"prompt": prompt} for prompt in prompts])
        pool.generate("Warm up")
        runs = []
        for _ in range(RUNS):
            started = time.perf_counter()
            pool.generate([{"prompt_token_ids": prompt} for prompt in prompts], PARAMS)
            runs.append((time.perf_counter() - started, *run_stage(dataset, pool, PARAMS)))
    plain, start, whole = map(statistics.median, zip(*runs, strict=True))
    print(
        f"generate takes {plain:.1f} s, and the stage {whole:.1f} s, of which {start:.1f} to start"
    )
    print(f"Its share of that speed: {plain / whole:.2f}, or {plain / (whole - start):.2f} running")


def peak_memory(pool, rows):
    """In MiB, of the pool's process and of the stage's actor, while it runs."""
    peaks = [0, 0]
    has_ended = threading.Event()

    def watch():
        own = psutil.Process()
        while not has_ended.wait(0.5):
            titles = psutil.process_iter(["cmdline", "memory_info"])
            stages = [
                x.info["memory_info"] for x in titles if "SamplingStage" in str(x.info["cmdline"])
            ]
            for index, memory in [(0, own.memory_info()), *((1, one) for one in stages)]:
                peaks[index] = max(peaks[index], (memory.rss - memory.shared) >> 20)

    threading.Thread(target=watch).start()
    dataset = ray.data.range(rows, override_num_blocks=rows // 1000)
    dataset = dataset.map(lambda row: {"prompt": f"Row {row['id']}"})
    try:
        run_stage(dataset, pool, SamplingParams(max_tokens=1))
    finally:
        has_ended.set()
    return peaks


def memory():
    with tempfile.TemporaryDirectory() as folder, Pool(make_tiny_model(folder)) as pool:
        for rows in (5_000, 50_000):
            own, stage = peak_memory(pool, rows)
            print(f"{rows} rows: {own} MiB in the pool's process, and {stage} in the stage's actor")


if __name__ == "__main__":
    speed()
    memory()
