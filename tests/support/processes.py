import contextlib
import sys
import time

import psutil

SAMPLEPOOL = [sys.executable, "-m", "samplepool"]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return value


def alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def actor_pids(pool):
    status = pool.status()
    return [status.driver_pid, *(shard.pid for shard in status.shards)]
