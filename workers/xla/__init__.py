"""A model shard in JAX, for TPUs and for XLA's CPU devices."""
