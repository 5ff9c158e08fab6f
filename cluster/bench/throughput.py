"""Hand a pool a whole workload at once, and time it."""

import statistics
import time
from typing import Any, NamedTuple

from samplepool.cluster import waiting
from samplepool.cluster.bench.workloads import Workload
from samplepool.cluster.client import PoolClient
from samplepool.cluster.errors import PoolError


class _TimedRun(NamedTuple):
    seconds: float  # It comes first, so that runs sort by it.
    output_tokens: int


def measure(pool: PoolClient, workload: Workload, runs: int) -> dict[str, Any]:
    """The median run, after one that warms up. Prefill is included."""
    timed = [_run(pool, workload, run) for run in range(runs + 1)][1:]
    seconds, output_tokens = statistics.median_low(timed)
    input_tokens = workload.num_prompts * workload.input_len
    return {
        "completed": workload.num_prompts,
        "total_input_tokens": input_tokens,
        "total_output_tokens": output_tokens,
        "duration": seconds,
        "request_throughput": workload.num_prompts / seconds,
        "output_throughput": output_tokens / seconds,
        "total_token_throughput": (input_tokens + output_tokens) / seconds,
        "output_throughput_by_run": [run.output_tokens / run.seconds for run in timed],
    }


def _run(pool: PoolClient, workload: Workload, run: int) -> _TimedRun:
    prompts = [{"prompt_token_ids": ids} for ids in workload.prompts(pool.info.vocab_size, run)]
    params = [pool.sampling_params(**fields) for fields in workload.fields()]
    started = time.perf_counter()
    requests = [pool.admit(prompt, own, None) for prompt, own in zip(prompts, params, strict=True)]
    results = waiting.run_all(pool, requests)
    seconds = time.perf_counter() - started
    for result in results:
        if result.error:
            raise PoolError(result.error.message)
    output_tokens = sum(len(output.token_ids) for result in results for output in result.outputs)
    return _TimedRun(seconds, output_tokens)
