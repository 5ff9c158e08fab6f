"""Waiting for other threads and shards without starving them of a core."""

import numpy as np
from numba import types
from numpy.typing import NDArray

from samplepool.sampling.cpu.jit import kernel, routine
from samplepool.sampling.cpu.memory import Pointer, data, fetch_add, load_acquire

COUNTER_STRIDE = 16  # Each shard's counter has cache lines of its own.
_SPINS = 4000  # A few microseconds: most waits end within them.
_YIELDS = 4000  # A few milliseconds, after which the other side is stalled and we sleep.

_sched_yield = types.ExternalFunction("sched_yield", types.int32())
_usleep = types.ExternalFunction("usleep", types.int32(types.uint32))


@routine
def wait_for(counter: Pointer, target: int) -> None:
    attempts = 0
    while load_acquire(counter) < target:
        attempts += 1
        if attempts > _SPINS + _YIELDS:
            _usleep(100)
        elif attempts > _SPINS:
            _sched_yield()


@kernel
def meet(arrivals: NDArray[np.int64], rank: int) -> None:
    """Wait until every shard has called this as often as we have, and its writes are visible."""
    meetings = fetch_add(data(arrivals) + rank * COUNTER_STRIDE) + 1
    for counter in range(0, len(arrivals), COUNTER_STRIDE):
        wait_for(data(arrivals) + counter, meetings)
