"""samplepool run"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import progress

from samplepool.cluster.config import PoolConfig
from samplepool.cluster.errors import PoolError
from samplepool.commands.common import Config, Model, open_pool, printable, stderr
from samplepool.flags import split_options, with_option_flags

if TYPE_CHECKING:
    from samplepool.cluster.jobs.progress import Tally

Show = Callable[["Tally"], None]

_LOG_SECONDS = 10


@with_option_flags
def run(
    model: Model,
    source: Annotated[str, typer.Option("--input", "-i", help="A file or URL of requests.")],
    target: Annotated[str, typer.Option("--output", "-o", help="A file or URL for the results.")],
    input_format: Annotated[
        str | None, typer.Option(help="jsonl, json, text, csv or parquet; by default recognised.")
    ] = None,
    input_encoding: Annotated[
        str | None, typer.Option(help="Such as cp1252; by default UTF-8, UTF-16 or UTF-32.")
    ] = None,
    prompt_column: Annotated[
        str | None, typer.Option(help="The column of prompts in CSV or Parquet. Default: prompt.")
    ] = None,
    config: Config = None,
    seed: Annotated[int | None, typer.Option(help="Derives a seed from each custom_id.")] = None,
    **flags: Any,
) -> None:
    """Run a batch job, or resume one. Sampling flags apply where a line leaves the field out."""
    options, sampling = split_options(config, {**flags, "seed": seed}, seed_of="pool")
    from samplepool.cluster.jobs.input_file import Input
    from samplepool.cluster.jobs.job import Job
    from samplepool.cluster.pool import client_of

    given = Input(source, input_format, input_encoding, prompt_column)
    with (
        Job(given, target, sampling, PoolConfig(**options).seed) as job,
        job.open_pool(options, partial(open_pool, model)) as pool,
    ):
        for note in job.source.notes:
            stderr.print(printable(note))
        total, earlier, started = job.source.total, job.tally.done, time.perf_counter()
        with (_bar if stderr.is_interactive else _log)(total, earlier) as show:
            tally = job.run(client_of(pool), show)
        rate = tally.tokens / (time.perf_counter() - started)
    counts = f"{tally.done} requests, {tally.failed} failed"
    counts += f", {earlier} from earlier runs" if earlier else ""
    stderr.print(f"{counts}; {tally.tokens} tokens, {rate:.1f} tokens/s")
    if tally.first_error:
        raise PoolError(f"{target} has error lines; the first is {tally.first_error}")


@contextmanager
def _bar(total: int, earlier: int) -> Iterator[Show]:
    columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
    with progress.Progress(*columns, console=stderr) as bar:
        task = bar.add_task("Sampling", total=total, completed=earlier)
        yield lambda tally: bar.update(task, completed=tally.done)


@contextmanager
def _log(total: int, earlier: int) -> Iterator[Show]:
    """Whole lines, for `ray job logs` and wherever else a bar could not be redrawn."""
    started, shown_at, shown = time.monotonic(), -float("inf"), None

    def show(tally: "Tally") -> None:
        nonlocal shown_at, shown
        now = time.monotonic()
        if now - shown_at < _LOG_SECONDS and not tally.done == total != shown:
            return
        shown_at, shown = now, tally.done
        text = f"Sampling: {tally.done}/{total} done, {tally.failed} failed"
        if earlier < tally.done < total:
            left = (now - started) * (total - tally.done) / (tally.done - earlier)
            text += f", {tally.tokens / (now - started):.0f} tokens/s"
            text += f", about {timedelta(seconds=round(left))} left"
        stderr.print(text)

    yield show
