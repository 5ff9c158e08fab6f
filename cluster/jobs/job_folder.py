"""The folder OUTPUT.job, from which a job resumes. docs/jobs.md describes its files.

No file in it is ever changed, and a request has the same response in whichever run. So a run may
die at any moment, and two that overlap only repeat each other's work.
"""

import hashlib
import json
import logging
import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from samplepool.cluster.jobs import lines as job_lines
from samplepool.cluster.jobs.disk_tables import merge_sorted
from samplepool.cluster.jobs.file_store import (
    TEMP_FILE,
    FileStore,
    describe_error,
    open_store,
    temp_file_in,
)
from samplepool.cluster.jobs.manifest import Manifest, decode_chat_date, encode_chat_date
from samplepool.cluster.jobs.progress import JobProgress
from samplepool.sampling.errors import InvalidParameterError

logger = logging.getLogger("samplepool")

_NAME_TAKEN = "exists, and is never overwritten"
_MANIFEST = "job.json"
_PART = re.compile(r"part-\d{12}-[0-9a-f]{8}-[0-9a-f]{16}\.jsonl")
_DATE_FILE = re.compile(r"date-[0-9a-f]{16}\.json")
# It is named after the digest of the output, and so shows that the output is this job's.
_DONE_MARKER = re.compile(r"done-[0-9a-f]{16}\.json")

# It makes a table's content of the lines in order, and a function that gives them in any order.
TableWriter = Callable[[Iterator[bytes], Callable[[], Iterable[bytes]]], Iterator[bytes]]


class JobFolder:
    """Stores output lines in parts as they come, and joins those into the output at the end.

    `target` is the output's name. Where the file system has locks, the folder is locked until
    `cleanup` closes. Raises InvalidParameterError if the output or the folder cannot be used.
    """

    def __init__(self, target: str, cleanup: ExitStack) -> None:
        self.name = f"{target}.job"
        self.manifest: Manifest | None = None
        self.chat_date: str | None = None  # The manifest's, or one that was added later.
        self.is_complete = False  # Whether an earlier run has published the output.
        self.table_progress: JobProgress | None = None  # If that is a table, which has no lines.
        self._target = target
        self._store, self._output = open_store("output", target)
        self._folder = f"{self._output}.job"
        self._manifest_bytes = b""  # They are in every digest, so that jobs never mix.
        self._unstored: dict[str, bytes] = {}  # Files to store with the first part, by name.
        self._damaged: set[str] = set()
        try:
            self._open(cleanup)
        except BlockingIOError:
            raise InvalidParameterError("output", f"another run is writing {target}") from None
        except OSError as error:
            problem = f"cannot use {self.name}: {describe_error(error)}"
            raise InvalidParameterError("output", problem) from None

    def saved_lines(self) -> Iterator[bytes]:
        """In no order, and some perhaps twice."""
        if self.is_complete:
            yield from _lines_of(self._store.blocks(self._output))
        else:
            for name in self._names(_PART):
                yield from self._read_part(name)

    def begin(self, manifest: Manifest) -> None:
        """It is stored only with the first part. Until then, a later run may change settings."""
        self.manifest = manifest
        self.chat_date = manifest.chat_date
        self._manifest_bytes = manifest.encode()
        self._unstored[_MANIFEST] = self._manifest_bytes

    def add_chat_date(self, chat_date: str) -> None:
        """For a job whose manifest has none. It is stored with the next part."""
        self.chat_date = chat_date
        self._unstored[_date_file(self._manifest_bytes)] = encode_chat_date(chat_date)

    def save_part(self, lines: list[bytes]) -> None:
        lines = sorted(lines, key=job_lines.number_of)
        content = b"".join(lines)
        first = job_lines.number_of(lines[0])
        # The random token keeps a part that is run again from taking the name of a damaged one.
        name = f"part-{first:012}-{secrets.token_hex(4)}-{self._digest([content])}.jsonl"
        with self._writing(self.name):
            self._store_settings()
            self._create(name, content)

    def publish(self, total: int, as_table: TableWriter | None = None) -> None:
        """Join the parts into the output, and then remove them."""
        with self._writing(self._target):
            self._store_settings()
            try:
                if not self.is_complete:
                    self._store.create(self._output, self._content(total, as_table), self._folder)
            except OSError:
                if not self._store.exists(self._output):
                    raise
                if not self._marker_of_output():  # If it has one, another run was quicker.
                    problem = f"has appeared meanwhile; move it, and run again to use {self.name}"
                    raise InvalidParameterError("output", f"{self._target} {problem}") from None
        with suppress(OSError):  # The output is whole, and another run tidies up.
            self._remove({*self._names(TEMP_FILE), *self._intact_parts()})

    def _open(self, cleanup: ExitStack) -> None:
        self._refuse_foreign_output()
        if self._store.claim(self._folder, cleanup):
            self._remove(self._names(TEMP_FILE))  # No other run can be writing them.
        self._load_manifest()
        # A run removes the parts only after it has published the output. Looking at them first
        # means that a run which finishes just now is not taken for one whose output is gone.
        was_finished = self._names(_DONE_MARKER) and not any(self._intact_parts())
        if self._store.exists(self._output):
            marker = self._marker_of_output()
            if marker is None:
                raise InvalidParameterError("output", f"{self._target} {_NAME_TAKEN}")
            self.is_complete = True
            self.table_progress = self._read_table_progress(marker)
            return
        if was_finished and self.manifest:  # Its output was taken away, so the name is free again.
            self._remove([_MANIFEST, *self._names(_DATE_FILE), *self._names(_DONE_MARKER)])
            self.manifest = None
            self.chat_date = None
        self._check_writable()

    def _refuse_foreign_output(self) -> None:
        if self._store.exists(f"{self._output}.partial"):
            advice = "it records no settings, so it cannot be resumed: move it away"
            raise InvalidParameterError("output", f"{self._target}.partial {_NAME_TAKEN}; {advice}")
        if self._store.exists(self._output) and not self._names(_DONE_MARKER):
            raise InvalidParameterError("output", f"{self._target} {_NAME_TAKEN}")

    def _load_manifest(self) -> None:
        stored = _read_settings(self._store, self._folder, self.name)
        self._manifest_bytes, self.manifest, self.chat_date = stored

    def _check_writable(self) -> None:
        """It is better to fail at once than after the model has loaded."""
        probe = temp_file_in(self._folder)
        self._store.create(probe, [b"\n"], self._folder)
        self._store.remove(probe)

    def _store_settings(self) -> None:
        for name, content in self._unstored.items():
            with suppress(FileExistsError):
                self._create(name, content)
            if self._store.read(f"{self._folder}/{name}") != content:
                problem = f"another run began {self._target} meanwhile; run again to resume it"
                raise InvalidParameterError("output", problem)
        self._unstored.clear()

    def _content(self, total: int, as_table: TableWriter | None) -> Iterator[bytes]:
        """The done marker is stored after the last block, and so before the output appears."""
        digest = hashlib.sha256(self._manifest_bytes)
        progress = JobProgress()
        lines = self._lines_in_order(total, progress)
        for block in as_table(lines, self.saved_lines) if as_table else lines:
            digest.update(block)
            yield block
        marker: dict[str, object] = {"requests": progress.done, "failed": progress.failed}
        if as_table:
            marker |= {"is_table": True, "first_error": progress.first_error}
        with suppress(FileExistsError):
            self._create(f"done-{digest.hexdigest()[:16]}.json", json.dumps(marker).encode())

    def _lines_in_order(self, total: int, progress: JobProgress) -> Iterator[bytes]:
        parts = map(self._read_part, self._names(_PART))
        numbered_parts = ([(job_lines.number_of(line), line) for line in part] for part in parts)
        for line in merge_sorted(numbered_parts):
            progress.count(line)
            yield line
        if progress.done != total:
            raise OSError(f"{self.name} holds {progress.done} of its {total} lines")

    def _marker_of_output(self) -> str | None:
        """None unless the output is this job's."""
        markers = self._names(_DONE_MARKER)
        with suppress(IsADirectoryError, FileNotFoundError):
            name = f"done-{self._digest(self._store.blocks(self._output))}.json"
            return name if name in markers else None
        return None

    def _read_table_progress(self, marker: str) -> JobProgress | None:
        with suppress(ValueError):
            match json.loads(self._store.read(f"{self._folder}/{marker}")):
                case {"is_table": True, "requests": done, "failed": failed, "first_error": error}:
                    progress = JobProgress()
                    progress.done = done
                    progress.failed = failed
                    progress.first_error = error
                    return progress
        return None

    def _intact_parts(self) -> Iterator[str]:
        return filter(self._read_part, self._names(_PART))

    def _read_part(self, name: str) -> list[bytes]:
        """It has no lines if it is damaged or gone."""
        if name not in self._damaged:
            with suppress(FileNotFoundError):
                content = self._store.read(f"{self._folder}/{name}")
                if name.endswith(f"-{self._digest([content])}.jsonl"):
                    return content.splitlines(keepends=True)
                logger.warning("%s/%s is damaged or another job's; ignoring it", self.name, name)
                self._damaged.add(name)
        return []

    def _digest(self, blocks: Iterable[bytes]) -> str:
        digest = hashlib.sha256(self._manifest_bytes)
        for block in blocks:
            digest.update(block)
        return digest.hexdigest()[:16]

    def _names(self, pattern: re.Pattern[str]) -> list[str]:
        return list(filter(pattern.fullmatch, self._store.names(self._folder)))

    def _create(self, name: str, content: bytes) -> None:
        self._store.create(f"{self._folder}/{name}", [content], self._folder)

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            self._store.remove(f"{self._folder}/{name}")

    @contextmanager
    def _writing(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            problem = f"cannot write {name}: {describe_error(error)}; run again to resume"
            raise OSError(problem) from error


def read_settings(target: str) -> tuple[Manifest | None, str | None]:
    """A job's manifest and date, with nothing locked or written. Raises InvalidParameterError."""
    store, output = open_store("output", target)
    try:
        _, manifest, chat_date = _read_settings(store, f"{output}.job", f"{target}.job")
    except OSError as error:
        problem = f"cannot read {target}.job: {describe_error(error)}"
        raise InvalidParameterError("output", problem) from None
    return manifest, chat_date


def _read_settings(
    store: FileStore, folder: str, name: str
) -> tuple[bytes, Manifest | None, str | None]:
    """The manifest as it is stored and as it is read, and its date or else one added later."""
    try:
        content = store.read(f"{folder}/{_MANIFEST}")
    except FileNotFoundError:
        return b"", None, None
    manifest = Manifest.decode(content, f"{name}/{_MANIFEST}")
    chat_date = manifest.chat_date
    if not chat_date:
        file = _date_file(content)
        with suppress(FileNotFoundError):
            chat_date = decode_chat_date(store.read(f"{folder}/{file}"), f"{name}/{file}")
    return content, manifest, chat_date


def _date_file(manifest: bytes) -> str:
    """It is named after the manifest's digest, so that no other job takes it for its own."""
    return f"date-{hashlib.sha256(manifest).hexdigest()[:16]}.json"


def _lines_of(blocks: Iterable[bytes]) -> Iterator[bytes]:
    pieces: list[bytes] = []  # They are joined only once, since a line may span many blocks.
    for block in blocks:
        *line_ends, rest = block.split(b"\n")
        for line_end in line_ends:
            line = b"".join([*pieces, line_end, b"\n"])
            pieces = []
            yield line
        pieces.append(rest)
