"""The Triton sampler's kernels."""
