"""A job's input: a file, a pipe or a URL, which can be read any number of times."""

import codecs
import gzip
import hashlib
import io
import json
import logging
import os
import stat
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO, Any

from samplepool.cluster.jobs.file_store import FileStore, LocalFileStore, describe_error, open_store
from samplepool.cluster.jobs.inputs import (
    csv_files,
    formats,
    json_requests,
    parquet_files,
    text_files,
)
from samplepool.cluster.jobs.inputs.entries import UNDECODABLE, InputEntry
from samplepool.cluster.jobs.inputs.reading import LATEST_VERSION, Reading
from samplepool.sampling.errors import InvalidParameterError

logger = logging.getLogger("samplepool")

_ESCAPE = "samplepool-escape"
# Bytes that cannot be decoded become a marker, so that they spoil only their own entry. Python's
# own surrogateescape gives up on some bytes of UTF-16.
codecs.register_error(_ESCAPE, lambda error: (UNDECODABLE, getattr(error, "end", 0)))


@dataclass(frozen=True)
class InputSpec:
    """What the user says of the input. What is None is detected."""

    name: str
    format: str | None = None
    encoding: str | None = None
    prompt_column: str | None = None
    quotes: bool | None = None  # Whether quotes enclose the cells of CSV, or are plain text.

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

    It stays open until `cleanup` closes. `begun_with` has its `identity` from the job's first run,
    if there was one. Logs a warning for what it skips or doubts. Raises InvalidParameterError if
    it cannot be read.
    """

    def __init__(
        self, given: InputSpec, cleanup: ExitStack, begun_with: Mapping[str, Any] | None = None
    ) -> None:
        stored_version = (
            LATEST_VERSION if begun_with is None else begun_with.get("input_reading", 1)
        )
        # One that we do not know gives another `identity`, for which the job is refused.
        self._version = stored_version if stored_version in (1, 2) else LATEST_VERSION
        reading = Reading(self._version)
        self.notes = reading.notes  # What the user should know of how it is read.
        self._given = given
        self._format = given.format
        store, path = open_store("input", given.name)
        with self._as_input_errors():
            self._file = open_seekable(store, path, cleanup)
            self._size_and_mtime = self._current_size_and_mtime()
            digest = hashlib.file_digest(self._file, "sha256").hexdigest()
            with self._bytes() as raw:
                start = raw.read(512)
            formats.refuse_unreadable(start, reading)
            encoding = codecs.lookup(given.encoding or json.detect_encoding(start[:4])).name
            self._encoding = encoding.replace("utf-8-sig", "utf-8")
            self._format = self._choose_format(start, reading)
        self.total = sum(1 for _ in self._entries(reading))
        self._refuse_unused_options()
        for warning in reading.warnings():
            logger.warning("%s", warning)
        if not self.total:
            logger.warning("The input %r is empty: it holds no requests", given.name)
        self.identity: dict[str, Any] = {  # A job resumes only with an input that agrees in these.
            "input": f"sha256:{digest}",
            "input_format": self._format,
            "input_encoding": self._encoding,
            "prompt_column": given.prompt_column,
        }
        # Stored jobs may lack these two, so each is left out where it makes no difference.
        if given.quotes is False:
            self.identity["input_quotes"] = False
        if reading.version_needed > 1:
            self.identity["input_reading"] = reading.version_needed

    def entries(self) -> Iterator[InputEntry]:
        return self._entries(Reading(self._version))

    @contextmanager
    def as_parquet(self) -> Iterator[Any]:
        """A pyarrow.parquet.ParquetFile."""
        with self._as_input_errors(), self._bytes() as raw:
            yield parquet_files.open_parquet(raw)

    def refuse_changed(self) -> None:
        if self._current_size_and_mtime() != self._size_and_mtime:
            raise InvalidParameterError("input", f"{self._given.name} changed while the job ran")

    def _current_size_and_mtime(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def _choose_format(self, start: bytes, reading: Reading) -> str:
        given = self._given
        with self._text() as text:
            if given.format == "json" and formats.starts_with_object(text):
                return "jsonl"
            if given.format:
                return given.format
            if start.startswith(b"PAR1\x15"):  # The last byte opens the first page, or the footer.
                return "parquet"
            return formats.detect(given.name, text, given.prompt_column is not None, reading)

    def _refuse_unused_options(self) -> None:
        if not self.total:  # An empty file shows no format.
            return
        actual = f"{self._given.name} is read as {self._format}"
        if self._given.prompt_column is not None and self._format not in ("csv", "parquet"):
            raise InvalidParameterError(
                "prompt_column", f"applies to CSV and Parquet, and {actual}"
            )
        if self._given.quotes is not None and self._format != "csv":
            raise InvalidParameterError("input_quotes", f"applies to CSV and TSV, and {actual}")

    def _entries(self, reading: Reading) -> Iterator[InputEntry]:
        given = self._given
        opened = self._bytes() if self._format == "parquet" else self._text()
        file: Any
        with self._as_input_errors(), opened as file:
            match self._format:
                case "parquet":
                    yield from parquet_files.parquet_entries(file, given.prompt_column, reading)
                case "csv":
                    yield from csv_files.csv_entries(
                        file,
                        reading,
                        prompt_column=given.prompt_column,
                        quotes=given.quotes,
                        is_named_tsv=formats.suffix_of(given.name) == "tsv",
                    )
                case "json":
                    yield from text_files.json_array(file)
                case "jsonl":
                    yield from json_requests.json_lines(file, reading)
                case _:
                    yield from text_files.plain_lines(file, reading)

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


def open_seekable(store: FileStore, path: str, cleanup: ExitStack) -> io.BufferedReader | io.FileIO:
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
