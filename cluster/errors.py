"""The errors of a pool that cannot do its work."""


class PoolError(RuntimeError):
    """The pool could not start, cannot restart its workers, or is closed."""


class PoolBusyError(PoolError):
    """The queue is full. Nothing was started, and the same call may succeed later."""


class NoRoomError(PoolError):
    """The cluster has no place for a replica at the moment."""


class RayGoneError(RuntimeError):
    """Unlike a PoolError, it is nothing that restarting a replica could mend."""
