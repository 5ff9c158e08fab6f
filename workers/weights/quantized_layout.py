"""Which tensors of a checkpoint hold a quantized matrix, and whether they fit its config.

For a matrix that an architecture calls `w`:

| Scheme | Codes | Scales | Others |
|---|---|---|---|
| FP8 | w | w_scale_inv or w_scale | |
| Integers, one to a byte | w | w_scale | w_zero_point |
| Integers in words | w_packed | w_scale | w_zero_point, w_shape |
| MXFP4 | w_blocks | w_scales | |
"""

from collections.abc import Sequence, Set
from dataclasses import dataclass

from samplepool._integers import ceil_div
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.models.quantization import MXFP4_GROUP, Scheme
from samplepool.workers.weights.quantized import CODE_BITS
from samplepool.workers.weights.source import FLOAT_TYPES, WeightSource

SHAPE = "_shape"
_CODES = ("_packed", "_blocks")
SCALES = ("_scale_inv", "_scale", "_scales")
_ZERO_POINTS = "_zero_point"
_SUFFIXES = (*_CODES, *SCALES, _ZERO_POINTS, SHAPE)
EXPONENT_TYPES = ("U8", "F8_E8M0")  # Scales of these types are 2 ** (byte - 127).
# What quantizing the activations or the KV cache would take.
ACTIVATION_SUFFIXES = (
    "activation_scale",
    *(
        f".{tensor}_{parameter}"
        for tensor in ("input", "output", "q", "k", "v", "kv")
        for parameter in ("scale", "zero_point")
    ),
)


@dataclass(frozen=True, kw_only=True)
class QuantizedLayout:
    scheme: Scheme
    codes: str  # This and the next two are names of tensors.
    scales: str
    zero_points: str | None
    experts: tuple[int, ...]  # The axes before the matrix's own.
    rows: int
    inputs: int
    block: tuple[int, int]  # The rows and the inputs that share a scale.

    @property
    def grid(self) -> tuple[int, int]:
        """How many scales one matrix has."""
        return ceil_div(self.rows, self.block[0]), ceil_div(self.inputs, self.block[1])

    @property
    def is_transposed(self) -> bool:
        """gpt-oss stores float experts as [inputs, outputs], and MXFP4 ones the other way round."""
        return self.scheme.code_type == "fp4"

    @property
    def float_shape(self) -> tuple[int, ...]:
        """That of the tensor in a checkpoint that is not quantized."""
        own = (self.inputs, self.rows) if self.is_transposed else (self.rows, self.inputs)
        return *self.experts, *own


def matrix_name(name: str) -> str:
    """The name of the matrix that a tensor is part of, if it is part of a quantized one."""
    return next((name.removesuffix(end) for end in _SUFFIXES if name.endswith(end)), name)


def quantized_matrices(names: Set[str]) -> dict[str, list[str]]:
    """By its name, each matrix that has more tensors than a float one, with all of those."""
    matrices: dict[str, list[str]] = {}
    for name in sorted(names):
        matrix = matrix_name(name)
        if matrix != name and any(matrix + end in names for end in ("", *_CODES)):
            matrices.setdefault(matrix, [matrix] if matrix in names else []).append(name)
    return matrices


def float_names(names: Set[str]) -> frozenset[str]:
    """The names that a quantized checkpoint's tensors would have in a float one."""
    matrices = quantized_matrices(names)
    others = set(names).difference(*matrices.values())
    plain = (name for name in others if not name.endswith(ACTIVATION_SUFFIXES))
    return frozenset({*plain, *matrices})


def find_layout(source: WeightSource, name: str, schemes: Sequence[Scheme]) -> QuantizedLayout:
    """Raises InvalidParameterError unless the matrix's tensors fit exactly one of the schemes."""
    fitting: dict[object, QuantizedLayout] = {}
    problems = []
    for scheme in schemes:
        try:
            layout = _layout(source, name, scheme)
        except InvalidParameterError as error:
            problems.append(error.problem)
        else:
            fitting[scheme.code_type, layout.block] = layout
    if not fitting:
        raise InvalidParameterError("model", "; or else ".join(dict.fromkeys(problems)))
    if len(fitting) > 1:
        problem = f"the tensors of {name} fit several of the schemes in its quantization_config"
        raise InvalidParameterError("model", problem)
    return fitting.popitem()[1]


def _layout(source: WeightSource, name: str, scheme: Scheme) -> QuantizedLayout:
    codes, shape = _find_codes(source, name, scheme)
    *experts, rows, inputs = shape
    block_rows, group = scheme.block
    scales = next((name + end for end in SCALES if name + end in source.names), None)
    if scales is None:
        raise InvalidParameterError("model", f"the checkpoint lacks the scales of {codes}")
    layout = QuantizedLayout(
        scheme=scheme,
        codes=codes,
        scales=scales,
        zero_points=name + _ZERO_POINTS if scheme.has_zero_points else None,
        experts=tuple(experts),
        rows=rows,
        inputs=inputs,
        block=(min(block_rows or rows, rows), min(group or inputs, inputs)),
    )
    _require(source, scales, (*FLOAT_TYPES, *EXPONENT_TYPES), (*experts, *layout.grid))
    if layout.zero_points:
        _check_zero_points(source, layout.zero_points, layout)
    used = {codes, scales, layout.zero_points, name + SHAPE}
    for other in (name + end for end in ("", *_SUFFIXES)):
        if other in source.names and other not in used:
            problem = f"the quantization_config has no use for the tensor {other}"
            raise InvalidParameterError("model", problem)
    return layout


def _find_codes(source: WeightSource, name: str, scheme: Scheme) -> tuple[str, tuple[int, ...]]:
    """The tensor that has the codes, and their number along each axis."""
    if scheme.code_type == "fp4":
        codes = name + "_blocks"
        shape = _require(source, codes, ("U8",))
        if len(shape) != 4 or shape[-1] != MXFP4_GROUP // 2 or 0 in shape:
            problem = f"has shape {shape}, which is not [experts, outputs, groups, 16]"
            raise InvalidParameterError("model", f"{codes} {problem}")
        return codes, (*shape[:2], shape[2] * MXFP4_GROUP)
    if scheme.in_words:
        codes = name + "_packed"
        _require(source, name + SHAPE, ("I32", "I64"))
        shape = tuple(source.read_whole(name + SHAPE).reshape(-1)[:4].tolist())
    else:
        codes = name
        shape = _require(source, codes, ("F8_E4M3" if scheme.code_type == "fp8" else "I8",))
    if len(shape) not in (2, 3) or min(shape) < 1:
        raise InvalidParameterError("model", f"{name} has shape {shape}, and so is no matrix")
    if scheme.in_words:
        _require(source, codes, ("I32",), (*shape[:-1], _words(shape[-1], scheme)))
    return codes, shape


def _check_zero_points(source: WeightSource, name: str, layout: QuantizedLayout) -> None:
    """They have a byte each, or are packed into words along the rows."""
    rows, groups = layout.grid
    _require(source, name, ("I8", "I32") if layout.scheme.in_words else ("I8",))
    if source.header(name).dtype == "I32":
        rows = _words(rows, layout.scheme)
    _require(source, name, ("I8", "I32"), (*layout.experts, rows, groups))


def _words(codes: int, scheme: Scheme) -> int:
    return ceil_div(codes * CODE_BITS[scheme.code_type], 32)


def _require(
    source: WeightSource, name: str, dtypes: Sequence[str], shape: tuple[int, ...] | None = None
) -> tuple[int, ...]:
    """Returns the tensor's shape, which may lack the last axes of `shape` if those have size 1."""
    if name not in source.names:
        raise InvalidParameterError("model", f"the checkpoint lacks {name}")
    header = source.header(name)
    if header.dtype not in dtypes:
        raise _mismatch(name, f"is stored as {header.dtype}", " or ".join(dtypes))
    if shape is not None and header.shape + (1,) * (len(shape) - len(header.shape)) != shape:
        raise _mismatch(name, f"has shape {header.shape}", shape)
    return header.shape


def _mismatch(name: str, found: str, implied: object) -> InvalidParameterError:
    problem = f"{name} {found}, but the quantization_config implies {implied}"
    return InvalidParameterError("model", problem)
