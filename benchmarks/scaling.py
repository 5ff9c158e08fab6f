"""Time and memory at ten times the requests, and at ten times the context."""

import time

import psutil
from engines import MODEL, VOCAB

from samplepool import Pool, SamplingParams
from samplepool.cluster.bench.workloads import Workload

PAIRS = {
    "requests": (Workload(256, 16, 16), Workload(2560, 16, 16)),
    "context": (Workload(2, 736, 64), Workload(2, 7936, 64)),
}


def peak_bytes(pids):
    def peak(pid):
        with open(f"/proc/{pid}/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) << 10

    return sum(map(peak, pids))


def operations(work):
    """SmolLM2's multiplications and additions. Attention's share grows with the context."""
    length = work.input_len + work.output_len - 1
    layers, head, attention = 106_168_320 * length, 28_311_552 * work.output_len, 17_280 * length**2
    return 2 * work.num_prompts * (layers + head + attention)


def measure(work):
    """In a pool of its own, since a peak never falls. Memory is what the job adds to it."""
    with Pool(MODEL, enable_prefix_caching=False) as pool:
        status = pool.status()
        pids = [psutil.Process().pid, status.driver_pid, status.shards[0].pid]
        for pid in pids:
            with open(f"/proc/{pid}/clear_refs", "w") as control:
                control.write("5")  # Starts the peak again from the present size.
        prompts = ({"prompt_token_ids": ids} for ids in work.prompts(VOCAB, 0))
        params = (SamplingParams(**fields) for fields in work.fields())
        before, started = peak_bytes(pids), time.perf_counter()
        tokens = sum(len(x.outputs[0].token_ids) for x in pool.generate_iter(prompts, params))
        assert tokens == work.num_prompts * work.output_len
        return time.perf_counter() - started, (peak_bytes(pids) - before) / 2**20


def main():
    print("| Ten times the | Jobs | Seconds | Added MiB | Times the arithmetic, time and memory |")
    print("|---" * 5 + "|")
    for name, (small, large) in PAIRS.items():
        (short, little), (long, much) = measure(small), measure(large)
        jobs = ", ".join(
            f"{x.num_prompts} x {x.input_len} / {x.output_len}" for x in (small, large)
        )
        growth = operations(large) / operations(small), long / short, much / little
        cells = f"{short:.1f}, {long:.1f} | {little:.0f}, {much:.0f}"
        print(
            f"| {name} | {jobs} | {cells} | {', '.join(f'{x:.1f}' for x in growth)} |", flush=True
        )


if __name__ == "__main__":
    main()
