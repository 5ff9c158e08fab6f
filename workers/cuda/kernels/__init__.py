"""The Triton kernels of a forward pass, each beside the class that launches it."""
