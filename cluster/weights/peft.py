"""Read a LoRA adapter in PEFT's format, into the form of workers/weights/adapter.py."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samplepool.cluster.weights.peft_config import AdapterConfig
from samplepool.cluster.weights.sources import Incoming
from samplepool.cluster.weights.spool import KeptTensor, Spool
from samplepool.cluster.weights.tensors import is_float, refusal, require_finite, unusable_dtype
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.models.weight import Weight
from samplepool.workers.weights.adapter import DOWN, UP
from samplepool.workers.weights.checkpoint import list_briefly
from samplepool.workers.weights.model_tensors import ModelTensors
from samplepool.workers.weights.source import without_wrappers

# In a live model's state_dict, the adapter's name follows.
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<table>embedding_)?(?P<letter>[AB])(\.[^.]+){0,2}")
_SAVED_COPY = re.compile(r"\.modules_to_save\.[^.]+")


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
    kept: dict[str, KeptTensor] = {}
    # By module: its A and B, and whether it is a table.
    factors: dict[tuple[str, bool], dict[str, NDArray[np.float32]]] = defaultdict(dict)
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
        if factor:
            module = factors[factor["module"], bool(factor["table"])]
            module[factor["letter"]] = values.astype(np.float32)
        elif not model.is_ignored(model.key(name)):
            weight = _replaced(name, values, model)
            if config.may_replace(name):
                kept[weight.role] = spool.add(values)
            elif weight.role not in model.tables:
                problem = "is the model's own, and not in the adapter's modules_to_save"
                raise refusal(given_name, f"{problem}; pass get_peft_model_state_dict(model)")
            # PEFT also saves a table that is merely adapted. A copy would not follow updates.
            elif not is_served(weight.name, values):
                kept[weight.role] = spool.add(values)

    for (module_name, is_table), pair in factors.items():
        weight = _weight(module_name, f"{module_name}.weight", model)
        down, up = _checked_factors(module_name, pair, is_table, weight)
        if len(down) > max_rank:
            problem = f"has the rank {len(down)}, and the pool's max_lora_rank is {max_rank}"
            raise refusal(module_name, problem)
        up = np.ascontiguousarray(up * np.float32(config.scale(module_name, len(down))))
        require_finite(module_name, up, held_as)
        kept[weight.role + DOWN] = spool.add(np.ascontiguousarray(down))
        kept[weight.role + UP] = spool.add(up)
    if not factors:
        raise InvalidParameterError("source", "has no lora_A and lora_B tensors")
    if config.ties_tables:
        _tie(kept, model)
    _require_whole(kept, config, model)
    return kept


def _require_whole(
    kept: Mapping[str, KeptTensor], config: AdapterConfig, model: ModelTensors
) -> None:
    """A stream may have stopped early. The config tells which tensors there have to be."""
    missing = []
    for key, weight in model.roles.items():
        module = model.full_name(key).rpartition(".")[0]
        if config.replaces(module) and weight.role not in kept:
            missing.append(weight.role)
        is_adapted = len(weight.shape) == 2 and config.adapts(module, weight.role in model.tables)
        if is_adapted and weight.role + UP not in kept:
            missing.append(f"{module}.lora_A")
    if missing:
        problem = f"lacks {list_briefly(missing)}, which the adapter's config asks for"
        raise InvalidParameterError("source", problem)


def _weight(given_name: str, name: str, model: ModelTensors) -> Weight:
    weight = model.roles.get(model.key(name))
    if weight is None:
        raise refusal(given_name, "is no part of the model; is the adapter for another?")
    return weight


def _replaced(name: str, values: NDArray[Any], model: ModelTensors) -> Weight:
    """A tensor of `modules_to_save`."""
    weight = _weight(name, name, model)
    expected = weight.shape[::-1] if weight.transposed else weight.shape
    if values.shape != expected:
        raise refusal(name, f"has the shape {values.shape}, and the model's has {expected}")
    return weight


def _checked_factors(
    module: str, pair: Mapping[str, NDArray[np.float32]], is_table: bool, weight: Weight
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """`down` and `up`. A table has a row for each token, so PEFT has its factors transposed."""
    if missing := {"A", "B"} - pair.keys():
        raise refusal(module, f"lacks its lora_{missing.pop()}")
    down, up = (pair["B"].T, pair["A"].T) if is_table else (pair["A"], pair["B"])
    fits = down.ndim == up.ndim == 2 and 0 < len(down) == up.shape[1]
    if not fits or (len(up), down.shape[1]) != weight.shape:
        shapes = f"{pair['A'].shape} and {pair['B'].shape}"
        raise refusal(module, f"has factors of {shapes}, which do not fit its {weight.shape}")
    return down, up


def _tie(kept: dict[str, KeptTensor], model: ModelTensors) -> None:
    """What the adapter does to the embedding or the output layer, it then does to both."""
    roles = [model.roles[key].role for key in model.tied]
    for suffix in ("", DOWN, UP):
        if given := [kept[role + suffix] for role in roles if role + suffix in kept]:
            for role in roles:
                kept.setdefault(role + suffix, given[0])
