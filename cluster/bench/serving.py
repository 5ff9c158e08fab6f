"""Stream requests as they would arrive at a server, and report under vLLM's benchmark's names."""

import asyncio
import math
import random
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from samplepool.cluster.bench.workloads import Workload
from samplepool.cluster.errors import PoolError


class StreamEvent(NamedTuple):
    tokens: int  # To add to the stream's count.
    is_output: bool = True  # Otherwise it only counts tokens that have come before.


# Sends a prompt with these sampling fields. Raises PoolError.
Stream = Callable[[list[int], dict[str, Any]], AsyncIterator[StreamEvent]]


@dataclass(kw_only=True)
class RequestTrace:
    """What became of one request. Its times are by time.perf_counter()."""

    sent: float
    arrivals: list[float] = field(default_factory=list)  # When each piece of output came.
    tokens: int = 0
    error: str | None = None


async def measure(
    stream: Stream, workload: Workload, vocab_size: int, rate: float, concurrency: int | None
) -> dict[str, Any]:
    """Requests are sent as a Poisson process. One that waits for `concurrency` is not yet timed."""
    # A server outlives a benchmark, and would have the last one's prompts in its cache.
    first_run = random.SystemRandom().getrandbits(64)
    await _warm_up(stream, workload, vocab_size, first_run)
    slots = asyncio.Semaphore(concurrency or workload.num_prompts)

    async def send(prompt: list[int], fields: dict[str, Any], delay: float) -> RequestTrace:
        await asyncio.sleep(started + delay - time.perf_counter())
        async with slots:
            return await _trace(stream(prompt, fields))

    prompts = workload.prompts(vocab_size, first_run + 1)
    delays = _poisson_delays(len(prompts), rate)
    sends = [
        send(prompt, fields, delay)
        for prompt, fields, delay in zip(prompts, workload.fields(), delays, strict=True)
    ]
    started = time.perf_counter()
    traces = await asyncio.gather(*sends)
    return summarize(traces, workload.input_len, time.perf_counter() - started)


async def _warm_up(stream: Stream, workload: Workload, vocab_size: int, run: int) -> None:
    """One request also shows a mistake before a thousand requests repeat it."""
    single = replace(workload, num_prompts=1)
    async for _ in stream(single.prompts(vocab_size, run)[0], single.fields()[0]):
        pass


def _poisson_delays(count: int, rate: float) -> Iterator[float]:
    """Seconds from the start to each request. They are the same in every run."""
    rng = random.Random(0)
    delay = 0.0
    for _ in range(count):
        yield delay
        if math.isfinite(rate):
            delay += rng.expovariate(rate)


async def _trace(events: AsyncIterator[StreamEvent]) -> RequestTrace:
    trace = RequestTrace(sent=time.perf_counter())
    try:
        async for event in events:
            trace.tokens += event.tokens
            if event.is_output:
                trace.arrivals.append(time.perf_counter())
    except PoolError as error:
        trace.error = str(error)
    if not (trace.arrivals or trace.error):
        trace.error = "the stream had no output"
    return trace


def summarize(traces: Sequence[RequestTrace], input_len: int, seconds: float) -> dict[str, Any]:
    done = [trace for trace in traces if not trace.error]
    input_tokens = len(done) * input_len
    output_tokens = sum(trace.tokens for trace in done)
    figures: dict[str, Any] = {
        "completed": len(done),
        "failed": len(traces) - len(done),
        "total_input_tokens": input_tokens,
        "total_output_tokens": output_tokens,
        "duration": seconds,
        "request_throughput": len(done) / seconds,
        "output_throughput": output_tokens / seconds,
        "total_token_throughput": (input_tokens + output_tokens) / seconds,
    }
    for name, samples in _latencies(done).items():
        for statistic, milliseconds in _statistics_ms(samples).items():
            figures[f"{statistic}_{name}_ms"] = milliseconds
    figures["first_error"] = next((trace.error for trace in traces if trace.error), None)
    return figures


def _latencies(traces: Sequence[RequestTrace]) -> dict[str, list[float]]:
    """Time to first token, time per output token, inter-token latency and end-to-end latency."""
    latencies: dict[str, list[float]] = {"ttft": [], "tpot": [], "itl": [], "e2el": []}
    for trace in traces:
        first = trace.arrivals[0]
        last = trace.arrivals[-1]
        latencies["ttft"].append(first - trace.sent)
        if trace.tokens > 1:
            latencies["tpot"].append((last - first) / (trace.tokens - 1))
        latencies["itl"].extend(later - earlier for earlier, later in pairwise(trace.arrivals))
        latencies["e2el"].append(last - trace.sent)
    return latencies


def _statistics_ms(seconds: list[float]) -> dict[str, float | None]:
    if not seconds:
        return {"mean": None, "median": None, "p99": None}
    median, p99 = np.percentile(seconds, [50, 99])
    return {
        "mean": 1000 * float(np.mean(seconds)),
        "median": 1000 * float(median),
        "p99": 1000 * float(p99),
    }
