"""Integer helpers for kernels, which cannot call those of `samplepool._integers`."""

from samplepool.sampling.cpu.jit import inline


@inline
def ceil_div(dividend: int, divisor: int) -> int:
    """Only compiled code can call this."""
    return -(-dividend // divisor)
