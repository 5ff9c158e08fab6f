"""Where compiled code is kept between starts."""

import functools
import os
import tempfile
from pathlib import Path


@functools.cache
def cache_root(name: str) -> Path | None:
    """The folder for one compiler's output, or None if it cannot be written."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = Path(os.environ.get("SAMPLEPOOL_CACHE_DIR") or Path(home, "samplepool")) / name
    try:
        root.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
    except OSError:
        return None
    return root
