"""samplepool verify"""

import time
from typing import Annotated, Any

import typer

from samplepool.cluster.config import PoolConfig
from samplepool.cluster.errors import PoolError
from samplepool.commands.common import ConfigFile, Model, open_client, printable, stderr
from samplepool.commands.run import (
    LOG_SECONDS,
    InputEncoding,
    InputFormat,
    InputQuotes,
    JobSeed,
    PromptColumn,
    Source,
)
from samplepool.flags import split_options, with_option_flags


@with_option_flags
def verify(
    model: Model,
    source: Source,
    target: Annotated[str, typer.Option("--output", "-o", help="The job's file of results.")],
    input_format: InputFormat = None,
    input_encoding: InputEncoding = None,
    prompt_column: PromptColumn = None,
    input_quotes: InputQuotes = None,
    config: ConfigFile = None,
    seed: JobSeed = None,
    **flags: Any,
) -> None:
    """Check that a job's output is what this pool would write. It takes the flags of `run`."""
    options, sampling = split_options(config, {**flags, "seed": seed}, seed_of="pool")
    from samplepool.cluster.jobs.inputs.input_file import InputSpec
    from samplepool.cluster.jobs.verify.verifier import Verifier

    given = InputSpec(
        source,
        format=input_format,
        encoding=input_encoding,
        prompt_column=prompt_column,
        quotes=input_quotes,
    )
    with Verifier(given, target, sampling, PoolConfig(**options).seed) as verifier:
        for note in verifier.notes:
            stderr.print(printable(note))
        tally = verifier.tally
        with open_client(model, verifier.pool_options(options)) as pool:
            shown_at = time.monotonic()
            for finding in verifier.run(pool):
                if finding:
                    print(printable(str(finding)), flush=True)
                if time.monotonic() - shown_at >= LOG_SECONDS:
                    shown_at = time.monotonic()
                    stderr.print(f"Verifying: {tally.verified}/{verifier.input.total} verified")
    if tally.unchecked_seeds:
        taken = f"The seeds of {tally.unchecked_seeds} lines were taken from the output"
        stderr.print(f"{taken}; give the job's --seed to check them too")
    counts = f"{tally.verified} verified, {tally.refused} invalid, {tally.findings} findings"
    stderr.print(f"{verifier.input.total} requests: {counts}; {tally.tokens} tokens verified")
    if tally.findings:
        raise PoolError(f"{target} is not what this pool would write")
