"""Vectors of 16 lanes for Numba, with the usual operators. Scalars spread over all lanes.

LLVM maps a vector to one AVX-512, two AVX2 or four NEON registers. Lanes never depend on that
choice, and reductions use one fixed tree, so all three compute the same bits.
"""

# mypy: disable-error-code="misc"
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
ALL_LANES = 2**LANES - 1  # A full mask, as `set_lanes` gives it.

Vector = Any  # In kernels, a value of a VectorType.
Llvm = Any  # A value, type, builder or context of llvmlite's or Numba's.
Typed = tuple[Any, Callable[..., Llvm]] | None  # A result's type, and the code that makes it.


class VectorType(types.Type):
    def __init__(self, element: Llvm) -> None:
        self.element = element
        super().__init__(f"Vector({element})")


class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Llvm, vector: VectorType) -> None:
        lane = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, LANES))


register_model(VectorType)(_VectorModel)
FLOATS = VectorType(types.float32)
MASK = VectorType(types.boolean)


def primitive(define: Callable[..., Typed]) -> Callable[..., Any]:
    """Turn `define` into a function that kernels can call, made of LLVM instructions.

    When a kernel is compiled, `define` gets the Numba types of the call's arguments. It returns the
    result's type and a function `emit(context, builder, *values)` that generates the code.
    """

    def typer(_: Llvm, *kinds: Llvm) -> Llvm:
        if len(kinds) == 1 and isinstance(kinds[0], types.StarArgTuple | types.StarArgUniTuple):
            kinds = tuple(kinds[0])
        typed = define(*kinds)
        if typed is None:
            return None
        result, emit = typed

        def generate(context: Llvm, builder: Llvm, _: Llvm, packed: Llvm) -> Llvm:
            value = emit(context, builder, *cgutils.unpack_tuple(builder, packed[0]))
            return context.get_dummy_value() if result == types.void else value

        return result(types.StarArgTuple.from_types(kinds)), generate

    typer.__name__ = define.__name__
    compiled: Callable[..., Any] = intrinsic(typer)
    return compiled


def lanes_of(values: Any) -> Llvm:
    """A constant vector of 32-bit integers."""
    listed = list(values)
    return ir.Constant(ir.VectorType(ir.IntType(32), len(listed)), listed)


def broadcast(builder: Llvm, scalar: Llvm) -> Llvm:
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    first = builder.insert_element(empty, scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, empty, lanes_of([0] * LANES))


def call(builder: Llvm, name: str, result: Llvm, *values: Llvm) -> Llvm:
    """Emit a call to the LLVM intrinsic `name`, whose result has the type `result`."""
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def emit_fma(builder: Llvm, *values: Llvm) -> Llvm:
    return call(builder, f"llvm.fma.v{LANES}f32", values[0].type, *values)


def _spread(context: Llvm, builder: Llvm, kinds: Llvm, values: Llvm) -> list[Llvm]:
    """The values as vectors: a scalar is cast to the first vector's type and put in every lane."""
    element = _first_vector(kinds).element
    return [
        value
        if isinstance(kind, VectorType)
        else broadcast(builder, context.cast(builder, value, kind, element))
        for kind, value in zip(kinds, values, strict=True)
    ]


def _first_vector(kinds: Llvm) -> Llvm:
    return next((kind for kind in kinds if isinstance(kind, VectorType)), None)


def _define_operator(name: str, emit: Callable[..., Llvm], compares: bool = False) -> None:
    def typer(left: Llvm, right: Llvm) -> Llvm:
        vector = _first_vector((left, right))
        if vector is None or (_first_vector((right, left)) != vector):
            return None
        return MASK if compares else vector

    def lower(context: Llvm, builder: Llvm, signature: Llvm, values: Llvm) -> Llvm:
        element = _first_vector(signature.args).element
        return emit(builder, element, *_spread(context, builder, signature.args, values))

    for function in {getattr(operator, name), getattr(operator, f"i{name.rstrip('_')}", None)}:
        if function is not None:
            type_callable(function)(lambda _: typer)
            lower_builtin(function, VectorType, VectorType)(lower)
            lower_builtin(function, VectorType, types.Number)(lower)
            lower_builtin(function, types.Number, VectorType)(lower)


def _instruction(
    on_floats: str, on_signed: str, on_unsigned: str, *lead: str
) -> Callable[..., Llvm]:
    """An emitter that picks one of three builder methods by the lanes' type."""

    def emit(builder: Llvm, element: Llvm, left: Llvm, right: Llvm) -> Llvm:
        on_integers = on_signed if getattr(element, "signed", False) else on_unsigned
        method = getattr(builder, on_floats if element == types.float32 else on_integers)
        return method(*lead, left, right)

    return emit


for _name, _instructions in {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "truediv": ("fdiv", "", ""),
    "and_": ("", "and_", "and_"),
    "or_": ("", "or_", "or_"),
    "xor": ("", "xor", "xor"),
    "lshift": ("", "shl", "shl"),
    "rshift": ("", "ashr", "lshr"),
}.items():
    _define_operator(_name, _instruction(*_instructions))
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():
    _compare = _instruction("fcmp_ordered", "icmp_signed", "icmp_unsigned", _symbol)
    _define_operator(_name, _compare, compares=True)


@primitive
def splat(scalar: Llvm) -> Typed:
    """A vector with `scalar` in every lane."""
    return VectorType(scalar), lambda _, builder, value: broadcast(builder, value)


@primitive
def lane_numbers() -> Typed:
    """The vector 0, 1, ..., 15."""
    return VectorType(types.int32), lambda *_: lanes_of(range(LANES))


@primitive
def lane(vector: Llvm, index: Llvm) -> Typed:
    return vector.element, lambda _, builder, *values: builder.extract_element(*values)


@primitive
def fma(*kinds: Llvm) -> Typed:
    """a * b + c, rounded once."""

    def emit(context: Llvm, builder: Llvm, *values: Llvm) -> Llvm:
        return emit_fma(builder, *_spread(context, builder, kinds, values))

    return FLOATS, emit


@primitive
def where(mask: Llvm, *kinds: Llvm) -> Typed:
    """As `np.where`, lane by lane."""

    def emit(context: Llvm, builder: Llvm, chosen: Llvm, *values: Llvm) -> Llvm:
        return builder.select(chosen, *_spread(context, builder, kinds, values))

    return _first_vector(kinds), emit


@primitive
def view(vector: Llvm, element: Llvm) -> Typed:
    """The same bits as another type."""
    result = VectorType(element.instance_type)

    def emit(context: Llvm, builder: Llvm, value: Llvm, _: Llvm) -> Llvm:
        return builder.bitcast(value, context.get_value_type(result))

    return result, emit


@primitive
def convert(vector: Llvm, element: Llvm) -> Typed:
    """Convert between float32 and int32, truncating, or from int32 to int64."""
    result = VectorType(element.instance_type)
    if vector == FLOATS:
        instruction = "fptosi"
    elif result == FLOATS:
        instruction = "sitofp"
    else:
        instruction = "sext"

    def emit(context: Llvm, builder: Llvm, value: Llvm, _: Llvm) -> Llvm:
        return getattr(builder, instruction)(value, context.get_value_type(result))

    return result, emit


@primitive
def set_lanes(mask: Llvm) -> Typed:
    """The lanes that are set in a mask, as an integer with lane 0 in the lowest bit."""

    def emit(_: Llvm, builder: Llvm, value: Llvm) -> Llvm:
        return builder.zext(builder.bitcast(value, ir.IntType(LANES)), ir.IntType(64))

    return types.int64, emit


@primitive
def mask_of(bits: Llvm) -> Typed:
    """The inverse of `set_lanes`. Higher bits are dropped."""

    def emit(context: Llvm, builder: Llvm, value: Llvm) -> Llvm:
        low_bits = builder.trunc(value, ir.IntType(LANES))
        return builder.bitcast(low_bits, context.get_value_type(MASK))

    return MASK, emit


@primitive
def count_bits(bits: Llvm) -> Typed:
    return bits, lambda _, builder, value: builder.ctpop(value)


@primitive
def lowest_bit(bits: Llvm) -> Typed:
    """The position of the lowest set bit. `bits` must not be 0."""
    return bits, lambda _, builder, value: builder.cttz(value, cgutils.true_bit)


def _fold(builder: Llvm, vector: Llvm, combine: Callable[[Llvm, Llvm], Llvm]) -> Llvm:
    """Combine the lower half of the lanes with the upper half until one lane is left."""
    while (count := vector.type.count) > 1:
        lower = builder.shuffle_vector(vector, vector, lanes_of(range(count // 2)))
        upper = builder.shuffle_vector(vector, vector, lanes_of(range(count // 2, count)))
        vector = combine(lower, upper)
    return builder.extract_element(vector, ir.IntType(32)(0))


@primitive
def sum_lanes(vector: Llvm) -> Typed:
    def emit(_: Llvm, builder: Llvm, value: Llvm) -> Llvm:
        return _fold(builder, value, builder.fadd if vector == FLOATS else builder.add)

    return vector.element, emit


@primitive
def max_lanes(vector: Llvm) -> Typed:
    def emit(_: Llvm, builder: Llvm, value: Llvm) -> Llvm:
        def larger(left: Llvm, right: Llvm) -> Llvm:
            return builder.select(builder.fcmp_ordered(">", left, right), left, right)

        return _fold(builder, value, larger)

    return vector.element, emit
