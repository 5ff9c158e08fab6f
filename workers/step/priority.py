"""Let a thread's work give way to the steps."""

import os
import threading

_NICENESS = 10  # It gets about a tenth of a core that a step also wants, and all of an idle one.


def lower_priority(thread: threading.Thread | None = None) -> None:
    """By default that of the calling thread. On Linux each thread has its own."""
    thread_id = (thread or threading.current_thread()).native_id
    assert thread_id is not None
    os.setpriority(os.PRIO_PROCESS, thread_id, os.getpriority(os.PRIO_PROCESS, 0) + _NICENESS)
