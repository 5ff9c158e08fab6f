"""samplepool run"""

import time
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import progress

from samplepool.cluster.errors import PoolError
from samplepool.commands.common import Config, Model, open_pool, stderr
from samplepool.flags import split_options, with_option_flags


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
    from samplepool.cluster.jobs.job import Job

    with Job(source, target) as job, open_pool(model, options) as pool:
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
