"""The error for a pool that cannot do its work."""


class PoolError(RuntimeError):
    """The pool could not start, has lost a worker, or is closed."""
