"""Waiting for other threads and shards without starving them of a core."""

from time import CLOCK_MONOTONIC

import numpy as np
from numba import types
from numpy.typing import NDArray

from samplepool.sampling.cpu.jit import inline, kernel, routine
from samplepool.sampling.cpu.memory import Pointer, data, fetch_add, load_acquire

COUNTER_STRIDE = 16  # Each shard's counter has cache lines of its own.
# The offset from a shard's counter to the nanoseconds that it has waited. The two words after
# that are its `timespec`, since a kernel cannot allocate one.
WAITED = 8
_SPINS = 4000  # A few microseconds: most waits end within them.
_YIELDS = 4000  # A few milliseconds, after which the other side is stalled and we sleep.

_sched_yield = types.ExternalFunction("sched_yield", types.int32())
_usleep = types.ExternalFunction("usleep", types.int32(types.uint32))
_clock_gettime = types.ExternalFunction(
    "clock_gettime", types.int32(types.int32, types.CPointer(types.int64))
)


@inline
def _nanoseconds(timespec: Pointer) -> int:
    _clock_gettime(CLOCK_MONOTONIC, timespec)
    return int(timespec[0] * 1_000_000_000 + timespec[1])


@routine
def wait_for(counter: Pointer, target: int) -> None:
    """Wait until the counter reaches `target`: first spinning, then yielding, then sleeping."""
    attempts = 0
    while load_acquire(counter) < target:
        attempts += 1
        if attempts > _SPINS + _YIELDS:
            _usleep(100)
        elif attempts > _SPINS:
            _sched_yield()


@kernel
def barrier(arrivals: NDArray[np.int64], rank: int) -> None:
    """Wait until every shard has called this as often as we have, and its writes are visible."""
    own = data(arrivals) + rank * COUNTER_STRIDE
    calls = fetch_add(own) + 1
    own[WAITED] -= _nanoseconds(own + (WAITED + 1))
    for counter in range(0, len(arrivals), COUNTER_STRIDE):
        wait_for(data(arrivals) + counter, calls)
    own[WAITED] += _nanoseconds(own + (WAITED + 1))
