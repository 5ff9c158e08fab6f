"""The noise of sampling/noise.py as Triton device functions."""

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
    first = seed_low
    second = seed_high
    third = seed_low ^ seed_high ^ KEY_PARITY
    left = choice + first
    right = position + second
    for group in tl.static_range(5):
        for index in tl.static_range(4):
            left = left + right
            right = _rotate(right, (ROTATIONS >> 5 * (group % 2 * 4 + index)) & 31) ^ left
        first, second, third = second, third, first
        left = left + first
        right = right + second + (group + 1)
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
    """Gumbel noise in float32, within about 1e-6 of the noise in float64 at both ends."""
    uniform = uniform32(bits)
    rest = 1 - uniform
    # This needs -log(1 - uniform). For a uniform near 0, `factor` undoes the rounding of `rest`.
    # For one near 1, the inverted bits give 1 - uniform more exactly than a subtraction.
    low = uniform < 0.5
    exponential = -tl.log(tl.where(low, rest, uniform32(bits ^ 0xFFFFFFFF)))
    factor = tl.div_rn(uniform, tl.where(low & (rest < 1), 1 - rest, uniform))
    return -tl.log(tl.where(rest < 1, exponential * factor, uniform))
