"""The pause in a stream whose worker is lost while a second replica is healthy."""

import statistics
import time
from itertools import pairwise

from samplepool import Pool, SamplingParams
from samplepool.testing import LocalCluster, kill_driver, kill_shard

MODEL, PROMPT, BEFORE, RUNS = "HuggingFaceTB/SmolLM2-135M-Instruct", 200, 20, 5


def longest_pause(pool, fault):
    """And the seconds that an undisturbed prefill of the same length takes."""
    while any(replica.state != "healthy" for replica in pool.status().replicas):
        time.sleep(0.1)
    [result] = pool.generate(
        {"prompt_token_ids": [9] * (PROMPT + BEFORE)}, SamplingParams(max_tokens=1)
    )
    arrivals, params = [], SamplingParams(max_tokens=BEFORE + 20, ignore_eos=True)
    for _ in pool.stream({"prompt_token_ids": [9] * PROMPT}, params):
        arrivals.append(time.perf_counter())
        if len(arrivals) == BEFORE:
            [victim] = [replica for replica in pool.status().replicas if replica.running]
            fault(victim)
    pause = max(later - earlier for earlier, later in pairwise(arrivals))
    return pause, result.metrics.time_to_first_token


def main():
    with (
        LocalCluster(nodes=3, cpus_per_node=2) as cluster,
        Pool(MODEL, data_parallel_size=2, enable_prefix_caching=False) as pool,
    ):
        faults = {
            "a shard": lambda victim: kill_shard(pool, victim.number),
            "a driver": lambda victim: kill_driver(pool, victim.number),
            "a node": lambda victim: cluster.kill_node(victim.shards[0].node_id),
        }
        print("| Killed | Pause, median, s | Longest, s | Prefill alone, s |\n" + "|---" * 4 + "|")
        for name, fault in faults.items():
            runs = []
            for _ in range(RUNS):
                runs.append(longest_pause(pool, fault))
                if len(cluster.node_ids) < 3:
                    cluster.add_node()
            pauses, prefills = zip(*runs, strict=True)
            figures = statistics.median(pauses), max(pauses), statistics.median(prefills)
            print(f"| {name} | {' | '.join(f'{x:.2f}' for x in figures)} |", flush=True)


if __name__ == "__main__":
    main()
