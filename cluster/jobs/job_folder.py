"""The folder OUTPUT.job, from which a job resumes. docs/jobs.md describes its files.

No file in it is ever changed, and a request has the same response in whichever run. So a run may
die at any moment, and two that overlap only repeat each other's work.
"""

import hashlib
import json
import logging
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from samplepool.cluster.jobs import lines as job_lines
from samplepool.cluster.jobs.disk_tables import merged
from samplepool.cluster.jobs.file_store import DRAFT, draft_in, open_store, reason
from samplepool.cluster.jobs.manifest import Manifest
from samplepool.cluster.jobs.progress import Tally
from samplepool.sampling.errors import InvalidParameterError

logger = logging.getLogger("samplepool")

_MANIFEST = "job.json"
_PART = re.compile(r"part-\d{12}-[0-9a-f]{8}-[0-9a-f]{16}\.jsonl")
_RECEIPT = re.compile(r"done-[0-9a-f]{16}\.json")


class Ledger:
    def __init__(self, target: str, cleanup: ExitStack) -> None:
        self.name, self._target = f"{target}.job", target
        self.manifest: Manifest | None = None
        self.is_complete = False
        self._store, self._output = open_store("output", target)
        self._folder = f"{self._output}.job"
        self._key = b""  # The manifest as stored. It is in every digest, so jobs never mix.
        self._is_stored = False
        self._damaged: set[str] = set()
        try:
            self._open(cleanup)
        except BlockingIOError:
            raise InvalidParameterError("output", f"another run is writing {target}") from None
        except OSError as error:
            problem = f"cannot use {self.name}: {reason(error)}"
            raise InvalidParameterError("output", problem) from None

    def saved_lines(self) -> Iterator[bytes]:
        """In no order, and some perhaps twice."""
        if self.is_complete:
            yield from _lines_of(self._store.blocks(self._output))
        else:
            for name in self._names(_PART):
                yield from self._read_part(name)

    def begin(self, manifest: Manifest) -> None:
        """It is stored with the first part, so a run that achieves nothing binds nobody."""
        self.manifest, self._key = manifest, manifest.encode()

    def commit(self, lines: list[bytes]) -> None:
        lines = sorted(lines, key=job_lines.number_of)
        content, first = b"".join(lines), job_lines.number_of(lines[0])
        # The random piece keeps a part that is run again from taking the name of a damaged one.
        name = f"part-{first:012}-{secrets.token_hex(4)}-{self._digest([content])}.jsonl"
        with self._writing(self.name):
            self._store_manifest()
            self._create(name, content)

    def publish(self, total: int) -> None:
        """Join the parts into the output, and then let them go."""
        with self._writing(self._target):
            self._store_manifest()
            try:
                if not self.is_complete:
                    self._store.create(self._output, self._joined(total), self._folder)
            except OSError:
                if not self._store.exists(self._output):
                    raise
                if not self._output_is_ours():  # If it is, another run was quicker.
                    problem = f"has appeared meanwhile; move it, and run again to use {self.name}"
                    raise InvalidParameterError("output", f"{self._target} {problem}") from None
        with suppress(OSError):  # The output is whole, and another run tidies up.
            self._remove({*self._names(DRAFT), *filter(self._read_part, self._names(_PART))})

    def _open(self, cleanup: ExitStack) -> None:
        store, taken = self._store, "exists, and is never overwritten"
        if store.exists(f"{self._output}.partial"):
            problem = "it records no settings, so it cannot be resumed: move it away"
            raise InvalidParameterError("output", f"{self._target}.partial {taken}; {problem}")
        if store.exists(self._output) and not self._names(_RECEIPT):
            raise InvalidParameterError("output", f"{self._target} {taken}")
        if store.claim(self._folder, cleanup):
            self._remove(self._names(DRAFT))
        with suppress(FileNotFoundError):
            self._key, self._is_stored = store.read(f"{self._folder}/{_MANIFEST}"), True
            self.manifest = Manifest.decode(self._key, f"{self.name}/{_MANIFEST}")
        # Parts go only after the output has come, so they are looked for before it.
        was_finished = self._names(_RECEIPT) and not any(map(self._read_part, self._names(_PART)))
        if store.exists(self._output):
            self.is_complete = self._output_is_ours()
            if not self.is_complete:
                raise InvalidParameterError("output", f"{self._target} {taken}")
            return
        if was_finished and self.manifest:  # Its output was taken away, so the name is free again.
            self._remove([_MANIFEST, *self._names(_RECEIPT)])
            self.manifest, self._is_stored = None, False
        probe = draft_in(self._folder)  # Better to fail now than after the model has loaded.
        store.create(probe, [b"\n"], self._folder)
        store.remove(probe)

    def _store_manifest(self) -> None:
        if not self._is_stored:
            with suppress(FileExistsError):
                self._create(_MANIFEST, self._key)
            if self._store.read(f"{self._folder}/{_MANIFEST}") != self._key:
                problem = f"another run began {self._target} meanwhile; run again to resume it"
                raise InvalidParameterError("output", problem)
            self._is_stored = True

    def _joined(self, total: int) -> Iterator[bytes]:
        """The output's lines. Its receipt is stored after the last, and so before it appears."""
        parts = map(self._read_part, self._names(_PART))
        digest, tally = hashlib.sha256(self._key), Tally()
        for line in merged([(job_lines.number_of(x), x) for x in part] for part in parts):
            digest.update(line)
            tally.count(line)
            yield line
        if tally.done != total:
            raise OSError(f"{self.name} holds {tally.done} of its {total} lines")
        receipt = json.dumps({"requests": tally.done, "failed": tally.failed}).encode()
        with suppress(FileExistsError):
            self._create(f"done-{digest.hexdigest()[:16]}.json", receipt)

    def _output_is_ours(self) -> bool:
        receipts = self._names(_RECEIPT)
        with suppress(IsADirectoryError, FileNotFoundError):
            return f"done-{self._digest(self._store.blocks(self._output))}.json" in receipts
        return False

    def _read_part(self, name: str) -> list[bytes]:
        if name not in self._damaged:
            with suppress(FileNotFoundError):
                content = self._store.read(f"{self._folder}/{name}")
                if name.endswith(f"-{self._digest([content])}.jsonl"):
                    return content.splitlines(keepends=True)
                logger.warning("%s/%s is damaged or another job's; ignoring it", self.name, name)
                self._damaged.add(name)
        return []

    def _digest(self, blocks: Iterable[bytes]) -> str:
        digest = hashlib.sha256(self._key)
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
            raise OSError(f"cannot write {name}: {reason(error)}; run again to resume") from error


def _lines_of(blocks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for block in blocks:
        *whole, rest = (rest + block).split(b"\n")
        yield from (line + b"\n" for line in whole)
