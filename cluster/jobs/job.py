"""A batch job: JSON lines in, and one JSON line out for each, in order."""

import codecs
import io
import json
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from samplepool.cluster.jobs import lines as job_lines
from samplepool.cluster.jobs.lines import Line
from samplepool.cluster.openai_requests import load_object, read_request
from samplepool.cluster.outputs import RequestOutput
from samplepool.cluster.pool import Pool
from samplepool.cluster.records import Record
from samplepool.sampling.errors import InvalidParameterError

MAX_LINE_CHARACTERS = 16 << 20

_ESCAPE = "samplepool-escape"
# Python's surrogateescape gives up on some bytes of UTF-16. A lone surrogate marks the line as bad.
codecs.register_error(_ESCAPE, lambda error: ("\udcff", getattr(error, "end", 0)))


@dataclass
class Tally:
    done: int = 0
    failed: int = 0
    tokens: int = 0
    first_error: str | None = None


class Job:
    """Opens its files at once, so that a wrong path is reported before a model is loaded.

    Output goes to OUT.partial and takes its name only when it is complete.
    """

    def __init__(self, source: Path, target: Path) -> None:
        self.partial = target.with_name(f"{target.name}.partial")
        self._target = target
        for path in (target, self.partial):
            if os.path.lexists(path):
                raise InvalidParameterError("output", f"{path} exists, and is never overwritten")
        with ExitStack() as files:
            raw = files.enter_context(_open("input", source, "rb"))
            encoding = json.detect_encoding(raw.peek(4)[:4])
            self._source = io.TextIOWrapper(raw, encoding, errors=_ESCAPE)
            self.total: int | None = None  # Unknown for a pipe.
            if raw.seekable():
                self.total = sum(1 for _ in self._lines())
                self._source.seek(0)
            self._sink = files.enter_context(_open("output", self.partial, "xb"))
            self._files = files.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        empty = self._sink.tell() == 0
        self._files.close()
        if empty:
            self.partial.unlink(missing_ok=True)

    def run(
        self, pool: Pool, defaults: Mapping[str, Any], on_progress: Callable[[Tally], None]
    ) -> Tally:
        """`defaults` fills in the sampling fields that a line leaves out."""
        tally, tokenizer = Tally(), pool._admission.tokenizer
        lines: deque[Line] = deque()
        with closing(pool._in_order(self._requests(pool, defaults, lines))) as results:
            for result in results:
                if isinstance(result, RequestOutput):
                    entry = job_lines.answer(lines.popleft(), pool.model, result, tokenizer)
                    tally.tokens += sum(len(output.token_ids) for output in result.outputs)
                else:
                    entry = job_lines.refusal(lines.popleft(), result)
                # A lone surrogate from the input comes out as the JSON escape that it came in as.
                text = json.dumps(entry, ensure_ascii=False).translate(_LINE_BREAKS)
                self._sink.write(text.encode(errors="backslashreplace") + b"\n")
                self._sink.flush()
                tally.done += 1
                if entry["error"]:
                    tally.failed += 1
                    tally.first_error = tally.first_error or entry["error"]["message"]
                on_progress(tally)
        os.fsync(self._sink.fileno())
        if os.path.lexists(self._target):
            problem = f"{self._target} has appeared meanwhile; the results are in {self.partial}"
            raise InvalidParameterError("output", problem)
        self.partial.rename(self._target)
        return tally

    def _requests(
        self, pool: Pool, defaults: Mapping[str, Any], lines: deque[Line]
    ) -> Iterator[Record | InvalidParameterError]:
        named: set[str] = set()
        for number, text in self._lines():
            line = Line(number, str(number))
            request: Record | InvalidParameterError
            try:
                if len(text) > MAX_LINE_CHARACTERS:
                    raise InvalidParameterError("line", f"is over {MAX_LINE_CHARACTERS} characters")
                entry = load_object(text, "line")
                is_named = entry.get("custom_id") is not None
                line = Line(number, job_lines.take_custom_id(entry, number))
                if is_named:  # A repeat would share its seed, and could not be told apart.
                    if line.custom_id in named:
                        raise InvalidParameterError("custom_id", "an earlier line has the same one")
                    named.add(line.custom_id)
                asked = read_request(job_lines.body_of(entry), defaults)
                line = Line(number, line.custom_id, asked.is_chat, asked.echo)
                request = asked.admit(pool, line.custom_id)
            except InvalidParameterError as error:
                request = error
            lines.append(line)
            yield request

    def _lines(self) -> Iterator[tuple[int, str]]:
        """The lines that are not blank, numbered as an editor would. Overlong ones are cut."""
        number = 0
        while text := self._source.readline(MAX_LINE_CHARACTERS + 1):
            number, rest = number + 1, text
            while rest and not rest.endswith("\n"):
                rest = self._source.readline(MAX_LINE_CHARACTERS)
            if text.strip():
                yield number, text.removeprefix("\ufeff")  # Joined files have marks in between.


# Legal inside a JSON string, but some readers split lines at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def _open(field: str, path: Path, mode: str) -> Any:
    try:
        return path.open(mode)
    except OSError as error:
        raise InvalidParameterError(field, f"cannot open {path}: {error.strerror}") from None
