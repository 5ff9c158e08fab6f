"""Check an update's tensors for the quantized matrices of a model."""

from collections.abc import Container
from typing import Any

from numpy.typing import NDArray

from samplepool.cluster.errors import blaming
from samplepool.cluster.weights.tensors import header_of, is_float, refusal
from samplepool.workers.weights.model_tensors import ModelTensors
from samplepool.workers.weights.quantized_layout import SCALES, SHAPE, matrix_name
from samplepool.workers.weights.quantized_source import check_codes, checked_scales


def refuse_floats(name: str, values: NDArray[Any], model: ModelTensors) -> None:
    parts = model.quantized.get(model.key(name))
    if parts and is_float(values):
        problem = f"is {values.dtype}, but the model's checkpoint has it quantized"
        raise refusal(name, f"{problem}; send {', '.join(parts)} as its checkpoint stores them")


def check_part(name: str, values: NDArray[Any], model: ModelTensors) -> None:
    """Refuse values that a shard would. `name` is the checkpoint's, and the header is right."""
    key = model.key(matrix_name(name))
    if key not in model.quantized:
        return
    with blaming("source"):
        check_codes(name, values)
        if name.endswith(SCALES):
            checked_scales(name, values, header_of(values).dtype)
    if name.endswith(SHAPE) and tuple(values.flat) != (shape := model.roles[key].stored_shape):
        raise refusal(name, f"says {values.tolist()}, and the model's matrix has the shape {shape}")


def require_whole_matrices(given: Container[str], model: ModelTensors) -> None:
    """New codes with the old scales would be neither the old weights nor the new."""
    for parts in model.quantized.values():
        needed = [name for name in parts if not name.endswith(SHAPE)]
        present = [name for name in needed if name in given]
        if present and (missing := [name for name in needed if name not in given]):
            raise refusal(present[0], f"is quantized, and has to come with {', '.join(missing)}")
