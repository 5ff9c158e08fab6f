"""The noise of ../noise.py as Triton device functions."""

# mypy: disable-error-code="untyped-decorator"
import triton
import triton.language as tl

from samplepool.sampling import noise

KEY_PARITY = tl.constexpr(noise.KEY_PARITY)
FIRST_MULTIPLIER = tl.constexpr(noise.MULTIPLIERS[0])
SECOND_MULTIPLIER = tl.constexpr(noise.MULTIPLIERS[1])
BELOW_ONE = tl.constexpr(noise.LARGEST_FLOAT32_BELOW_ONE)
# Five bits a rotation, since Triton cannot index a tuple with a loop's counter in every version.
ROTATIONS = tl.constexpr(sum(bits << 5 * index for index, bits in enumerate(noise.ROTATIONS)))


@triton.jit
def stream_key(
    seed_low: tl.tensor, seed_high: tl.tensor, choice: tl.tensor, position: tl.tensor
) -> tl.tuple:
    first, second, third = seed_low, seed_high, seed_low ^ seed_high ^ KEY_PARITY
    left, right = choice + first, position + second
    for group in tl.static_range(5):
        for index in tl.static_range(4):
            left = left + right
            right = _rotate(right, (ROTATIONS >> 5 * (group % 2 * 4 + index)) & 31) ^ left
        first, second, third = second, third, first
        left, right = left + first, right + second + (group + 1)
    return left, right


@triton.jit
def _rotate(word: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    return (word << bits) | (word >> (32 - bits))


@triton.jit
def _mix(word: tl.tensor) -> tl.tensor:
    word = (word ^ (word >> 16)) * FIRST_MULTIPLIER
    word = (word ^ (word >> 15)) * SECOND_MULTIPLIER
    return word ^ (word >> 16)


@triton.jit
def token_bits(left: tl.tensor, right: tl.tensor, token_ids: tl.tensor) -> tl.tensor:
    return _mix(_mix(token_ids ^ left) + right)


@triton.jit
def uniform32(bits: tl.tensor) -> tl.tensor:
    return tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, BELOW_ONE)


@triton.jit
def gumbel(bits: tl.tensor) -> tl.tensor:
    """Within about 1e-6 of the noise in float64, at both ends."""
    uniform = uniform32(bits)
    rest = 1 - uniform
    # Near 0, the factor undoes the rounding of `rest`. Near 1, the other end's bits are exact.
    low = uniform < 0.5
    waiting = -tl.log(tl.where(low, rest, uniform32(bits ^ 0xFFFFFFFF)))
    factor = tl.div_rn(uniform, tl.where(low & (rest < 1), 1 - rest, uniform))
    return -tl.log(tl.where(rest < 1, waiting * factor, uniform))
