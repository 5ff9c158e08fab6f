"""Which of a job's requests have their line, and how they went."""

import math

from samplepool.cluster.jobs import lines as job_lines


class Tally:
    def __init__(self) -> None:
        self.done = 0  # These two include earlier runs.
        self.failed = 0
        self.tokens = 0
        self.first_error: str | None = None
        self._first_error_at = math.inf
        self._has_line = bytearray()  # A bit for each number: 122 KiB for a million.

    def __contains__(self, number: int) -> bool:
        byte, bit = divmod(number, 8)
        return byte < len(self._has_line) and bool(self._has_line[byte] >> bit & 1)

    def count(self, line: bytes) -> None:
        """Lines may come in any order, and twice."""
        number = job_lines.number_of(line)
        if number in self:
            return
        byte, bit = divmod(number, 8)
        self._has_line.extend(bytes(max(byte + 1 - len(self._has_line), 0)))
        self._has_line[byte] |= 1 << bit
        self.done += 1
        if message := job_lines.error_of(line):
            self.failed += 1
            if number < self._first_error_at:
                self._first_error_at, self.first_error = number, message
