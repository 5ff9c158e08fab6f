"""The sampler for XLA's devices, written in JAX."""
