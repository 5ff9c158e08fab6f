"""The Numba kernels of a forward pass, and the formats of what they read."""
