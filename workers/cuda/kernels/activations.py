"""Activation functions, in float32. Each is elementwise, so any tile gives the same bits."""

# mypy: disable-error-code="untyped-decorator"
import triton
import triton.language as tl


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """ACTIVATION is an `ops.Activation`, "tanh" or None."""
    if ACTIVATION == "silu":
        x = x / (1 + tl.exp(-x))
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh u) / 2 is the logistic function of 2u.
        x = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "sigmoid":
        x = 1 / (1 + tl.exp(-x))
    elif ACTIVATION == "tanh":  # The GPU's own instruction keeps only 11 bits.
        x = 1 - 2 / (1 + tl.exp(2 * x))
    return x


@triton.jit
def clamped_swiglu(gate: tl.tensor, up: tl.tensor, alpha: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """See `ops.ClampedSwiglu`. A NaN fails every comparison, and so stays."""
    gate = tl.where(gate > limit, limit, gate)
    up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    return gate / (1 + tl.exp(-alpha * gate)) * (up + 1)
