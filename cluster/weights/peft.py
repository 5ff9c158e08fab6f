"""Read a LoRA adapter in PEFT's format, into the form of workers/weights/adapter.py."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samplepool.cluster.weights.sources import Incoming
from samplepool.cluster.weights.spool import KeptTensor, Spool
from samplepool.cluster.weights.tensors import is_float, refusal, require_finite, unusable_dtype
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.models.ops import Weight
from samplepool.workers.weights.adapter import DOWN, UP
from samplepool.workers.weights.model_tensors import ModelTensors
from samplepool.workers.weights.source import without_wrappers

# Options that are applied, that the tensors themselves show, or that matter only in training.
_KNOWN_OPTIONS = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "bias"),
    *("init_lora_weights", "ensure_weight_tying", "modules_to_tie", "target_modules_to_tie"),
    *("modules_to_save", "target_modules", "exclude_modules", "fan_in_fan_out"),
    *("layers_to_transform", "layers_pattern", "lora_dropout", "task_type", "inference_mode"),
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "runtime_config"),
    *("megatron_core", "qalora_group_size", "eva_config"),
}
# The other ways to begin, such as PiSSA's, also change the model's own weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
# In a live model's state_dict, the adapter's name follows.
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<table>embedding_)?(?P<letter>[AB])(\.[^.]+){0,2}")


class _Scales:
    """Raises InvalidParameterError, by name, for a variant of LoRA that is not implemented."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = config
        unsupported = [
            name for name, value in config.items() if value and name not in _KNOWN_OPTIONS
        ]
        if str(config.get("peft_type", "LORA")).upper() != "LORA":
            unsupported.insert(0, "peft_type")
        if config.get("bias") not in (None, "none"):
            unsupported.append("bias")
        if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
            unsupported.append("init_lora_weights")
        if unsupported:
            raise self._error(unsupported[0], "is not supported; merge such an adapter instead")
        if not isinstance(config.get("use_rslora"), bool | None):
            raise self._error("use_rslora", "should be true or false")

    def of(self, module: str, rank: int) -> float:
        """`rank` is that of the module's tensors."""
        expected = self._setting("r", "rank_pattern", module)
        if rank != expected:
            raise refusal(module, f"has the rank {rank}, and the adapter's config says {expected}")
        alpha = self._setting("lora_alpha", "alpha_pattern", module)
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

    def _setting(self, name: str, patterns: str, module: str) -> float:
        """As in PEFT, the first pattern wins that matches the end of the module's name."""
        value = self._config.get(name)
        try:
            for pattern, own in (self._config.get(patterns) or {}).items():
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    name = patterns
                    value = own
                    break
        except (re.error, AttributeError):
            raise self._error(patterns, "should map regular expressions to numbers") from None
        if type(value) not in (int, float) or not math.isfinite(value):  # type: ignore[arg-type]
            raise self._error(name, "should be a number")
        return value  # type: ignore[return-value]

    def _error(self, name: str, problem: str) -> InvalidParameterError:
        option = f"{name[:100]}={repr(self._config.get(name))[:100]}"
        return InvalidParameterError("source", f"the adapter's {option} {problem}")


def read_adapter(
    incoming: Incoming, model: ModelTensors, spool: Spool, max_rank: int, held_as: str
) -> dict[str, KeptTensor]:
    """Raises InvalidParameterError unless the adapter is whole, and fits the model."""
    config = incoming.config or {}
    scales = _Scales(config)
    kept: dict[str, KeptTensor] = {}
    # By module: its A and B, and whether it is a table.
    factors: dict[tuple[str, bool], dict[str, NDArray[np.float32]]] = defaultdict(dict)
    seen = set()
    for name, values in incoming.arrays:
        if not is_float(values):
            raise unusable_dtype(name, values.dtype)
        require_finite(name, values, held_as)
        factor = _FACTOR.fullmatch(without_wrappers(name))
        key = factor.group("module", "letter") if factor else model.key(name)
        if key in seen:
            raise refusal(name, "is given twice; pass the tensors of one adapter")
        seen.add(key)
        if factor:
            module = factors[factor["module"], bool(factor["table"])]
            module[factor["letter"]] = values.astype(np.float32)
        elif not model.is_ignored(model.key(name)):
            weight = _replaced(name, values, model)
            kept[weight.role] = spool.add(values)

    for (module_name, is_table), pair in factors.items():
        weight = _weight(module_name, f"{module_name}.weight", model)
        down, up = _checked_factors(module_name, pair, is_table, weight)
        if len(down) > max_rank:
            problem = f"has the rank {len(down)}, and the pool's max_lora_rank is {max_rank}"
            raise refusal(module_name, problem)
        up = np.ascontiguousarray(up * np.float32(scales.of(module_name, len(down))))
        require_finite(module_name, up, held_as)
        kept[weight.role + DOWN] = spool.add(np.ascontiguousarray(down))
        kept[weight.role + UP] = spool.add(up)
    if not factors:
        raise InvalidParameterError("source", "has no lora_A and lora_B tensors")
    if config.get("ensure_weight_tying"):
        _tie(kept, model)
    return kept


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
