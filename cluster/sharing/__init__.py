"""A pool that is used from other processes."""
