import asyncio
import math

import pytest

from samplepool import PoolError
from samplepool.cluster.bench.serving import RequestTrace, StreamEvent, measure, summarize
from samplepool.cluster.bench.workloads import Workload


def test_the_figures_follow_vllms_definitions():
    traces = [
        RequestTrace(sent=0, arrivals=[1, 2, 5], tokens=5),  # Some chunks hold several tokens.
        RequestTrace(sent=1, arrivals=[4], tokens=1),
        RequestTrace(sent=0, arrivals=[9], tokens=1, error="lost"),
    ]
    figures = summarize(traces, input_len=7, seconds=10)
    expected = {"completed": 2, "failed": 1, "first_error": "lost", "request_throughput": 0.2}
    expected |= {"output_throughput": 0.6, "total_token_throughput": 2, "mean_e2el_ms": 4000}
    expected |= {"median_ttft_ms": 2000, "p99_ttft_ms": 2980, "mean_tpot_ms": 1000}
    expected |= {"mean_itl_ms": 2000}
    assert {name: figures[name] for name in expected} == pytest.approx(expected)
    assert summarize(traces[1:], 7, 10)["p99_itl_ms"] is None


@pytest.mark.parametrize(
    ("rate", "limit", "most"), [(math.inf, None, 30), (math.inf, 4, 4), (50, 1, 1)]
)
def test_load_keeps_to_its_rate_and_concurrency_and_goes_on_past_a_failure(rate, limit, most):
    open_now, counts, prompts = set(), [], set()

    async def stream(prompt, fields):
        open_now.add(key := tuple(prompt))
        counts.append(len(open_now))
        prompts.add(key)
        await asyncio.sleep(0.002)
        open_now.remove(key)
        if fields["seed"] == 5:
            raise PoolError("refused")
        yield StreamEvent(fields["max_tokens"])

    figures = asyncio.run(measure(stream, Workload(30, 9, 3), 1000, rate, limit))
    assert (max(counts), len(prompts)) == (most, 31)
    assert (figures["total_output_tokens"], figures["failed"]) == (87, 1)
    assert figures["duration"] > 0.6 * 29 / rate
