"""samplepool bench"""

import asyncio
import json
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from samplepool.cluster.bench.workloads import WORKLOADS, Workload
from samplepool.cluster.errors import PoolError
from samplepool.cluster.server.settings import API_KEY_VARIABLE
from samplepool.commands.common import ConfigFile, Model, open_client, stderr
from samplepool.flags import split_options, with_option_flags
from samplepool.sampling.errors import InvalidParameterError

if TYPE_CHECKING:
    from samplepool.cluster.client import PoolClient

bench = typer.Typer(help="Measure throughput and latency.", rich_markup_mode=None)

WorkloadName = Annotated[str, typer.Option("--workload", help=f"One of {', '.join(WORKLOADS)}.")]
Count = Annotated[int | None, typer.Option(min=1, max=10**6, help="By default the workload's.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]

_REMOTE_VOCAB_SIZE = 256  # A server does not tell its own, and no model's is smaller.
_LABELS = {
    "completed": "Requests",
    "failed": "Failed requests",
    "total_input_tokens": "Input tokens",
    "total_output_tokens": "Output tokens",
    "duration": "Seconds",
    "request_throughput": "Requests a second",
    "output_throughput": "Output tokens a second",
    "total_token_throughput": "Total tokens a second",
}
_LATENCIES = {
    "ttft": "Time to first token",
    "tpot": "Time per output token",
    "itl": "Inter-token latency",
    "e2el": "End-to-end latency",
}


@bench.command()
@with_option_flags
def throughput(
    model: Model,
    workload_name: WorkloadName = "mixed-32",
    num_prompts: Count = None,
    input_len: Count = None,
    output_len: Count = None,
    runs: Annotated[int, typer.Option(min=1, help="The median of this many is shown.")] = 5,
    as_json: AsJson = False,
    config: ConfigFile = None,
    **flags: Any,
) -> None:
    """Time a batch of random prompts, prefill included."""
    options, sampling = split_options(config, flags, seed_of="request")
    workload = _workload(workload_name, num_prompts, input_len, output_len, sampling)
    with _pool_for(workload, model, options) as pool, stderr.status("Measuring"):
        from samplepool.cluster.bench.throughput import measure

        figures = measure(pool, workload, runs)
    _show(figures, workload, as_json)


@bench.command()
@with_option_flags
def serve(
    model: Model,
    base_url: Annotated[
        str | None, typer.Option(help="An OpenAI server to measure; else a pool is started.")
    ] = None,
    api_key: Annotated[str | None, typer.Option(envvar=API_KEY_VARIABLE)] = None,
    workload_name: WorkloadName = "mixed-32",
    num_prompts: Count = None,
    input_len: Count = None,
    output_len: Count = None,
    request_rate: Annotated[float, typer.Option(help="Arrivals a second.")] = math.inf,
    max_concurrency: Annotated[int | None, typer.Option(min=1, help="Open streams.")] = None,
    as_json: AsJson = False,
    config: ConfigFile = None,
    **flags: Any,
) -> None:
    """Stream random prompts, and report latencies as `vllm bench serve` does."""
    from samplepool.cluster.bench import serving, targets

    options, sampling = split_options(config, flags, seed_of="request")
    workload = _workload(workload_name, num_prompts, input_len, output_len, sampling)
    _check_serve_options(request_rate, base_url, options, sampling)

    async def measure() -> dict[str, Any]:
        async with target as stream:
            return await serving.measure(
                stream, workload, vocab_size, rate=request_rate, concurrency=max_concurrency
            )

    with ExitStack() as cleanup:
        if base_url:
            target = targets.server_target(base_url, model, api_key)
            vocab_size = _REMOTE_VOCAB_SIZE
        else:
            pool = cleanup.enter_context(_pool_for(workload, model, options))
            target = targets.pool_target(pool)
            vocab_size = pool.info.vocab_size
        with stderr.status("Measuring"):
            figures = asyncio.run(measure())
    _show(figures, workload, as_json)
    if figures["failed"]:
        raise PoolError(f"{figures['failed']} requests failed: {figures['first_error']}")


def _check_serve_options(
    request_rate: float, base_url: str | None, options: dict[str, Any], sampling: dict[str, Any]
) -> None:
    if not request_rate > 0:  # This form also refuses NaN.
        raise InvalidParameterError("request_rate", "should be more than 0")
    if sampling.get("n", 1) != 1:
        raise InvalidParameterError("n", "should be 1, since latencies are those of one choice")
    if base_url and options:
        raise InvalidParameterError(min(options), "is for a pool, and cannot go with --base-url")
    if base_url and not base_url.startswith(("http://", "https://")):
        raise InvalidParameterError("base_url", "should start with http:// or https://")


def _workload(
    name: str,
    num_prompts: int | None,
    input_len: int | None,
    output_len: int | None,
    sampling: dict[str, Any],
) -> Workload:
    """The named workload, with whatever the flags change in it."""
    if name not in WORKLOADS:
        raise InvalidParameterError("workload", f"should be one of {', '.join(WORKLOADS)}")
    if "max_tokens" in sampling:
        raise InvalidParameterError("max_tokens", "is set by --output-len here")
    named = WORKLOADS[name]
    return Workload(
        num_prompts=num_prompts or named.num_prompts,
        input_len=input_len or named.input_len,
        output_len=output_len or named.output_len,
        sampling={**named.sampling, **sampling},
    )


@contextmanager
def _pool_for(workload: Workload, model: str, options: dict[str, Any]) -> Iterator["PoolClient"]:
    with open_client(model, options) as pool:
        # A pool would cut the outputs short, and so time less work than was asked for.
        length = workload.input_len + workload.output_len
        limit = pool.info.max_model_len
        if length > limit:
            problem = f"input and output come to {length} tokens, and max_model_len is {limit}"
            raise InvalidParameterError("input_len", problem)
        yield pool


def _show(figures: dict[str, Any], workload: Workload, as_json: bool) -> None:
    asked = figures["completed"] * workload.output_len * workload.sampling.get("n", 1)
    if figures["total_output_tokens"] < asked:
        stderr.print(f"warning: outputs ended early, so this timed fewer than {asked} tokens")
    if as_json:
        print(json.dumps(figures))
        return
    for key, label in _LABELS.items():
        if key in figures:
            _print_line(label, [figures[key]])
    if "mean_ttft_ms" in figures:
        _print_line("Milliseconds", ["mean", "median", "P99"])
        for key, label in _LATENCIES.items():
            _print_line(label, [figures[f"{kind}_{key}_ms"] for kind in ("mean", "median", "p99")])


def _print_line(label: str, values: list[float | str | None]) -> None:
    print(f"{label:24}", *(f"{_format(value):>10}" for value in values))


def _format(value: float | str | None) -> str:
    if value is None:
        return "-"
    return f"{value:.2f}" if isinstance(value, float) else str(value)
