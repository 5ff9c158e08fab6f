"""samplepool run"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.progress import MofNCompleteColumn, Progress

from samplepool.cluster.config import PoolConfig
from samplepool.cluster.errors import PoolError
from samplepool.commands.common import ConfigFile, Model, open_pool, printable, stderr
from samplepool.flags import split_options, with_option_flags

if TYPE_CHECKING:
    from samplepool.cluster.jobs.progress import JobProgress

ShowProgress = Callable[["JobProgress"], None]

LOG_SECONDS = 10

Source = Annotated[
    str, typer.Option("--input", "-i", help="A file, folder, glob or URL of requests.")
]
Target = Annotated[
    str, typer.Option("--output", "-o", help="A file or URL: JSON lines, .parquet or .csv.")
]
InputFormat = Annotated[
    str | None, typer.Option(help="jsonl, json, text, csv or parquet; by default recognised.")
]
InputEncoding = Annotated[
    str | None, typer.Option(help="Such as cp1252; by default UTF-8, UTF-16 or UTF-32.")
]
PromptColumn = Annotated[
    str | None, typer.Option(help="The column of prompts in CSV or Parquet. Default: prompt.")
]
InputQuotes = Annotated[
    bool | None, typer.Option(help="Whether quotes enclose cells in CSV and TSV, or are text.")
]
JobSeed = Annotated[int | None, typer.Option(help="Derives a seed from each custom_id.")]


@with_option_flags
def run(
    model: Model,
    source: Source,
    target: Target,
    input_format: InputFormat = None,
    input_encoding: InputEncoding = None,
    prompt_column: PromptColumn = None,
    input_quotes: InputQuotes = None,
    config: ConfigFile = None,
    seed: JobSeed = None,
    **flags: Any,
) -> None:
    """Run a batch job, or resume one. Sampling flags apply where a line leaves the field out."""
    options, sampling = split_options(config, {**flags, "seed": seed}, seed_of="pool")
    from samplepool.cluster.jobs.inputs.input_file import InputSpec
    from samplepool.cluster.jobs.job import Job
    from samplepool.cluster.pool import client_of

    given = InputSpec(
        source,
        format=input_format,
        encoding=input_encoding,
        prompt_column=prompt_column,
        quotes=input_quotes,
    )
    with ExitStack() as cleanup:
        job = cleanup.enter_context(Job(given, target, sampling, PoolConfig(**options).seed))
        for note in sorted(job.input.notes):
            stderr.print(printable(note))
        pool = cleanup.enter_context(job.open_pool(options, partial(open_pool, model)))
        earlier = job.progress.done
        started = time.perf_counter()
        display = _progress_bar if stderr.is_interactive else _progress_log
        with display(job.input.total, earlier) as show:
            progress = job.run(client_of(pool), show)
        rate = progress.tokens / (time.perf_counter() - started)
    counts = f"{progress.done} requests, {progress.failed} failed"
    if earlier:
        counts += f", {earlier} from earlier runs"
    stderr.print(f"{counts}; {progress.tokens} tokens, {rate:.1f} tokens/s")
    if progress.first_error:
        raise PoolError(f"{target} has error lines; the first is {progress.first_error}")


@contextmanager
def _progress_bar(total: int, earlier: int) -> Iterator[ShowProgress]:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=stderr) as bar:
        task = bar.add_task("Sampling", total=total, completed=earlier)
        yield lambda progress: bar.update(task, completed=progress.done)


@contextmanager
def _progress_log(total: int, earlier: int) -> Iterator[ShowProgress]:
    """Whole lines, for `ray job logs` and wherever else a bar could not be redrawn."""
    started = time.monotonic()
    shown_at = -float("inf")
    shown_done = None

    def show(progress: "JobProgress") -> None:
        nonlocal shown_at, shown_done
        now = time.monotonic()
        has_just_finished = progress.done == total and shown_done != total
        if now - shown_at < LOG_SECONDS and not has_just_finished:
            return
        shown_at = now
        shown_done = progress.done
        text = f"Sampling: {progress.done}/{total} done, {progress.failed} failed"
        if earlier < progress.done < total:
            left = (now - started) * (total - progress.done) / (progress.done - earlier)
            text += f", {progress.tokens / (now - started):.0f} tokens/s"
            text += f", about {timedelta(seconds=round(left))} left"
        stderr.print(text)

    yield show
