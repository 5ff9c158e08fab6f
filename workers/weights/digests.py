"""Make sure that a shard has loaded the very files that its pool began with."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.weights.checkpoint import weight_files


class FileDigest(NamedTuple):
    digest: str
    identity: tuple[int, ...]  # If a file still has this, it need not be read again.


def digest_files(
    folder: Path, known: Mapping[str, FileDigest] | None = None
) -> dict[str, FileDigest]:
    """By file name: the config, then the weights."""
    stamps = {}
    for path in (folder / "config.json", *weight_files(folder)):
        stat, old = path.stat(), (known or {}).get(path.name)
        identity = stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        stamps[path.name] = (
            old if old and old.identity == identity else FileDigest(_digest(path), identity)
        )
    return stamps


def refuse_changed(folder: Path, known: Mapping[str, FileDigest]) -> None:
    found = digest_files(folder, known)
    for name in sorted({*known, *found}):
        if name not in known or name not in found or found[name].digest != known[name].digest:
            problem = f"{folder / name} on this node is not the file that the pool started with"
            raise InvalidParameterError("model", problem)


def _digest(path: Path) -> str:
    blob = path.resolve()
    if blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name):
        return blob.name  # The hub's cache names a large file after its SHA-256.
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
