"""The CPU sampler, and the Numba tools that the CPU model kernels share with it."""
