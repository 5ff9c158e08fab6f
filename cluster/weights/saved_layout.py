"""transformers holds some models otherwise than it saves them. It fuses a layer's experts, say."""

from collections.abc import Iterable, Iterator, Mapping
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samplepool.cluster.weights.experts import regroup_experts
from samplepool.workers.weights.model_tensors import ModelTensors
from samplepool.workers.weights.source import without_wrappers

Arrays = Iterator[tuple[str, NDArray[Any]]]


def as_saved(arrays: Iterable[tuple[str, NDArray[Any]]], model: ModelTensors) -> Arrays:
    """The tensors in the form that the checkpoint has. Raises InvalidParameterError."""
    return _by_transformers(arrays, model) if model.is_foreign else regroup_experts(arrays, model)


def _by_transformers(arrays: Iterable[tuple[str, NDArray[Any]]], model: ModelTensors) -> Arrays:
    """Put each tensor that the checkpoint lacks as `save_pretrained` would, if that has it."""
    skeleton = None
    for name, values in arrays:
        saved: dict[str, NDArray[Any]] = {}
        if not model.name_of(model.key(name)) and find_spec("torch"):
            skeleton = skeleton or _skeleton(model.config)
            saved = _convert(skeleton, name, values) if skeleton else {}
        if saved and all(model.name_of(model.key(own)) for own in saved):
            yield from saved.items()
        else:
            yield name, values


def _skeleton(config: Mapping[str, Any]) -> Any:
    """The model with no weights, or None if transformers has no such class."""
    import torch
    import transformers

    name = next(iter(config.get("architectures") or ()), "")
    if (model_class := getattr(transformers, name, None)) is None:
        return None
    with torch.device("meta"):
        return model_class(model_class.config_class.from_dict(dict(config)))


def _convert(skeleton: Any, name: str, values: NDArray[Any]) -> dict[str, NDArray[Any]]:
    import torch
    from transformers.core_model_loading import revert_weight_conversion

    # It only moves values, so they can pass as integers. torch does not know NumPy's bfloat16.
    bits = torch.from_numpy(np.require(values, requirements="W").view(f"i{values.itemsize}"))
    try:
        saved = revert_weight_conversion(skeleton, {without_wrappers(name): bits})
    except (RuntimeError, ValueError, IndexError):  # Its shape is wrong, and its name is refused.
        return {}
    return {own: part.contiguous().numpy().view(values.dtype) for own, part in saved.items()}
