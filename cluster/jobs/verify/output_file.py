"""A job's output, read without trust. Its lines wait on disk until their requests come up."""

import gzip
import io
import json
import re
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

from samplepool.cluster.jobs.disk_tables import temporary_table
from samplepool.cluster.jobs.file_store import describe_error, open_store
from samplepool.cluster.jobs.inputs.input_file import open_seekable
from samplepool.cluster.jobs.tables.output_table import table_format
from samplepool.cluster.jobs.verify.report import LineFinding
from samplepool.cluster.limits import MAX_OUTPUT_LINE_BYTES
from samplepool.sampling.errors import InvalidParameterError

_ID = re.compile(r"batch_req_([0-9]{1,18})")
_LONGEST_LINE = 4 * MAX_OUTPUT_LINE_BYTES  # Another program may have escaped its text.
_COLUMNS = "(line INTEGER PRIMARY KEY, number INTEGER UNIQUE, id BLOB, text TEXT, problem TEXT)"


class OutputLine(NamedTuple):
    line_number: int
    fields: dict[str, Any]
    problem: str | None  # What is wrong with its place in the file.

    @property
    def body(self) -> dict[str, Any]:
        """Empty if it has none."""
        match self.fields:
            case {"response": {"body": dict(body)}}:
                return body
        return {}


class OutputFile:
    """Reads the file at once. Raises InvalidParameterError if it cannot, or if it is no output."""

    def __init__(self, name: str, cleanup: ExitStack) -> None:
        self.first_created: int | None = None  # The Unix time of its earliest response.
        self._database: sqlite3.Connection = cleanup.enter_context(temporary_table(_COLUMNS))
        self._last_number = 0
        line_number = 0
        try:
            for line_number, text in enumerate(_lines(name), 1):
                if text.strip():
                    self._add(line_number, text.removeprefix("\ufeff"))
        except (OSError, EOFError, zlib.error) as error:
            problem = f"cannot read {name}: {describe_error(error)}"
            raise InvalidParameterError("output", problem) from None
        if not self._last_number and any(self.leftovers()):
            problem = f"none of the {line_number} lines of {name} is a line of a job's output"
            raise InvalidParameterError("output", problem)

    def take(self, number: int) -> OutputLine | None:
        """Remove the line of the request with this number, and return it."""
        query = "SELECT line, text, problem FROM items WHERE number = ?"
        found = self._database.execute(query, [number]).fetchone()
        if found is None:
            return None
        line_number, text, problem = found
        self._database.execute("DELETE FROM items WHERE line = ?", [line_number])
        return OutputLine(line_number, json.loads(text), problem)

    def leftovers(self) -> Iterator[LineFinding]:
        """The lines that have not been taken."""
        query = "SELECT line, number, id, problem FROM items ORDER BY line"
        for line_number, number, custom_id, problem in self._database.execute(query):
            reason = problem if number is None else f"the input has no request {number}"
            custom_id = custom_id and custom_id.decode(errors="surrogatepass")
            yield LineFinding(line_number=line_number, custom_id=custom_id, reason=reason)

    def _add(self, line_number: int, text: str) -> None:
        fields = _parse(text)
        match = _ID.fullmatch(str(fields.get("id")))
        if not match:
            self._insert(line_number, None, fields, "", "it is not a line of a job's output")
            return
        number = int(match[1])
        query = "SELECT line FROM items WHERE number = ?"
        if earlier := self._database.execute(query, [number]).fetchone():
            problem = f"line {earlier[0]} answers request {number} already"
            self._insert(line_number, None, fields, "", problem)
            return
        misplaced = None
        if number < self._last_number:
            misplaced = f"it is out of order: request {number} follows request {self._last_number}"
        self._last_number = number
        self._insert(line_number, number, fields, text, misplaced)
        body = OutputLine(line_number, fields, None).body
        created = body.get("created", body.get("created_at"))
        if type(created) is int and 0 < created < 2**33:
            self.first_created = min(created, self.first_created or created)

    def _insert(
        self, line: int, number: int | None, fields: dict[str, Any], text: str, problem: str | None
    ) -> None:
        own_id = fields.get("custom_id")
        custom_id = own_id.encode(errors="surrogatepass") if isinstance(own_id, str) else None
        values = [line, number, custom_id, text, problem]
        self._database.execute("INSERT INTO items VALUES (?, ?, ?, ?, ?)", values)


def _lines(name: str) -> Iterator[str]:
    """A line that is too long is cut short, and so is not JSON."""
    with ExitStack() as cleanup:
        file = open_seekable(*open_store("output", name), cleanup)
        raw: Any = cleanup.enter_context(open(file.fileno(), "rb", closefd=False))
        if raw.peek(2).startswith(b"\x1f\x8b"):
            raw = gzip.GzipFile(fileobj=raw)
        if table_format(name) and not raw.peek(1).startswith(b"{"):
            problem = "is a table, and only JSON lines record all that a check needs"
            raise InvalidParameterError("output", f"{name} {problem}")
        encoding = json.detect_encoding(raw.peek(4)[:4])
        text = cleanup.enter_context(io.TextIOWrapper(raw, encoding, "replace"))
        while line := text.readline(_LONGEST_LINE):
            yield line
            while line and not line.endswith("\n"):
                line = text.readline(_LONGEST_LINE)


def _parse(text: str) -> dict[str, Any]:
    """Empty unless it is an object. Readers differ on a key that is given twice."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(parsed := dict(pairs)) < len(pairs):
            raise ValueError
        return parsed

    try:
        fields = json.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}
