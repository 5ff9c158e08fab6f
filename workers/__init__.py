"""Model shards, and the Ray actor around one."""
