import triton
import triton.language as tl

from samplepool.sampling.cuda.kernels.noise import stream_key, token_bits, uniform32


@triton.jit
def fill(columns, bits_out, uniforms_out, count: tl.constexpr):
    at = tl.arange(0, count)
    low = tl.load(columns + at)
    high = tl.load(columns + count + at)
    choice = tl.load(columns + 2 * count + at)
    position = tl.load(columns + 3 * count + at)
    left, right = stream_key(low, high, choice, position)
    bits = token_bits(left, right, tl.load(columns + 4 * count + at))
    tl.store(bits_out + at, bits)
    tl.store(uniforms_out + at, uniform32(bits))
