"""What the commands share. Results go to stdout; progress, figures and errors go to stderr."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

if TYPE_CHECKING:
    from samplepool.cluster.client import PoolClient
    from samplepool.cluster.pool import Pool

stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

Model = Annotated[str, typer.Argument(help="A hub name or a folder.")]
ConfigFile = Annotated[Path | None, typer.Option(help="A YAML file of these options. Flags win.")]
ClusterAddress = Annotated[str | None, typer.Option(help="The Ray cluster; else RAY_ADDRESS.")]


@contextmanager
def open_client(
    model: str, options: dict[str, Any], served_name: str | None = None
) -> Iterator["PoolClient"]:
    """A new pool, as the server, jobs and benchmarks see it."""
    with open_pool(model, options, served_name) as pool:
        from samplepool.cluster.pool import client_of

        yield client_of(pool)


def open_pool(model: str, options: dict[str, Any], served_name: str | None = None) -> "Pool":
    with _showing_progress("Loading the model (the first start also compiles kernels)"):
        from samplepool.cluster.pool import start_pool

        pool = start_pool(model, options, served_name)
    if port := pool.status().metrics_port:
        stderr.print(f"Metrics are on port {port}")
    return pool


@contextmanager
def _showing_progress(title: str) -> Iterator[None]:
    """Show the pool's progress messages: in a spinner on a terminal, and otherwise as lines."""
    logger = logging.getLogger("samplepool.progress")
    with stderr.status(title) as spinner:

        def show(record: logging.LogRecord) -> bool:
            if stderr.is_terminal:
                spinner.update(record.getMessage())
            else:
                stderr.print(record.getMessage())
            return False  # No handler shows it a second time.

        logger.setLevel(logging.INFO)
        logger.addFilter(show)
        try:
            yield
        finally:
            logger.removeFilter(show)


def printable(line: str) -> str:
    """Users' text must not break the line or steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in line)
