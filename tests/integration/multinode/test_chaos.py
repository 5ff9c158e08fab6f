"""Seeded kills under load. SAMPLEPOOL_CHAOS=long runs 1,000 requests and 20 kills."""

import gc
import os
import random

import psutil
import pytest
from processes import alive, reserved, wait_until

from samplepool import Pool, SamplingParams
from samplepool.testing import freeze_shard, kill_driver, kill_shard

REQUESTS, KILLS = (1000, 20) if os.environ.get("SAMPLEPOOL_CHAOS") == "long" else (200, 4)
STYLES = [
    {"n": 2, "top_p": 0.9},
    {"frequency_penalty": 1, "stop": ["ab", "Z"]},
    {"structured_outputs": {"regex": "[a-z ]{50}"}},
    {"prompt_logprobs": 0, "temperature": 0},
]


def digests(pool, seed):
    """Lazily, so that the results do not pile up in memory."""
    rng = random.Random(seed)
    prompts = [f"{'stem ' * rng.randrange(20)}{number}" for number in range(REQUESTS)]
    params = [
        SamplingParams(
            seed=number, max_tokens=rng.randrange(1, 80), logprobs=0, **rng.choice(STYLES)
        )
        for number in range(REQUESTS)
    ]
    for result in pool.generate_iter(prompts, params):
        assert result.error is None
        yield hash(repr((result.outputs, result.prompt_logprobs)))


@pytest.mark.timeout(1800)
def test_nothing_is_lost_changed_or_left_behind(cluster, model):
    rng, segments, process = random.Random(0), set(os.listdir("/dev/shm")), psutil.Process()
    options = {"data_parallel_size": 2, "tensor_parallel_size": 2, "heartbeat_timeout": 4}
    with Pool(model, max_num_seqs=4, kv_cache_tokens=512, max_model_len=256, **options) as pool:
        expected, found, memory, pids = list(digests(pool, 1)), [], [], set()

        def kill_node(pool, number):
            cluster.kill_node(pool.status().replicas[number].shards[0].node_id)
            cluster.add_node()

        faults = [kill_shard, kill_driver, kill_node, freeze_shard] * (KILLS // 4)
        rng.shuffle(faults)
        for digest in digests(pool, 1):
            found.append(digest)
            if len(found) % (REQUESTS // KILLS) == 1:
                serving = wait_until(lambda: [x for x in pool.status().replicas if x.shards])
                victim = rng.choice([x for x in serving if x.running] or serving)
                pids |= {victim.driver_pid, *(shard.pid for shard in victim.shards)}
                faults.pop()(pool, victim.number)
                wait_until(lambda x=victim: pool.status().replicas[x.number].restarts > x.restarts)
                gc.collect()
                memory.append(process.memory_info().rss)
        assert (found, faults) == (expected, [])
        wait_until(lambda: pool.status().kv_blocks_in_use == 0)
        print(f"memory at each kill, MiB: {[size >> 20 for size in memory]}")
        assert memory[-1] - memory[0] < 30 << 20
    wait_until(lambda: reserved() == (0, 0) and not any(map(alive, pids)))
    assert set(os.listdir("/dev/shm")) <= segments
