"""How much memory this machine, or this container, has left, and how to give some back."""

import contextlib
import ctypes
import platform
from pathlib import Path

import psutil

# A container's limit, and the entry of memory.stat for what it cannot reclaim: cgroup 2, then 1.
_CGROUP_FILES = (
    (Path("/sys/fs/cgroup/memory.max"), "anon"),
    (Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"), "total_rss"),
)
GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def free_memory() -> int:
    """In bytes: the least of what the machine has available and what its cgroup still allows."""
    free: int = psutil.virtual_memory().available
    for limit_file, used_name in _CGROUP_FILES:
        with contextlib.suppress(OSError, KeyError, ValueError):  # Absent, or the limit is "max".
            stat = limit_file.with_name("memory.stat").read_text()
            used = dict(line.split() for line in stat.splitlines())[used_name]
            free = min(free, int(limit_file.read_text()) - int(used))
    return max(free, 0)


def trim_heap() -> None:
    """Return to the system the freed memory that the C library keeps for later."""
    if GLIBC:
        GLIBC.malloc_trim(0)
