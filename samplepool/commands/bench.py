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
from samplepool.commands.common import Config, Model, open_client, stderr
from samplepool.flags import split_options, with_option_flags
from samplepool.sampling.errors import InvalidParameterError

if TYPE_CHECKING:
    from samplepool.cluster.client import PoolClient

bench = typer.Typer(help="Measure throughput and latency.", rich_markup_mode=None)

Name = Annotated[str, typer.Option("--workload", help=f"One of {', '.join(WORKLOADS)}.")]
Count = Annotated[int | None, typer.Option(min=1, max=10**6, help="By default the workload's.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]

_REMOTE_IDS = 256  # A server does not tell its vocabulary's size, and every model has these.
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
    workload_name: Name = "mixed-32",
    num_prompts: Count = None,
    input_len: Count = None,
    output_len: Count = None,
    runs: Annotated[int, typer.Option(min=1, help="The median of this many is shown.")] = 5,
    as_json: AsJson = False,
    config: Config = None,
    **flags: Any,
) -> None:
    """Time a batch of random prompts, prefill included."""
    options, sampling = split_options(config, flags, seed_of="request")
    workload = _workload(workload_name, (num_prompts, input_len, output_len), sampling)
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
    workload_name: Name = "mixed-32",
    num_prompts: Count = None,
    input_len: Count = None,
    output_len: Count = None,
    request_rate: Annotated[float, typer.Option(help="Arrivals a second.")] = math.inf,
    max_concurrency: Annotated[int | None, typer.Option(min=1, help="Open streams.")] = None,
    as_json: AsJson = False,
    config: Config = None,
    **flags: Any,
) -> None:
    """Stream random prompts, and report latencies as `vllm bench serve` does."""
    from samplepool.cluster.bench import serving, targets

    options, sampling = split_options(config, flags, seed_of="request")
    workload = _workload(workload_name, (num_prompts, input_len, output_len), sampling)
    if not request_rate > 0:
        raise InvalidParameterError("request_rate", "should be more than 0")
    if sampling.get("n", 1) != 1:
        raise InvalidParameterError("n", "should be 1, since latencies are those of one choice")
    if base_url and options:
        raise InvalidParameterError(min(options), "is for a pool, and cannot go with --base-url")
    if base_url and not base_url.startswith(("http://", "https://")):
        raise InvalidParameterError("base_url", "should start with http:// or https://")

    async def measure() -> dict[str, Any]:
        async with target as stream:
            return await serving.measure(stream, workload, ids, request_rate, max_concurrency)

    with ExitStack() as cleanup:
        if base_url:
            target, ids = targets.of_server(base_url, model, api_key), _REMOTE_IDS
        else:
            pool = cleanup.enter_context(_pool_for(workload, model, options))
            target, ids = targets.of_pool(pool), pool.info.vocab_size
        with stderr.status("Measuring"):
            figures = asyncio.run(measure())
    _show(figures, workload, as_json)
    if figures["failed"]:
        raise PoolError(f"{figures['failed']} requests failed: {figures['first_error']}")


def _workload(name: str, sizes: tuple[int | None, ...], sampling: dict[str, Any]) -> Workload:
    if name not in WORKLOADS:
        raise InvalidParameterError("workload", f"should be one of {', '.join(WORKLOADS)}")
    if "max_tokens" in sampling:
        raise InvalidParameterError("max_tokens", "is set by --output-len here")
    usual, (prompts, read, written) = WORKLOADS[name], sizes
    lengths = prompts or usual.num_prompts, read or usual.input_len, written or usual.output_len
    return Workload(*lengths, {**usual.sampling, **sampling})


@contextmanager
def _pool_for(workload: Workload, model: str, options: dict[str, Any]) -> Iterator["PoolClient"]:
    with open_client(model, options) as pool:
        # A pool would cut the outputs short, and so time less work than was asked for.
        length = workload.input_len + workload.output_len
        if length > (most := pool.info.max_model_len):
            problem = f"input and output come to {length} tokens, and max_model_len is {most}"
            raise InvalidParameterError("input_len", problem)
        yield pool


def _show(figures: dict[str, Any], workload: Workload, as_json: bool) -> None:
    def row(label: str, *values: float | str | None) -> None:
        cells = (f"{x:.2f}" if isinstance(x, float) else "-" if x is None else x for x in values)
        print(f"{label:24}", *(f"{cell:>10}" for cell in cells))

    asked = figures["completed"] * workload.output_len * workload.sampling.get("n", 1)
    if figures["total_output_tokens"] < asked:
        stderr.print(f"warning: outputs ended early, so this timed fewer than {asked} tokens")
    if as_json:
        print(json.dumps(figures))
        return
    for key in _LABELS:
        if key in figures:
            row(_LABELS[key], figures[key])
    if "mean_ttft_ms" in figures:
        row("Milliseconds", "mean", "median", "P99")
        for key, label in _LATENCIES.items():
            row(label, *(figures[f"{kind}_{key}_ms"] for kind in ("mean", "median", "p99")))
