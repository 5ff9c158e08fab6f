"""Keep the admin routes to the folders that the operator allows."""

import os
from collections.abc import Iterable
from pathlib import Path

from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.weights import checkpoint


class AllowedFolders:
    """Each method gives a folder's real path, or raises InvalidParameterError.

    An error is the same for what is missing and what is outside, so it tells nothing of the rest
    of the disk.
    """

    def __init__(self, roots: Iterable[str]) -> None:
        self._roots = []
        for root in roots:
            real = _real_path(os.path.expanduser(root)) if root else None
            if not (real and real.is_dir()):
                raise InvalidParameterError("allowed_weights_dir", f"{root!r} is not a folder")
            self._roots.append(real)

    def checkpoint(self, path: str) -> Path:
        """A config may name an index, and that other files. Each is checked before it is read."""
        folder = self._folder(path)
        self._require_files(folder, [checkpoint.CONFIG])
        self._require_files(folder, [index.name for index in folder.glob("*.index*.json")])
        entry = checkpoint.entry_file(folder)
        self._require_files(folder, [entry])
        self._require_files(folder, checkpoint.files_behind(folder, entry))
        return folder

    def adapter(self, path: str) -> Path:
        folder = self._folder(path)
        self._require_files(folder, checkpoint.ADAPTER_FILES)
        return folder

    def _folder(self, path: str) -> Path:
        if not self._roots:
            problem = "the server may read no folder; start it with --allowed-weights-dir"
            raise InvalidParameterError("source", problem)
        folder = self._within_roots(path)
        if not (folder and folder.is_dir()):
            problem = f"{path[:200]!r} is not a folder within an --allowed-weights-dir"
            raise InvalidParameterError("source", problem)
        return folder

    def _require_files(self, folder: Path, names: Iterable[str]) -> None:
        for name in names:
            file = self._within_roots(folder / name)
            if not (file and file.is_file()):  # Reading a pipe would never end.
                problem = f"its {name[:200]!r} is not a file within an --allowed-weights-dir"
                raise InvalidParameterError("source", problem)

    def _within_roots(self, path: str | Path) -> Path | None:
        real = _real_path(path)
        return real if real and any(map(real.is_relative_to, self._roots)) else None


def _real_path(path: str | Path) -> Path | None:
    try:
        # Unless it is strict, it leaves the links that follow a loop of links unresolved.
        return Path(os.path.realpath(path, strict=True))
    except (OSError, ValueError):
        return None
