"""What the commands share. Results go to stdout; progress, figures and errors go to stderr."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

if TYPE_CHECKING:
    from samplepool.cluster.pool import Pool

stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

Model = Annotated[str, typer.Argument(help="A hub name or a folder.")]
Config = Annotated[Path | None, typer.Option(help="A YAML file of these options. Flags win.")]


def open_pool(model: str, options: dict[str, Any]) -> "Pool":
    with stderr.status("Loading the model (the first start also compiles kernels)"):
        from samplepool.cluster.pool import Pool

        pool = Pool(model, **options)
    if port := pool.status().metrics_port:
        stderr.print(f"Metrics are on port {port}")
    return pool


def printable(line: str) -> str:
    """Users' text must not break the line or steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)
