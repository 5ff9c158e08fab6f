"""Stream requests as they would arrive at a server, and report under vLLM's benchmark's names."""

import asyncio
import math
import random
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from samplepool.cluster.bench.workloads import Workload
from samplepool.cluster.errors import PoolError


class Chunk(NamedTuple):
    tokens: int
    is_output: bool = True  # Otherwise it only counts tokens that have come before.


Stream = Callable[[list[int], dict[str, Any]], AsyncIterator[Chunk]]  # Raises PoolError.


@dataclass
class Trace:
    sent: float
    arrivals: list[float] = field(default_factory=list)
    tokens: int = 0
    error: str | None = None


async def measure(
    stream: Stream, workload: Workload, vocab_size: int, rate: float, concurrency: int | None
) -> dict[str, Any]:
    """Arrivals are a Poisson process. A request's clock starts once `concurrency` lets it go."""
    turns, rng = asyncio.Semaphore(concurrency or workload.num_prompts), random.Random(0)
    # A server outlives a benchmark, and would have the last one's prompts in its cache.
    first_run, fields = random.SystemRandom().getrandbits(64), workload.fields()
    one = Workload(1, workload.input_len, workload.output_len)
    async for _ in stream(one.prompts(vocab_size, first_run)[0], fields[0]):
        pass  # It warms up, and a mistake shows before there are a thousand of it.

    async def send(prompt: list[int], own: dict[str, Any], delay: float) -> Trace:
        await asyncio.sleep(started + delay - time.perf_counter())
        async with turns:
            return await _follow(stream(prompt, own))

    prompts, sends, delay = workload.prompts(vocab_size, first_run + 1), [], 0.0
    for prompt, own in zip(prompts, fields, strict=True):
        sends.append(send(prompt, own, delay))
        delay += rng.expovariate(rate) if math.isfinite(rate) else 0
    started = time.perf_counter()
    traces = await asyncio.gather(*sends)
    return summarize(traces, workload.input_len, time.perf_counter() - started)


async def _follow(chunks: AsyncIterator[Chunk]) -> Trace:
    trace = Trace(time.perf_counter())
    try:
        async for chunk in chunks:
            trace.tokens += chunk.tokens
            trace.arrivals += [time.perf_counter()] * chunk.is_output
    except PoolError as error:
        trace.error = str(error)
    if not (trace.arrivals or trace.error):
        trace.error = "the stream had no output"
    return trace


def summarize(traces: Sequence[Trace], input_len: int, seconds: float) -> dict[str, Any]:
    done = [trace for trace in traces if not trace.error]
    read, written = len(done) * input_len, sum(trace.tokens for trace in done)
    samples = {
        "ttft": [x.arrivals[0] - x.sent for x in done],
        "tpot": [(x.arrivals[-1] - x.arrivals[0]) / (x.tokens - 1) for x in done if x.tokens > 1],
        "itl": [later - earlier for x in done for earlier, later in pairwise(x.arrivals)],
        "e2el": [x.arrivals[-1] - x.sent for x in done],
    }
    figures: dict[str, Any] = {
        "completed": len(done),
        "failed": len(traces) - len(done),
        "total_input_tokens": read,
        "total_output_tokens": written,
        "duration": seconds,
        "request_throughput": len(done) / seconds,
        "output_throughput": written / seconds,
        "total_token_throughput": (read + written) / seconds,
    }
    for name, values in samples.items():
        found = [np.mean(values), *np.percentile(values, [50, 99])] if values else [None] * 3
        for statistic, value in zip(("mean", "median", "p99"), found, strict=True):
            figures[f"{statistic}_{name}_ms"] = None if value is None else 1000 * float(value)
    return {**figures, "first_error": next((x.error for x in traces if x.error), None)}
