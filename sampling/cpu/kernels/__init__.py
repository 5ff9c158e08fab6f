"""The CPU sampler's Numba kernels. rows.py describes the arguments that they share."""
