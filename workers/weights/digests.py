"""Make sure that a shard loads the very files that its pool began with."""

import hashlib
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.weights.checkpoint import CONFIG, weight_files

_ADVICE = "; restore it, or start a new pool"


class ModelChangedError(InvalidParameterError):
    """A node's copy of the model is not the pool's. Only putting the files back can mend that."""

    @property
    def cause(self) -> str:
        """The problem without its advice."""
        return self.problem.removesuffix(_ADVICE)


class FileStamp(NamedTuple):
    """What the file system tells of a file. While this lasts, so does the file's content."""

    host: str
    inode: int
    size: int
    modified_ns: int
    changed_ns: int


class FileDigest(NamedTuple):
    digest: str
    stamp: FileStamp


def digest_files(folder: Path) -> dict[str, FileDigest]:
    """By file name: the config, then the weights. Raises InvalidParameterError for a bad file."""
    digests = {}
    for name in (CONFIG, *weight_files(folder)):
        path = folder / name
        try:
            stamp = _stamp(path)
            digests[name] = FileDigest(_digest_in_hub_cache(path) or _hash(path), stamp)
        except OSError as error:
            raise InvalidParameterError("model", f"cannot read {path}: {error}") from None
    return digests


@contextmanager
def reading_unchanged(folder: Path, known: Mapping[str, FileDigest]) -> Iterator[None]:
    """Raise ModelChangedError unless the files are those in `known`, from entry to exit.

    It takes the place of any error from inside, which a change may well have caused.
    """
    checked = _check(folder, known)
    try:
        yield
    finally:
        # A file that was rewritten with its old content may have been read while it had another.
        for name, found in _check(folder, checked).items():
            if found.stamp.modified_ns != checked[name].stamp.modified_ns:
                raise InvalidParameterError("model", f"{folder / name} was written to as it loaded")


def _check(folder: Path, known: Mapping[str, FileDigest]) -> dict[str, FileDigest]:
    """Returns `known` with this node's stamps, so that a second check need not read the files."""
    found = {name: _check_file(folder / name, earlier) for name, earlier in known.items()}
    try:
        names = {CONFIG, *weight_files(folder)}
    except InvalidParameterError as error:
        raise _changed(folder, "folder", error.problem) from None
    if differing := names.symmetric_difference(known):
        raise _changed(folder, "folder", f"its list of weights differs in {min(differing)}")
    return found


def _check_file(path: Path, earlier: FileDigest) -> FileDigest:
    try:
        stamp = _stamp(path)
        if stamp == earlier.stamp:
            return earlier
        if stamp.size != earlier.stamp.size:
            raise _changed(path, "file", f"it has {stamp.size} bytes, not {earlier.stamp.size}")
        # A copy into the hub's cache writes through the link, so the blob keeps its old name.
        was_touched = stamp.host == earlier.stamp.host or stamp.inode == earlier.stamp.inode
        named_digest = None if was_touched else _digest_in_hub_cache(path)
        digest = named_digest or _hash(path)
    except FileNotFoundError:
        raise _changed(path, "file", "it is missing") from None
    except OSError as error:  # A network file system may answer again at the next try.
        raise InvalidParameterError("model", f"cannot read {path}: {error}") from None
    if digest != earlier.digest:
        raise _changed(path, "file", "its content differs")
    return FileDigest(digest, stamp)


def _changed(path: Path, kind: str, how: str) -> ModelChangedError:
    problem = f"{path} on this node is not the {kind} that the pool started with: {how}"
    return ModelChangedError("model", problem + _ADVICE)


def _stamp(path: Path) -> FileStamp:
    stat = path.stat()
    return FileStamp(
        host=socket.gethostname(),
        inode=stat.st_ino,
        size=stat.st_size,
        modified_ns=stat.st_mtime_ns,
        changed_ns=stat.st_ctime_ns,
    )


def _digest_in_hub_cache(path: Path) -> str | None:
    """The hub's cache links a large file to a blob that is named after its SHA-256.

    With Xet that blob is a link too, to a file that is named after another kind of hash.
    """
    while path.is_symlink():
        path = path.parent / path.readlink()
        if path.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", path.name):
            return path.name
    return None


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
