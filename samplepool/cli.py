"""The command line's entry point, and its exit statuses."""

import io
import logging
import signal
import sys

import typer

from samplepool.cluster.errors import PoolError
from samplepool.commands.bench import bench
from samplepool.commands.check import check
from samplepool.commands.common import printable, stderr
from samplepool.commands.generate import generate
from samplepool.commands.run import run
from samplepool.commands.scale import scale
from samplepool.commands.serve import serve
from samplepool.commands.status import status
from samplepool.commands.stop import stop
from samplepool.commands.verify import verify
from samplepool.sampling.errors import InvalidParameterError

app = typer.Typer(
    help="Sample from a language model on Ray: same request, same tokens.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Its tables cut long flags short on an 80-column terminal.
)
for command in (generate, run, verify, serve, status, scale, stop, check):
    app.command()(command)
app.add_typer(bench, name="bench")


def main() -> None:
    """Exits with 2 for a mistake in the command, 1 for a failure, and 128 + N after signal N."""
    logging.basicConfig(format="%(levelname)s: %(message)s")
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model may write what the locale cannot.
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        code = app(sys.argv[1:] or ["--help"], standalone_mode=False)
    except InvalidParameterError as error:
        code = _fail(str(error), 2)
    except typer.TyperException as error:
        code = _fail(error.format_message(), 2)
    except (PoolError, OSError) as error:
        # A worker's traceback. An error that names a group has the worker's error as its cause.
        for raised in (error, error.__cause__):
            for note in getattr(raised, "__notes__", ()):
                stderr.print(note)
        code = _fail(str(error), 1)
    except (KeyboardInterrupt, typer.Abort):
        code = 130
    sys.exit(code)


def _fail(message: str, code: int) -> int:
    stderr.print(f"error: {printable(message)}")
    return code
