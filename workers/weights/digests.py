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
    identity: tuple[int, ...]  # Inode, size and times. While they last, so does the digest.


def digest_files(
    folder: Path, known: Mapping[str, FileDigest] | None = None
) -> dict[str, FileDigest]:
    """By file name: the config, then the weights. Unchanged files in `known` are not read again."""
    digests = {}
    for path in (folder / "config.json", *weight_files(folder)):
        stat = path.stat()
        identity = stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        earlier = (known or {}).get(path.name)
        if earlier and earlier.identity == identity:
            digests[path.name] = earlier
        else:
            digests[path.name] = FileDigest(_digest(path), identity)
    return digests


def refuse_changed(folder: Path, known: Mapping[str, FileDigest]) -> None:
    """Raise InvalidParameterError if a file has been added, removed or changed since `known`."""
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
