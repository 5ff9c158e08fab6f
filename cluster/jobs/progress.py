"""Which of a job's requests have their line, and how they went."""

import math
from typing import Any

from samplepool.cluster.jobs import lines as job_lines


class JobProgress:
    """`number in progress` tells whether that request has its output line."""

    def __init__(self) -> None:
        self.done = 0  # Earlier runs are included here and in `failed`.
        self.failed = 0
        self.tokens = 0  # Generated in this run.
        self.first_error: str | None = None
        self._first_error_number = math.inf
        self._has_line = bytearray()  # A bit for each number: 122 KiB for a million.

    def __contains__(self, number: Any) -> bool:
        byte, bit = divmod(number, 8)
        return byte < len(self._has_line) and bool(self._has_line[byte] >> bit & 1)

    def count(self, line: bytes) -> None:
        """Lines may come in any order, and twice."""
        number = job_lines.number_of(line)
        if number in self:
            return
        byte, bit = divmod(number, 8)
        if byte >= len(self._has_line):
            self._has_line.extend(bytes(byte + 1 - len(self._has_line)))
        self._has_line[byte] |= 1 << bit
        self.done += 1
        if message := job_lines.error_of(line):
            self.failed += 1
            if number < self._first_error_number:
                self._first_error_number = number
                self.first_error = message
