"""Embeddings and norms."""

# mypy: disable-error-code="untyped-decorator"
import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from samplepool._integers import ceil_div
from samplepool.workers.cuda.kernels.numerics import narrow, widen
from samplepool.workers.cuda.target import Target

_ELEMENTS = 4096  # Narrow rows share a program, up to this many values.
_IDS = 128
_LOAD_BYTES = 16  # The widest load.


@dataclass(frozen=True, kw_only=True)
class Embedding:
    """Launches `embed`. A token whose row of the table is on another shard gets zeros."""

    target: Target
    table: torch.Tensor
    first_id: int
    by_position: torch.Tensor | None

    def __call__(self, token_ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        tokens = len(token_ids)
        ids, width = self.table.shape
        out = self.target.empty(tokens, width)
        rows, columns = _block(width)
        embed[(ceil_div(tokens, rows),)](
            token_ids,
            positions,
            self.table,
            self.by_position,
            out,
            tokens,
            self.first_id,
            ids,
            WIDTH=width,
            ROWS=rows,
            COLUMNS=columns,
            num_warps=8,
            **self.target.options,
        )
        return out


@dataclass(frozen=True, kw_only=True)
class Normalization:
    """Launches `normalize`.

    The compiler chooses the order of a row's sum, so each width must get one compiled kernel only.
    """

    target: Target
    size: int
    gains: torch.Tensor | None
    bias: torch.Tensor | None
    epsilon: float

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        size = self.size
        per_load = _LOAD_BYTES // x.itemsize
        unit = math.gcd(size, per_load)
        # Columns that are aligned on some shards and not on others would get two kernels.
        if x.storage_offset() % per_load or x.stride(0) % unit:
            x = x.clone(memory_format=torch.contiguous_format)
        out = self.target.empty(*x.shape)
        groups = x.shape[1] // size
        rows, columns = _block(size)
        normalize[(ceil_div(len(x) * groups, rows),)](
            x,
            self.gains,
            self.bias,
            out,
            len(x) * groups,
            groups,
            x.stride(0) // unit,
            self.epsilon,
            UNIT=unit,
            WIDTH=size,
            ROWS=rows,
            COLUMNS=columns,
            num_warps=8,
            **self.target.options,
        )
        return out


def fill_in_tokens(token_ids: torch.Tensor, drawn: torch.Tensor) -> None:
    """Replace each negative id with its token. See `FlatBatch.drawn`."""
    fill_in[(ceil_div(len(token_ids), _IDS),)](
        token_ids, drawn, len(token_ids), drawn.stride(0), IDS=_IDS
    )


def _block(width: int) -> tuple[int, int]:
    """The rows and the columns that one program handles. Triton needs powers of two."""
    columns = 1 << (width - 1).bit_length()
    return max(_ELEMENTS // columns, 1), columns


@triton.jit(do_not_specialize=["tokens", "stride"])
def fill_in(
    token_ids: tl.tensor, drawn: tl.tensor, tokens: tl.tensor, stride: tl.tensor, IDS: tl.constexpr
) -> None:
    token = tl.program_id(0) * IDS + tl.arange(0, IDS)
    token_id = tl.load(token_ids + token, token < tokens, 0)
    found = tl.load(drawn + (-1 - token_id) * stride, token_id < 0)
    tl.store(token_ids + token, found.to(tl.int32), token_id < 0)


@triton.jit(do_not_specialize=["tokens", "first_id", "ids"])
def embed(
    token_ids: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    by_position: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    first_id: tl.tensor,
    ids: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Look up ROWS tokens in a table that starts at `first_id`, and add their positions' rows."""
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (token < tokens) & (column < WIDTH)
    row = tl.load(token_ids + token, token < tokens, 0).to(tl.int64) - first_id
    own = inside & (row >= 0) & (row < ids)
    x = widen(tl.load(table + row * WIDTH + column, own, 0.0))
    if by_position is not None:
        position = tl.load(positions + token, token < tokens, 0).to(tl.int64)
        x += widen(tl.load(by_position + position * WIDTH + column, own, 0.0))
    tl.store(out + token * WIDTH + column, narrow(x, out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows", "groups", "stride"])
def normalize(
    source: tl.tensor,
    gains: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    stride: tl.tensor,  # From token to token, in units of UNIT columns.
    epsilon: tl.tensor,
    UNIT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """RMS norm of ROWS groups of WIDTH columns, or layer norm if there is a bias."""
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    start = (row // groups).to(tl.int64) * stride * UNIT + row % groups * WIDTH
    x = widen(tl.load(source + start + column, inside, 0.0))
    gain = 1.0 if gains is None else tl.load(gains + column, column < WIDTH)
    if bias is not None:
        x = tl.where(inside, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0.0)
    x = x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + epsilon) * gain
    if bias is not None:
        x += tl.load(bias + column, column < WIDTH)
    tl.store(out + row.to(tl.int64) * WIDTH + column, narrow(x, out.dtype.element_ty), inside)
