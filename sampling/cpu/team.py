"""Threads that run one kernel together."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Team:
    """Runs a kernel on the calling thread and `size - 1` helpers, by default one thread a core.

    Kernels claim their tasks from an atomic counter. A helper that wakes late does less, and one
    that never got a core is not waited for, which matters when cores are shared.
    """

    def __init__(self, size: int | None = None) -> None:
        self.size = size or usable_cores()
        self._helpers = ThreadPoolExecutor(max(self.size - 1, 1), "samplepool-kernel")

    def run(self, kernel: Callable[..., None], threads: int, *arguments: object) -> None:
        """Call `kernel(*arguments)` on up to `threads` threads."""
        helpers = range(min(threads, self.size) - 1)
        started = [self._helpers.submit(kernel, *arguments) for _ in helpers]
        try:
            kernel(*arguments)
        finally:
            for helper in started:
                if not helper.cancel():
                    helper.result()
