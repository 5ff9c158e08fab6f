"""Model shards on NVIDIA GPUs, with kernels in Triton."""
