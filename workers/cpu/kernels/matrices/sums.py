"""The running sums of a tile of floats, and which columns of a panel they are for."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from samplepool.sampling.cpu.simd import LANES, Llvm, emit_fma, lanes_of
from samplepool.workers.cpu.kernels.matrices.bfloat16 import emit_pair_products
from samplepool.workers.cpu.kernels.matrices.emission import RowCursors
from samplepool.workers.cpu.kernels.matrices.formats import QUAD

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INT64 = ir.IntType(64)


class Columns(NamedTuple):
    """The 16 columns of a panel that one vector has: 8 from `first`, and 8 from `second`."""

    first: int
    second: int

    def load(self, builder: Llvm, line: Llvm) -> Llvm:
        parts = [builder.load(address, align=1) for address in self._addresses(builder, line)]
        return builder.shuffle_vector(parts[0], parts[-1], lanes_of(range(LANES)))

    def store(self, builder: Llvm, line: Llvm, values: Llvm) -> None:
        addresses = self._addresses(builder, line)
        lanes = LANES // len(addresses)
        for start, address in zip(range(0, LANES, lanes), addresses, strict=True):
            part = builder.shuffle_vector(values, values, lanes_of(range(start, start + lanes)))
            builder.store(part, address, align=1)

    def pick(self, builder: Llvm, halves: Sequence[Llvm]) -> Llvm:
        """From a line's two vectors. LLVM then drops the code for the other columns."""
        columns = (start + at for start in self for at in range(LANES // 2))
        return builder.shuffle_vector(*halves, lanes_of(columns))

    def _addresses(self, builder: Llvm, line: Llvm) -> list[Llvm]:
        starts = self[:1] if self.second == self.first + LANES // 2 else self
        kind = ir.VectorType(ir.FloatType(), LANES // len(starts)).as_pointer()
        return [builder.bitcast(builder.gep(line, [_INT64(start)]), kind) for start in starts]


HALVES = Columns(0, 8), Columns(16, 24)
# A stored word has outputs c and c + 16, so each of these decodes only its own words.
STORED_HALVES = Columns(0, 16), Columns(8, 24)


class Sums:
    """Emits the code for a tile's running sums, which stay in registers until `finish`.

    `arguments` are `tile.multiply`'s x, stride, sums, sums_stride and resume.
    """

    def __init__(
        self,
        builder: Llvm,
        height: int,
        arguments: Sequence[Llvm],
        columns: Sequence[Columns],
        takes_pairs: bool = False,
    ) -> None:
        x, stride, sums, sums_stride, resume = arguments
        self._builder = builder
        self._height = height
        self._takes_pairs = takes_pairs
        self._rows = RowCursors(builder, x, stride, height)
        rows = (builder.gep(sums, [builder.mul(sums_stride, _INT64(row))]) for row in range(height))
        self._places = list(product(rows, columns))
        self._running = [cgutils.alloca_once(builder, _FLOATS) for _ in self._places]
        with builder.if_else(resume) as (resuming, starting):
            with resuming:
                for total, (row, half) in zip(self._running, self._places, strict=True):
                    builder.store(half.load(builder, row), total)
            with starting:
                for total in self._running:
                    builder.store(_FLOATS(None), total)

    def add(self, line: Sequence[Llvm], column: int) -> None:
        """Add one line of weights, times each row's word at `column` of the current quad."""
        builder = self._builder
        multiply_add = emit_pair_products if self._takes_pairs else emit_fma
        for row in range(self._height):
            factor = self._rows.spread(row, column)
            for total, half in zip(self._running[len(line) * row :], line, strict=False):
                builder.store(multiply_add(builder, factor, half, builder.load(total)), total)

    def advance(self) -> None:
        """Move on to the next quad of inputs."""
        self._rows.advance(QUAD // 2 if self._takes_pairs else QUAD)

    def finish(self) -> None:
        for total, (row, half) in zip(self._running, self._places, strict=True):
            half.store(self._builder, row, self._builder.load(total))
