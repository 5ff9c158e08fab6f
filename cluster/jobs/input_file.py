"""A job's input: a file, a pipe or a URL, which can be read any number of times."""

import codecs
import gzip
import hashlib
import io
import json
import os
import stat
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO, Any

from samplepool.cluster.jobs import formats, table_files, text_files
from samplepool.cluster.jobs.entries import UNDECODABLE, InputEntry
from samplepool.cluster.jobs.file_store import FileStore, LocalFileStore, describe_error, open_store
from samplepool.sampling.errors import InvalidParameterError

_ESCAPE = "samplepool-escape"
# Bytes that cannot be decoded become a marker, so that they spoil only their own entry. Python's
# own surrogateescape gives up on some bytes of UTF-16.
codecs.register_error(_ESCAPE, lambda error: (UNDECODABLE, getattr(error, "end", 0)))
_TEXT_READERS = {
    "jsonl": text_files.json_lines,
    "json": text_files.json_array,
    "text": text_files.plain_lines,
}


@dataclass(frozen=True)
class InputSpec:
    """What the user says of the input. What is None is detected."""

    name: str
    format: str | None = None
    encoding: str | None = None
    prompt_column: str | None = None

    def __post_init__(self) -> None:
        if self.format not in (None, *formats.FORMATS):
            choices = ", ".join(formats.FORMATS)
            raise InvalidParameterError("input_format", f"should be one of {choices}")
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise InvalidParameterError("input_encoding", f"{self.encoding!r} is unknown") from None


class InputFile:
    """Reads the input through at once, so that a broken file is refused before any work.

    It stays open until `cleanup` closes. Raises InvalidParameterError if it cannot be read.
    """

    def __init__(self, given: InputSpec, cleanup: ExitStack) -> None:
        self.notes: set[str] = set()  # What the user should know of how it is read.
        self._given = given
        self._format = given.format
        store, path = open_store("input", given.name)
        with self._as_input_errors():
            self._file = _seekable(store, path, cleanup)
            self._size_and_mtime = self._current_size_and_mtime()
            digest = hashlib.file_digest(self._file, "sha256").hexdigest()
            with self._bytes() as raw:
                start = raw.read(512)
            formats.refuse_unreadable(start)
            encoding = codecs.lookup(given.encoding or json.detect_encoding(start[:4])).name
            self._encoding = encoding.replace("utf-8-sig", "utf-8")
            self._format = given.format or self._detect(start)
        if given.prompt_column is not None and self._format in _TEXT_READERS:
            problem = f"applies to CSV and Parquet, and {given.name} is read as {self._format}"
            raise InvalidParameterError("prompt_column", problem)
        self.total = sum(1 for _ in self.entries())
        self.identity = {  # A job resumes only with an input that agrees in all of these.
            "input": f"sha256:{digest}",
            "input_format": self._format,
            "input_encoding": self._encoding,
            "prompt_column": given.prompt_column,
        }

    def entries(self) -> Iterator[InputEntry]:
        assert self._format
        column = self._given.prompt_column
        with self._as_input_errors():
            if self._format == "parquet":
                with self._bytes() as raw:
                    yield from table_files.parquet_entries(raw, column, self.notes.add)
            elif self._format == "csv":
                with self._text() as text:
                    yield from table_files.csv_entries(text, column, self.notes.add)
            else:
                with self._text() as text:
                    yield from _TEXT_READERS[self._format](text)

    def refuse_changed(self) -> None:
        if self._current_size_and_mtime() != self._size_and_mtime:
            raise InvalidParameterError("input", f"{self._given.name} changed while the job ran")

    def _current_size_and_mtime(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def _detect(self, start: bytes) -> str:
        if start.startswith(b"PAR1\x15"):  # The last byte opens the first page, or the footer.
            return "parquet"
        with self._text() as text:
            return formats.detect(self._given.name, text, self._given.prompt_column is not None)

    @contextmanager
    def _bytes(self) -> Iterator[Any]:
        with open(os.dup(self._file.fileno()), "rb") as raw:
            raw.seek(0)
            is_gzip = raw.peek(2).startswith(b"\x1f\x8b")
            yield gzip.GzipFile(fileobj=raw) if is_gzip else raw

    @contextmanager
    def _text(self) -> Iterator[IO[str]]:
        encoding = "utf-8-sig" if self._encoding == "utf-8" else self._encoding
        with self._bytes() as raw, io.TextIOWrapper(raw, encoding, _ESCAPE) as text:
            yield text

    @contextmanager
    def _as_input_errors(self) -> Iterator[None]:
        try:
            yield
        except (InvalidParameterError, OSError, EOFError, UnicodeError, zlib.error) as error:
            cause = (
                error.problem if isinstance(error, InvalidParameterError) else describe_error(error)
            )
            what = f"{self._given.name} as {self._format}" if self._format else self._given.name
            raise InvalidParameterError("input", f"cannot read {what}: {cause}") from None


def _seekable(store: FileStore, path: str, cleanup: ExitStack) -> io.BufferedReader | io.FileIO:
    """The file itself if it is a regular local one, and otherwise a temporary copy."""
    if not isinstance(store, LocalFileStore):
        return _copy(store.blocks(path), cleanup)
    file = cleanup.enter_context(open(path, "rb"))  # noqa: SIM115
    if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        return file
    return _copy(iter(lambda: file.read(1 << 20), b""), cleanup)


def _copy(blocks: Iterable[bytes], cleanup: ExitStack) -> io.FileIO:
    """A job has to know the whole of its input before it can tell whether it may resume."""
    copy = cleanup.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
    for block in blocks:
        try:
            while block:
                block = block[copy.write(block) :]
        except OSError as error:
            problem = (
                f"copying it to {tempfile.gettempdir()} (TMPDIR) failed: {describe_error(error)}"
            )
            raise OSError(problem) from error
    copy.seek(0)
    return copy
