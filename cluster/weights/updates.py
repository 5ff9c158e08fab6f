"""Check the tensors of an update against the model, and keep them."""

import difflib
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from samplepool.cluster.weights.quantized import check_part, refuse_floats, require_whole_matrices
from samplepool.cluster.weights.saved_layout import as_saved
from samplepool.cluster.weights.sources import Incoming
from samplepool.cluster.weights.spool import KeptTensor, Spool
from samplepool.cluster.weights.tensors import (
    header_of,
    is_float,
    refusal,
    require_finite,
    unusable_dtype,
)
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.weights.checkpoint import list_briefly
from samplepool.workers.weights.model_tensors import ModelTensors
from samplepool.workers.weights.source import FLOAT_TYPES, TensorHeader


def read_update(
    incoming: Incoming, model: ModelTensors, spool: Spool, complete: bool, held_as: str
) -> dict[str, KeptTensor]:
    """The tensors that it gives, by their names in the checkpoint. Raises InvalidParameterError."""
    if incoming.config is not None:
        model.refuse_other_config(incoming.config)
    kept: dict[str, KeptTensor] = {}
    given_as: dict[str, str] = {}
    for given_name, values in as_saved(incoming.arrays, model):
        refuse_floats(given_name, values, model)
        key = model.key(given_name)
        name = model.name_of(key)
        if name is None:
            if model.is_ignored(key):
                continue
            raise _unknown(given_name, model)
        _check(given_name, values, model.headers[name], held_as)
        check_part(name, values, model)
        tensor = spool.add(values)
        if kept.setdefault(name, tensor).tensor != tensor.tensor:
            problem = f"differs from {given_as[name]!r}, which is the same tensor in this model"
            raise refusal(given_name, problem)
        given_as[name] = given_name
    _complete_tied_pair(kept, model)

    if not kept:
        raise InvalidParameterError("source", "has none of the model's tensors")
    if complete and (missing := sorted(model.headers.keys() - kept.keys())):
        problem = f"ended after {len(kept)} of {len(model.headers)} tensors"
        raise InvalidParameterError("source", f"{problem}, and lacks {list_briefly(missing)}")
    require_whole_matrices(kept, model)
    return kept


def describe_tensors(kept: Mapping[str, KeptTensor], model: ModelTensors) -> dict[str, Any]:
    """What their identity is a digest of. It does not depend on how a checkpoint names them."""
    return {
        model.key(name): [one.tensor.header.dtype, one.tensor.header.shape, one.tensor.digest.hex()]
        for name, one in kept.items()
    }


def _check(name: str, values: NDArray[Any], expected: TensorHeader, held_as: str) -> None:
    if values.shape != expected.shape:
        raise refusal(name, f"has the shape {values.shape}, and the model's has {expected.shape}")
    if expected.dtype in FLOAT_TYPES:
        if not is_float(values):
            raise unusable_dtype(name, values.dtype)
        require_finite(name, values, held_as)
    elif header_of(values) != expected:
        raise refusal(name, f"has the dtype {values.dtype}, and the model's has {expected.dtype}")


def _complete_tied_pair(kept: dict[str, KeptTensor], model: ModelTensors) -> None:
    """Some checkpoints store a tied matrix twice, while a trainer has and sends only one."""
    if model.quantized.keys() & set(model.tied):
        return  # Then the two differ in their form.
    names = list(filter(None, map(model.name_of, model.tied)))
    if given := [kept[name] for name in names if name in kept]:
        for name in names:
            kept.setdefault(name, given[0])


def _unknown(name: str, model: ModelTensors) -> InvalidParameterError:
    if ".lora_" in name or "modules_to_save" in name or "original_module" in name:
        return refusal(name, "is part of a LoRA adapter; use load_lora, or merge it first")
    close = difflib.get_close_matches(name[:200], model.headers, 1)
    return refusal(name, "is no tensor of the model" + (f"; is it {close[0]!r}?" if close else ""))
