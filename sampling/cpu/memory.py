"""Raw pointers for Numba: vector loads and stores, and atomics. Nothing is checked."""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable

from samplepool.sampling.cpu.simd import (
    FLOATS,
    LANES,
    Llvm,
    Typed,
    VectorType,
    broadcast,
    call,
    lanes_of,
    primitive,
)

Pointer = Any  # In kernels, a C pointer. `pointer[i]` and `pointer + i` count in elements.

_INT32 = ir.IntType(32)
_FLOAT_ALIGNMENT = _INT32(4)


def _type_offset(base: Llvm, offset: Llvm) -> Llvm:
    return base if isinstance(base, types.CPointer) and isinstance(offset, types.Integer) else None


def _lower_offset(context: Llvm, builder: Llvm, signature: Llvm, values: Llvm) -> Llvm:
    return builder.gep(values[0], [values[1]])


for _function in (operator.add, operator.iadd):
    type_callable(_function)(lambda _: _type_offset)
    lower_builtin(_function, types.CPointer, types.Integer)(_lower_offset)


def vector_at(builder: Llvm, base: Llvm, lane: Llvm) -> Llvm:
    return builder.bitcast(base, ir.VectorType(lane, LANES).as_pointer())


@primitive
def pointer(address: Llvm, element: Llvm) -> Typed:
    """An integer address as a pointer: `pointer(address, np.float32)`."""
    result = types.CPointer(element.instance_type)

    def emit(context: Llvm, builder: Llvm, value: Llvm, _: Llvm) -> Llvm:
        return builder.inttoptr(value, context.get_value_type(result))

    return result, emit


@primitive
def data(array: Llvm) -> Typed:
    """A pointer to an array's first element."""

    def emit(context: Llvm, builder: Llvm, value: Llvm) -> Llvm:
        return context.make_array(array)(context, builder, value).data

    return types.CPointer(array.dtype), emit


@primitive
def load(base: Llvm) -> Typed:
    """The vector that starts at a pointer, which need not be aligned."""

    def emit(context: Llvm, builder: Llvm, source: Llvm) -> Llvm:
        return builder.load(vector_at(builder, source, context.get_value_type(base.dtype)), align=1)

    return VectorType(base.dtype), emit


@primitive
def store(base: Llvm, vector: Llvm) -> Typed:
    def emit(_: Llvm, builder: Llvm, target: Llvm, value: Llvm) -> Llvm:
        return builder.store(value, vector_at(builder, target, value.type.element), align=1)

    return types.void, emit


def _first_lanes(builder: Llvm, count: Llvm) -> Llvm:
    limit = broadcast(builder, builder.trunc(count, _INT32))
    return builder.icmp_signed("<", lanes_of(range(LANES)), limit)


@primitive
def load_first(base: Llvm, count: Llvm, fill: Llvm) -> Typed:
    """Up to `count` floats, then `fill`. Memory past them is not touched."""

    def emit(context: Llvm, builder: Llvm, source: Llvm, first: Llvm, filler: Llvm) -> Llvm:
        rest = broadcast(builder, context.cast(builder, filler, fill, types.float32))
        address = vector_at(builder, source, ir.FloatType())
        mask = _first_lanes(builder, first)
        name = f"llvm.masked.load.v{LANES}f32.p0"
        return call(builder, name, rest.type, address, _FLOAT_ALIGNMENT, mask, rest)

    return FLOATS, emit


@primitive
def store_first(base: Llvm, count: Llvm, vector: Llvm) -> Typed:
    """Store up to `count` floats. Memory past them is not touched."""

    def emit(_: Llvm, builder: Llvm, target: Llvm, first: Llvm, value: Llvm) -> Llvm:
        address = vector_at(builder, target, ir.FloatType())
        mask = _first_lanes(builder, first)
        name = f"llvm.masked.store.v{LANES}f32.p0"
        return call(builder, name, ir.VoidType(), value, address, _FLOAT_ALIGNMENT, mask)

    return types.void, emit


def emit_prefetch(builder: Llvm, target: Llvm, nearest: bool = False) -> None:
    """Prefetch into the second-level cache, or with `nearest` into the first."""
    read = _INT32(0)
    level = _INT32(3 if nearest else 2)
    is_data = _INT32(1)
    line = builder.bitcast(target, cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), line, read, level, is_data)


@primitive
def prefetch(base: Llvm) -> Typed:
    """Start to bring a line into the second-level cache. Any address is safe."""
    return types.void, lambda _, builder, target: emit_prefetch(builder, target)


@primitive
def fetch_add(counter: Llvm) -> Typed:
    """Add 1 atomically, publishing this thread's writes, and return the old value."""

    def emit(_: Llvm, builder: Llvm, target: Llvm) -> Llvm:
        return builder.atomic_rmw("add", target, ir.IntType(64)(1), "acq_rel")

    return counter.dtype, emit


@primitive
def load_acquire(counter: Llvm) -> Typed:
    """Read a counter, and see the writes that `fetch_add` published with it."""
    return counter.dtype, lambda _, builder, source: builder.load_atomic(source, "acquire", 8)
