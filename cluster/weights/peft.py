"""Read a LoRA adapter in PEFT's format, into the form of workers/weights/adapter.py."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samplepool.cluster.weights.experts import fused_tensor, regroup_factors, shape_of_separate
from samplepool.cluster.weights.peft_config import AdapterConfig
from samplepool.cluster.weights.peft_targets import require_whole
from samplepool.cluster.weights.saved_layout import as_saved
from samplepool.cluster.weights.sources import Incoming
from samplepool.cluster.weights.spool import KeptTensor, Spool
from samplepool.cluster.weights.tensors import is_float, refusal, require_finite, unusable_dtype
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.models.weight import Weight
from samplepool.workers.weights.adapter import DOWN, UP, LowRank
from samplepool.workers.weights.model_tensors import ModelTensors
from samplepool.workers.weights.source import without_wrappers

# In a live model's state_dict, the adapter's name follows.
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<table>embedding_)?(?P<letter>[AB])(\.[^.]+){0,2}")
_SAVED_COPY = re.compile(r"\.modules_to_save\.[^.]+")

_Pair = dict[str, NDArray[np.float32]]  # A module's factors, by their letters A and B.


class _Module(NamedTuple):
    name: str
    is_table: bool


def read_adapter(
    incoming: Incoming,
    model: ModelTensors,
    spool: Spool,
    *,
    max_rank: int,
    held_as: str,
    is_served: Callable[[str, NDArray[Any]], bool],
) -> dict[str, KeptTensor]:
    """Raises InvalidParameterError unless the adapter is whole, and fits the model.

    `is_served` tells whether the model's tensor of that name has those values now.
    """
    config = AdapterConfig(incoming.config or {})
    pairs: dict[_Module, _Pair] = defaultdict(dict)
    kept: dict[str, KeptTensor] = {}
    others = _set_factors_aside(incoming, model, pairs, held_as)
    for name, values in as_saved(others, model):
        weight = _replaced(name, values, model)
        if config.may_replace(name):
            kept[weight.role] = spool.add(values)
        elif weight.role not in model.tables:
            problem = "is the model's own, and not in the adapter's modules_to_save"
            raise refusal(name, f"{problem}; pass get_peft_model_state_dict(model)")
        # PEFT also saves a table that is merely adapted. A copy would not follow updates.
        elif not is_served(weight.name, values):
            kept[weight.role] = spool.add(values)

    factors: dict[str, LowRank] = {}
    for module, pair in pairs.items():
        key, low_rank = _read_factors(module, pair, config, model)
        if factors.setdefault(key, low_rank) is not low_rank:
            raise refusal(module.name, "is given twice; pass the tensors of one adapter")
        require_finite(module.name, low_rank.up, held_as)
    if not factors:
        raise InvalidParameterError("source", "has no lora_A and lora_B tensors")
    for key, (down, up) in regroup_factors(factors, model).items():
        role = model.roles[key].role
        if (rank := up.shape[-1]) > max_rank:
            problem = f"has the rank {rank}, and the pool's max_lora_rank is {max_rank}"
            raise refusal(role.removesuffix(".weight"), problem)
        kept[role + DOWN] = spool.add(np.ascontiguousarray(down))
        kept[role + UP] = spool.add(np.ascontiguousarray(up))
    if config.ties_tables:
        _tie(kept, model)
    require_whole(kept.keys(), [module.name for module in pairs], config, model)
    return kept


def _set_factors_aside(
    incoming: Incoming, model: ModelTensors, pairs: dict[_Module, _Pair], held_as: str
) -> Iterator[tuple[str, NDArray[Any]]]:
    """Add the factors to `pairs`, and yield the other tensors that a forward pass reads."""
    seen = set()
    for given_name, values in incoming.arrays:
        if not is_float(values):
            raise unusable_dtype(given_name, values.dtype)
        require_finite(given_name, values, held_as)
        name = _SAVED_COPY.sub("", without_wrappers(given_name))
        factor = _FACTOR.fullmatch(name)
        key = factor.group("module", "letter") if factor else model.key(name)
        if key in seen:
            raise refusal(given_name, "is given twice; pass the tensors of one adapter")
        seen.add(key)
        if model.is_ignored(model.key(f"{factor['module']}.weight" if factor else name)):
            continue
        if factor:
            module = _Module(factor["module"], is_table=bool(factor["table"]))
            pairs[module][factor["letter"]] = values.astype(np.float32)
        else:
            yield name, values


def _replaced(name: str, values: NDArray[Any], model: ModelTensors) -> Weight:
    """A tensor of `modules_to_save`."""
    weight = model.roles.get(model.key(name))
    if weight is None:
        raise _no_part(name)
    if values.shape != (expected := weight.stored_shape):
        raise refusal(name, f"has the shape {values.shape}, and the model's has {expected}")
    return weight


def _no_part(name: str) -> InvalidParameterError:
    return refusal(name, "is no part of the model; is the adapter for another?")


def _read_factors(
    module: _Module, pair: _Pair, config: AdapterConfig, model: ModelTensors
) -> tuple[str, LowRank]:
    """The key of the tensor that they change, and the factors with the adapter's scale in them."""
    name = module.name
    key = model.key(f"{name}.weight")
    path = "".join(model.split_name(f"{name}.")).removesuffix(".")  # With no wrappers.
    # A module of experts has two tensors. Only their factors' shapes tell which is meant.
    candidates = (key, *(key.removesuffix("weight") + own for own in ("gate_up_proj", "down_proj")))
    fused = list(filter(None, (fused_tensor(own, model) for own in candidates)))
    shape = model.roles[key].shape if key in model.roles else shape_of_separate(key, model)
    if not (fused or shape):
        raise _no_part(name)
    if missing := {"A", "B"} - pair.keys():
        raise refusal(name, f"lacks its lora_{missing.pop()}")
    # A table has a row for each token, so PEFT has its factors transposed.
    down, up = (pair["B"].T, pair["A"].T) if module.is_table else (pair["A"], pair["B"])
    is_pair = down.ndim == up.ndim == 2 and 0 < len(down) == up.shape[1]
    product = (len(up), down.shape[1]) if is_pair else ()

    for tensor in fused:
        experts, outputs, inputs = tensor.shape
        if product == (outputs, inputs) and len(down) % experts == 0:
            # In A, PEFT puts an expert's ranks together, and in B a rank's experts.
            down = down.reshape(experts, -1, inputs)
            up = up.reshape(outputs, -1, experts).transpose(2, 0, 1)
            scale = config.scale(f"{path}.{tensor.key.rpartition('.')[2]}", up.shape[-1])
            return tensor.key, LowRank(down, up * np.float32(scale))
    if fused or product != shape:
        shapes = f"{pair['A'].shape} and {pair['B'].shape}"
        own = " or ".join(str(tensor.shape) for tensor in fused) or shape
        raise refusal(name, f"has factors of {shapes}, which do not fit its {own}")
    target = f"{path}.weight" if config.adapts_parameter(f"{path}.weight") else path
    return key, LowRank(down, up * np.float32(config.scale(target, len(down))))


def _tie(kept: dict[str, KeptTensor], model: ModelTensors) -> None:
    """What the adapter does to the embedding or the output layer, it then does to both."""
    roles = [model.roles[key].role for key in model.tied]
    for suffix in ("", DOWN, UP):
        if given := [kept[role + suffix] for role in roles if role + suffix in kept]:
            for role in roles:
                kept.setdefault(role + suffix, given[0])
