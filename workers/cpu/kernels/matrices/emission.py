"""What the tiles of floats and of integers share, as they emit their LLVM code."""

from collections.abc import Iterator, Sequence
from itertools import product

from llvmlite import ir
from numba.core import cgutils

from samplepool.sampling.cpu.simd import Llvm, broadcast

_INT64 = ir.IntType(64)


class RowCursors:
    """Walks along all of a tile's rows of inputs at once."""

    def __init__(self, builder: Llvm, x: Llvm, stride: Llvm, height: int) -> None:
        self._builder = builder
        self._stride = stride
        # A cursor serves three rows, which x86 can address from it with no arithmetic.
        firsts = (builder.mul(stride, _INT64(row)) for row in range(0, height, 3))
        self._cursors = [cgutils.alloca_once_value(builder, builder.gep(x, [at])) for at in firsts]

    def spread(self, row: int, column: int) -> Llvm:
        """The word that is `column` ahead of a row's cursor, in every lane."""
        builder = self._builder
        offset = builder.add(builder.mul(self._stride, _INT64(row % 3)), _INT64(column))
        address = builder.gep(builder.load(self._cursors[row // 3]), [offset])
        return broadcast(builder, builder.load(address))

    def advance(self, words: int) -> None:
        """LLVM would derive all the cursors from one, if it could see them."""
        builder = self._builder
        for cursor in self._cursors:
            moved = builder.gep(builder.load(cursor), [_INT64(words)])
            builder.store(emit_hidden(builder, moved), cursor)


def emit_hidden(builder: Llvm, address: Llvm) -> Llvm:
    """The same address, through empty assembly that hides from LLVM where it came from."""
    same = ir.FunctionType(address.type, [address.type])
    return builder.asm(same, "", "=r,0", [address], side_effect=False)


def emit_choice(
    builder: Llvm, rows: Llvm, heights: Sequence[int], kind: Llvm, kinds: Sequence[int]
) -> Iterator[tuple[int, int]]:
    """Yields each (height, kind) with the builder inside the branch that is taken for it."""
    done = builder.append_basic_block()
    for one, height in product(kinds, heights):
        matches = builder.icmp_unsigned("==", kind, kind.type(one))
        fits = builder.icmp_signed("<=", rows, _INT64(height))
        with builder.if_then(builder.and_(matches, fits)):
            yield height, one
            builder.branch(done)
    builder.branch(done)
    builder.position_at_end(done)
