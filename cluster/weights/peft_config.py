"""What PEFT's adapter_config.json says: which modules an adapter changes, and at what scale."""

import math
import re
from collections.abc import Mapping
from typing import Any

from samplepool.cluster.weights.tensors import refusal
from samplepool.sampling.errors import InvalidParameterError

# Options that are applied, that the tensors themselves show, or that matter only in training.
_KNOWN_OPTIONS = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "bias"),
    *("init_lora_weights", "ensure_weight_tying", "modules_to_tie", "target_modules_to_tie"),
    *("modules_to_save", "target_modules", "exclude_modules", "fan_in_fan_out"),
    *("layers_to_transform", "layers_pattern", "lora_dropout", "task_type", "inference_mode"),
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "runtime_config"),
    *("megatron_core", "qalora_group_size", "eva_config", "target_parameters"),
}
# The other ways to begin, such as PiSSA's, also change the model's own weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class AdapterConfig:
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

    def scale(self, module: str, rank: int) -> float:
        """`rank` is that of the module's tensors. A targeted parameter goes by its own name."""
        expected = self._setting("r", "rank_pattern", module)
        if rank != expected:
            raise refusal(
                module, f"has the rank {rank}, and the adapter's config says {expected:g}"
            )
        alpha = self._setting("lora_alpha", "alpha_pattern", module)
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

    @property
    def ties_tables(self) -> bool:
        return bool(self._config.get("ensure_weight_tying"))

    def adapts(self, module: str, is_table: bool) -> bool:
        """Whether PEFT gives factors to this linear layer, embedding or output layer."""
        if self._names("exclude_modules", module) or self.replaces(module):
            return False
        targets = self._config.get("target_modules")
        if targets == "all-linear":
            return not is_table
        layers = self._config.get("layers_to_transform")
        if layers in (None, []) or isinstance(targets, str):
            return self._names("target_modules", module)
        layer = re.search(r"\.(\d+)\.", module)
        is_chosen = layer and int(layer[1]) in (layers if isinstance(layers, list) else [layers])
        return bool(is_chosen) and self._names("target_modules", module)

    def adapts_parameter(self, name: str) -> bool:
        """Whether `target_parameters` has it, as it can fused experts and routers."""
        return any(f".{name}".endswith(f".{end}") for end in self._list("target_parameters"))

    def replaces(self, module: str) -> bool:
        """Whether the adapter has to bring its own copy of this module."""
        return any(f".{name}." in f".{module}." for name in self._list("modules_to_save"))

    def may_replace(self, module: str) -> bool:
        """Earlier releases of PEFT took "norm" for "input_layernorm" too."""
        return any(f"{name}." in f"{module}." for name in self._list("modules_to_save"))

    def _names(self, option: str, module: str) -> bool:
        """The option is a regular expression, or a list of the ends of names."""
        pattern = self._config.get(option)
        if not isinstance(pattern, str):
            return any(f".{module}".endswith(f".{name}") for name in self._list(option))
        try:
            return re.fullmatch(pattern, module) is not None
        except re.error:
            raise self._error(option, "is no regular expression") from None

    def _list(self, option: str) -> list[str]:
        names = self._config.get(option) or []
        if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
            raise self._error(option, "should be a list of names")
        return names

    def _setting(self, name: str, patterns: str, module: str) -> float:
        """As in PEFT, the first pattern wins that matches the end of the module's name."""
        value: Any = self._config.get(name)
        try:
            for pattern, own in (self._config.get(patterns) or {}).items():
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    name = patterns
                    value = own
                    break
        except (re.error, AttributeError):
            raise self._error(patterns, "should map regular expressions to numbers") from None
        if type(value) not in (int, float) or not math.isfinite(value):
            raise self._error(name, "should be a number")
        return float(value)

    def _error(self, name: str, problem: str) -> InvalidParameterError:
        option = f"{name[:100]}={repr(self._config.get(name))[:100]}"
        return InvalidParameterError("source", f"the adapter's {option} {problem}")
