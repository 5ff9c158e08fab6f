"""The sampler for NVIDIA GPUs, written in Triton.

The host describes a step in tables of records (records.py, layout.py) and uploads them. Kernels
read all that varies from those tables, so the launches (launches.py) can be replayed as CUDA
graphs. step.py puts the two together.
"""
