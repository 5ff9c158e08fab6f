"""The command line. Results go to stdout; progress, figures and errors go to stderr."""

import io
import json
import logging
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import progress
from rich.console import Console

from samplepool.cluster.errors import PoolError
from samplepool.cluster.outputs import RequestOutput
from samplepool.flags import split_options, with_option_flags
from samplepool.sampling.errors import InvalidParameterError

if TYPE_CHECKING:
    from samplepool.cluster.pool import Pool

app = typer.Typer(
    help="Sample from a language model on Ray: same request, same tokens.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Its tables cut long flags short on an 80-column terminal.
)
stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

Model = Annotated[str, typer.Argument(help="A hub name or a folder.")]
Config = Annotated[Path | None, typer.Option(help="A YAML file of these options. Flags win.")]


@app.command()
@with_option_flags
def generate(
    model: Model,
    prompts: Annotated[list[str], typer.Argument(help="The texts to continue.")],
    chat: Annotated[bool, typer.Option("--chat", help="Send each as a user's message.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON line a prompt.")] = False,
    config: Config = None,
    **flags: Any,
) -> None:
    """Print completions."""
    options, sampling = split_options(config, flags, seed_of="request")
    with _open_pool(model, options) as pool:
        params, started = pool.sampling_params(**sampling), time.perf_counter()
        if chat:
            results = pool.chat([[{"role": "user", "content": text}] for text in prompts], params)
        else:
            results = pool.generate(prompts, params)
        seconds = time.perf_counter() - started
        for result in results:
            print(_as_json(result) if as_json else _as_text(result, echo=not chat), flush=True)
        for result in results:
            if result.error:
                raise PoolError(result.error.message)
        stderr.print(_figures(results, seconds))
        if not as_json and _has_more_than_text(results[0]):
            stderr.print("Add --json to see the logprobs, masks or observations.")


@app.command()
@with_option_flags
def run(
    model: Model,
    source: Annotated[
        Path, typer.Option("--input", "-i", help="Requests, one JSON object a line.")
    ],
    target: Annotated[Path, typer.Option("--output", "-o", help="A new file for the results.")],
    config: Config = None,
    seed: Annotated[int | None, typer.Option(help="Derives a seed from each custom_id.")] = None,
    **flags: Any,
) -> None:
    """Run a batch job. Sampling flags apply where a line leaves the field out."""
    options, sampling = split_options(config, {**flags, "seed": seed}, seed_of="pool")
    from samplepool.cluster.jobs import Job

    with Job(source, target) as job, _open_pool(model, options) as pool:
        columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
        with progress.Progress(*columns, console=stderr) as bar:
            task, started = bar.add_task("Sampling", total=job.total), time.perf_counter()
            tally = job.run(pool, sampling, lambda so_far: bar.update(task, completed=so_far.done))
        rate = tally.tokens / (time.perf_counter() - started)
    stderr.print(
        f"{tally.done} requests, {tally.failed} failed; {tally.tokens} tokens, {rate:.1f} tokens/s"
    )
    if tally.first_error:
        raise PoolError(f"{target} has error lines; the first is {tally.first_error}")


@app.command()
def check(
    device: Annotated[str, typer.Option(help="auto, cpu or reference.")] = "auto",
    address: Annotated[
        str | None, typer.Option(envvar="RAY_ADDRESS", help="Check every node of this Ray cluster.")
    ] = None,
) -> None:
    """Run the samplers' conformance cases on this machine or on a cluster."""
    from samplepool.cluster.check import check_cluster, check_here

    with stderr.status("Checking (the first run also compiles kernels)"):
        nodes = dict(check_cluster(address, device)) if address else {"local": check_here(device)}
    failures = 0
    for node, findings in nodes.items():
        for sampler, verdicts in findings.items():
            failed = [verdict for verdict in verdicts if verdict.problem]
            print(f"{node}, {sampler}: {len(verdicts) - len(failed)} of {len(verdicts)} cases pass")
            for verdict in failed:
                print(f"  FAILED {verdict.case}: {verdict.problem}")
            failures += len(failed)
    if failures:
        raise PoolError(f"{failures} cases failed, so tokens may differ from other machines'")


@app.command()
def status(
    name: Annotated[str | None, typer.Argument(help="A pool's name; by default all pools.")] = None,
    address: Annotated[str | None, typer.Option(help="The Ray cluster; else RAY_ADDRESS.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON line a pool.")] = False,
) -> None:
    """Show the replicas, shards, nodes, load and restarts of running pools."""
    from samplepool.cluster import overview
    from samplepool.cluster.openai_shapes import as_json_data

    unready = []
    for pool_name, pool in overview.statuses(name, address):
        if isinstance(pool, PoolError):
            facts = {"name": pool_name, "ready": False, "error": str(pool)}
            lines = [json.dumps(facts) if as_json else f"{pool_name}: not ready ({pool})"]
        else:
            lines = [json.dumps(as_json_data(pool))] if as_json else list(overview.describe(pool))
        print(*map(_printable, lines), sep="\n", flush=True)
        unready += [pool_name] * (isinstance(pool, PoolError) or not pool.ready)
    if unready:
        raise PoolError(f"the pool {unready[0]!r} cannot serve now")


def _open_pool(model: str, options: dict[str, Any]) -> "Pool":
    with stderr.status("Loading the model (the first start also compiles kernels)"):
        from samplepool.cluster.pool import Pool

        pool = Pool(model, **options)
    if port := pool.status().metrics_port:
        stderr.print(f"Metrics are on port {port}")
    return pool


def _as_text(result: RequestOutput, echo: bool) -> str:
    return "\n".join(f"{result.prompt if echo else ''}{output.text}" for output in result.outputs)


def _has_more_than_text(result: RequestOutput) -> bool:
    output = result.outputs[0]
    more = result.prompt_logprobs, output.logprobs, output.sampling_mask, output.observations
    return any(part is not None for part in more)


def _as_json(result: RequestOutput) -> str:
    from samplepool.cluster.openai_shapes import as_json_data

    return json.dumps(as_json_data(result))


def _figures(results: Sequence[RequestOutput], seconds: float) -> str:
    tokens = sum(len(output.token_ids) for result in results for output in result.outputs)
    ttft = sum(result.metrics.time_to_first_token or 0 for result in results) / len(results)
    seeds = ", ".join(dict.fromkeys(str(result.seed) for result in results))
    return (
        f"{tokens} tokens, {tokens / seconds:.1f} tokens/s, TTFT {ttft * 1000:.0f} ms, seed {seeds}"
    )


def main() -> None:
    logging.basicConfig(format="%(levelname)s: %(message)s")
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model may write what the locale cannot.
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        status = app(sys.argv[1:] or ["--help"], standalone_mode=False)
    except InvalidParameterError as error:
        status = _fail(str(error), 2)
    except typer.TyperException as error:
        status = _fail(error.format_message(), 2)
    except (PoolError, OSError) as error:
        status = _fail(str(error), 1)
    except (KeyboardInterrupt, typer.Abort):
        status = 130
    sys.exit(status)


def _fail(message: str, status: int) -> int:
    stderr.print(f"error: {_printable(message)}")
    return status


def _printable(line: str) -> str:
    """Users' text must not break the line or steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)
