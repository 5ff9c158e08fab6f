"""Memory that the processes of one host open by a path."""

import ctypes
import os

_CLOSE_ON_EXEC = 1


def create_region() -> str:
    """An empty region, and the path by which this user's processes can open it.

    It has no name, so it cannot clash or outlive its users, and no /dev/shm limit applies.
    """
    # Pythons that were built against an old C library, as conda-forge's is, lack `os.memfd_create`.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"samplepool", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return f"/proc/{os.getpid()}/fd/{descriptor}"
