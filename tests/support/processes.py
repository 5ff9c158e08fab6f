import contextlib
import sys
import time

import psutil
import ray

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


def reserved():
    """How many placement groups and actors there are."""
    groups = ray.util.placement_group_table().values()
    actors = ray._private.state.actors().values()
    return sum(g["state"] != "REMOVED" for g in groups), sum(a["State"] != "DEAD" for a in actors)
