import time

import psutil
from processes import alive, wait_until

from samplepool.cluster.runtime.local_head import LocalHead


def test_a_refusal_does_not_wait_for_the_head_to_boot_and_leaves_none_of_it():
    head = LocalHead()
    try:
        process = psutil.Process(head._process.pid)
        wait_until(process.children)
        process.suspend()  # As a boot that takes long.
        started = [process, *process.children(recursive=True)]
    finally:
        before = time.monotonic()
        head.stop()
    assert time.monotonic() - before < 5
    wait_until(lambda: not any(alive(one.pid) for one in started), 20)
