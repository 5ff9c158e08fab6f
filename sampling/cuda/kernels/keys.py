"""The ranking as integers, so that a cutoff is one number and a maximum merges shards.

A float's order is an int32 that compares as the float does. A token's key has the order of its
logit in the high word, and a low word that falls as the id rises. A cutoff keeps the keys that
are at least as large.
"""

# mypy: disable-error-code="untyped-decorator"
import math

import triton
import triton.language as tl

from samplepool.sampling import primitives

ANY_ID = tl.constexpr(primitives.ANY_ID)
UNIT_MASS = tl.constexpr(primitives.UNIT_MASS)
LOG2_E = tl.constexpr(math.log2(math.e))
INFINITY = tl.constexpr(math.inf)

BROKEN_ORDER = tl.constexpr(0x7F800000)  # +inf, which also stands for NaN.
LOWEST_ORDER = tl.constexpr(-0x7F800000)  # The lowest finite float.
MASKED_ORDER = tl.constexpr(-0x7F800001)  # -inf
BROKEN = tl.constexpr(BROKEN_ORDER.value << 32)
UNMASKED = tl.constexpr(LOWEST_ORDER.value << 32)  # The cutoff that only -inf falls below.
EVERYTHING = tl.constexpr(MASKED_ORDER.value << 32)  # The cutoff that keeps -inf too.


@triton.jit
def order_of(value: tl.tensor) -> tl.tensor:
    bits = (value + 0.0).to(tl.int32, bitcast=True)  # The sum turns -0.0 into 0.0.
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def float_of(order: tl.tensor) -> tl.tensor:
    return (order ^ ((order >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def key_of(value: tl.tensor, token_ids: tl.tensor) -> tl.tensor:
    return (order_of(value).to(tl.int64) << 32) | (token_ids ^ ANY_ID).to(tl.uint32).to(tl.int64)


@triton.jit
def value_of(key: tl.tensor) -> tl.tensor:
    return float_of((key >> 32).to(tl.int32))


@triton.jit
def with_ties(key: tl.tensor) -> tl.tensor:
    """The cutoff that keeps this key and every token with the same logit."""
    return (key >> 32) << 32


@triton.jit
def is_valid(peak: tl.tensor) -> tl.tensor:
    """Whether a row with this peak has a token left and is not broken."""
    return (peak >= UNMASKED) & (peak < BROKEN)


@triton.jit
def log2_scale(temperature: tl.tensor) -> tl.tensor:
    """log2(e) / temperature. It is kept above 0, which would turn a logit of -inf into NaN."""
    return tl.div_rn(tl.zeros_like(temperature) + LOG2_E, tl.minimum(temperature, 1e38))


@triton.jit
def mass_of(logits: tl.tensor, peak_logit: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """The tokens' masses. They are integers, so no sum depends on its order or on the split."""
    return (tl.exp2((logits - peak_logit) * scale) * UNIT_MASS).to(tl.int64)


@triton.jit
def share_of(total: tl.tensor, share: tl.tensor) -> tl.tensor:
    wanted = tl.ceil(total.to(tl.float64) * share).to(tl.int64)
    return tl.maximum(tl.minimum(wanted, total), 1)
