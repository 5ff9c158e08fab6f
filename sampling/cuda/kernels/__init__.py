"""The CUDA sampler's Triton kernels. Read keys.py and rows.py first: the others build on them."""
