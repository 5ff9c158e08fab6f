"""The CPU back end: batch-invariant kernels in Numba."""
