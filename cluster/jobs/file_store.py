"""Whole files on any fsspec file system. A new one appears complete, and replaces nothing."""

import errno
import fcntl
import os
import posixpath
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any

import fsspec

from samplepool.cluster.errors import PoolError
from samplepool.sampling.errors import InvalidParameterError

TEMP_FILE = re.compile(r"draft-[0-9a-f]{16}\.tmp")
_BLOCK_BYTES = 1 << 20


def open_store(field: str, name: str) -> tuple["FileStore", str]:
    """The file system that holds `name`, and its path there. Errors name `field`."""
    if "://" not in name:  # fsspec would give `::` and `~` a meaning.
        return LocalFileStore(fsspec.filesystem("file")), os.path.join(os.getcwd(), name)
    try:
        system, path = fsspec.core.url_to_fs(name)
    except Exception as error:  # An ImportError names the package to install.
        raise InvalidParameterError(field, f"cannot open {name}: {describe_error(error)}") from None
    protocols = [system.protocol] if isinstance(system.protocol, str) else system.protocol
    if "file" in protocols:
        return LocalFileStore(system), path
    if "s3" in protocols:
        return S3FileStore(system), path
    return FileStore(system), path


def describe_error(error: Exception) -> str:
    """One short line, for the end of a message that has named the file already."""
    if isinstance(error, FileNotFoundError):
        return os.strerror(errno.ENOENT)
    if isinstance(error, NotImplementedError):
        return "its file system does not support that"
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return " ".join(text.split())[:300]


@contextmanager
def _as_os_errors() -> Iterator[None]:
    """Each store's client has exceptions of its own."""
    try:
        yield
    except (OSError, PoolError):
        raise
    except Exception as error:
        raise OSError(describe_error(error)) from error


class FileStore:
    """One file system. Whatever its client raises comes out as an OSError."""

    def __init__(self, system: Any) -> None:
        self._system = system

    def exists(self, path: str) -> bool:
        with _as_os_errors():
            self._system.invalidate_cache()
            return bool(self._system.exists(path))

    def names(self, folder: str) -> list[str]:
        with _as_os_errors(), suppress(FileNotFoundError):
            self._system.invalidate_cache()
            return sorted(map(posixpath.basename, self._system.ls(folder, detail=False)))
        return []

    def is_folder(self, path: str) -> bool:
        with _as_os_errors():
            return bool(self._system.isdir(path))

    def files_in(self, folder: str) -> list[str]:
        """Their paths, at any depth."""
        with _as_os_errors():
            return list(self._system.find(folder))

    def files_matching(self, pattern: str) -> list[str]:
        with _as_os_errors():
            found = self._system.glob(pattern, detail=True)
            return [path for path, facts in found.items() if facts["type"] != "directory"]

    def name_of(self, path: str) -> str:
        """What `open_store` takes for it."""
        return str(self._system.unstrip_protocol(path))

    def read(self, path: str) -> bytes:
        with _as_os_errors():
            return bytes(self._system.cat_file(path))

    def blocks(self, path: str) -> Iterator[bytes]:
        with _as_os_errors(), self._open_for_one_pass(path) as file:
            while block := file.read(_BLOCK_BYTES):
                yield block

    def remove(self, path: str) -> None:
        with _as_os_errors(), suppress(FileNotFoundError):
            self._system.rm_file(path)

    def claim(self, folder: str, cleanup: ExitStack) -> bool:
        """Make the folder. Returns whether other processes are kept out of it."""
        with _as_os_errors():
            if not self.exists(folder):
                self._system.mkdir(folder, create_parents=False)
        return False

    def create(self, path: str, blocks: Iterable[bytes], temp_folder: str) -> None:
        """Raises FileExistsError. The file is written in `temp_folder`, and then renamed."""
        temp_file = temp_file_in(temp_folder)
        try:
            with _as_os_errors():
                with self._system.open(temp_file, "wb") as file:
                    for block in blocks:
                        file.write(block)
                    self._make_durable(file)
                self._rename(temp_file, path)
        finally:
            with suppress(OSError):
                self.remove(temp_file)

    def _open_for_one_pass(self, path: str) -> Any:
        # Over HTTP a block size of 0 streams, which works where a server has no ranges.
        is_http = "http" in self._system.protocol
        return self._system.open(path, "rb", block_size=0 if is_http else 8 * _BLOCK_BYTES)

    def _make_durable(self, file: IO[bytes]) -> None:
        pass

    def _rename(self, temp_file: str, path: str) -> None:
        if self.exists(path):
            raise FileExistsError(path)
        self._system.mv(temp_file, path)


class LocalFileStore(FileStore):
    def exists(self, path: str) -> bool:
        return os.path.lexists(path)

    def name_of(self, path: str) -> str:
        return path

    def claim(self, folder: str, cleanup: ExitStack) -> bool:
        """Raises BlockingIOError if another process has it."""
        with suppress(FileExistsError):
            os.mkdir(folder)
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        cleanup.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_locked = True
        except BlockingIOError:
            raise
        except OSError:  # Some network file systems have no locks.
            is_locked = False
        cleanup.callback(_remove_if_empty, folder)
        return is_locked

    def _make_durable(self, file: IO[bytes]) -> None:
        file.flush()
        os.fsync(file.fileno())

    def _rename(self, temp_file: str, path: str) -> None:
        try:
            os.link(temp_file, path)  # Unlike a rename, it fails if the name is taken.
        except OSError:  # The name is taken, or the file system has no hard links.
            super()._rename(temp_file, path)
        with ExitStack() as cleanup, suppress(OSError):  # Not every file system can sync a folder.
            folder = os.open(os.path.dirname(path), os.O_RDONLY)
            cleanup.callback(os.close, folder)
            os.fsync(folder)


class S3FileStore(FileStore):
    """S3 has no folders and no renaming. An upload shows once it is completed."""

    def claim(self, folder: str, cleanup: ExitStack) -> bool:
        return False

    def create(self, path: str, blocks: Iterable[bytes], temp_folder: str) -> None:
        with _as_os_errors():
            # With autocommit, closing the file after an error would publish half of it.
            file = self._system.open(path, "xb", autocommit=False)
            try:
                for block in blocks:
                    file.write(block)
                file.close()
                if self.exists(path):  # Some stores ignore the condition that "x" sends.
                    raise FileExistsError(path)
                file.commit()
            except BaseException:
                file.closed = True
                with suppress(Exception):
                    file.discard()
                raise


def temp_file_in(folder: str) -> str:
    return f"{folder}/draft-{secrets.token_hex(8)}.tmp"


def _remove_if_empty(folder: str) -> None:
    with suppress(OSError):
        os.rmdir(folder)
