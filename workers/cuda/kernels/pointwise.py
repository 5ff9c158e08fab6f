"""Elementwise arithmetic that no other kernel takes in."""

# mypy: disable-error-code="untyped-decorator"
from dataclasses import dataclass
from typing import Literal

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from samplepool._integers import ceil_div
from samplepool.workers.cuda.kernels.activations import activate
from samplepool.workers.cuda.kernels.numerics import narrow, widen
from samplepool.workers.cuda.kernels.tiles import elementwise_tile
from samplepool.workers.cuda.target import Target
from samplepool.workers.models.ops import Activation


@dataclass(frozen=True, kw_only=True)
class Pointwise:
    """Launches `map_elements`. The result has the type of x, so logits stay float32."""

    target: Target
    divisor: float | None = None
    activation: Activation | Literal["tanh"] | None = None
    gains: torch.Tensor | None = None
    scale: float = 1

    def __call__(
        self, x: torch.Tensor, times: torch.Tensor | None = None, plus: torch.Tensor | None = None
    ) -> torch.Tensor:
        tokens, width = x.shape
        out = self.target.empty(tokens, width, dtype=x.dtype)
        rows, columns = elementwise_tile(width)
        map_elements[ceil_div(tokens, rows), ceil_div(width, columns)](
            x,
            times,
            self.gains,
            plus,
            out,
            tokens,
            width,
            *(0 if operand is None else operand.stride(0) for operand in (x, times, plus)),
            self.divisor and float(self.divisor),
            float(self.scale),
            ACTIVATION=self.activation,
            ONE_FACTOR=times is not None and times.shape[1] == 1,
            ONE_GAIN=self.gains is not None and len(self.gains) == 1,
            ROWS=rows,
            COLUMNS=columns,
            num_warps=8,
            **self.target.options,
        )
        return out


@triton.jit(do_not_specialize=["tokens"])
def map_elements(
    x: tl.tensor,
    times: tl.tensor,
    gains: tl.tensor,
    plus: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    x_stride: tl.tensor,
    times_stride: tl.tensor,
    plus_stride: tl.tensor,
    divisor: tl.tensor,
    scale: tl.tensor,
    ACTIVATION: tl.constexpr,
    ONE_FACTOR: tl.constexpr,
    ONE_GAIN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One tile of out = activation(x / divisor) * times * gains * scale + plus."""
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (token < tokens) & (column < width)
    result = widen(tl.load(x + token * x_stride + column, inside, 0.0))
    if divisor is not None:
        result /= divisor
    result = activate(result, ACTIVATION)
    if ONE_FACTOR:
        result *= widen(tl.load(times + token * times_stride, token < tokens, 0.0))
    elif times is not None:
        result *= widen(tl.load(times + token * times_stride + column, inside, 0.0))
    if ONE_GAIN:
        result *= tl.load(gains)
    elif gains is not None:
        result *= tl.load(gains + column, column < width, 0.0)
    result *= scale
    if plus is not None:
        result += widen(tl.load(plus + token * plus_stride + column, inside, 0.0))
    tl.store(out + token * width + column, narrow(result, out.dtype.element_ty), inside)
