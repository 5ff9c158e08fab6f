"""What top-p costs beside top-k when serving on JAX, and how long a pool takes to start.

Timing noise can exceed that cost. So the table also has the seconds that the shard spent sampling,
and a second run of top-k alone, which shows the noise.
"""

import argparse
import os
import statistics
import tempfile
import time
from dataclasses import replace
from urllib.request import ProxyHandler, build_opener

from engines import MAX_MODEL_LEN, MODEL, RUNS, VOCAB
from prometheus_client.parser import text_string_to_metric_families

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
        metrics_port=0,
    )


def measure(pool, work, run):
    prompts = [{"prompt_token_ids": ids} for ids in work.prompts(VOCAB, run)]
    params = [SamplingParams(**fields) for fields in work.fields()]
    started = time.perf_counter()
    tokens = sum(len(result.outputs[0].token_ids) for result in pool.generate(prompts, params))
    assert tokens == work.num_prompts * work.output_len
    return tokens / (time.perf_counter() - started)
