"""The sampler for XLA's devices, written in JAX.

filters.py, kernels.py, ranking.py, mass.py and maths.py are traced and run on the devices.
graphs.py compiles them for fixed shapes, and pipeline.py calls those graphs from the host, for a
tile (a fixed number of rows) at a time.
"""
