"""The tensors that a model has, and the other names that a trainer may know them by."""

import re
from collections.abc import Mapping, Set
from typing import Any

from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.models import architecture_for
from samplepool.workers.models.architecture import Architecture
from samplepool.workers.models.config import ModelConfig
from samplepool.workers.models.ops_log import OpsLog
from samplepool.workers.models.quantization import read_quantization
from samplepool.workers.models.split import Split
from samplepool.workers.models.weight import Weight
from samplepool.workers.weights.quantized_layout import (
    ACTIVATION_SUFFIXES,
    float_names,
    quantized_matrices,
)
from samplepool.workers.weights.source import WeightSource, without_wrappers
from samplepool.workers.weights.store import SIDE_HEADS

_HEAD = "lm_head.weight"
# Keys of a config that differ between two saves of one model.
_BOOKKEEPING = ("_name_or_path", "dtype", "torch_dtype", "transformers_version", "use_cache")
_BASE_LAYER = re.compile(r"\.base_layer(?=\.)")  # PEFT adds one for each wrapper.
# Parts of names in checkpoints, and what a key has for each. Most follow transformers' memory.
_RENAMED = {
    ".block_sparse_moe.": ".mlp.",  # Mixtral and Granite.
    ".w1.weight": ".gate_proj.weight",
    ".w2.weight": ".down_proj.weight",
    ".w3.weight": ".up_proj.weight",
    ".input_linear.weight": ".experts.gate_up_proj",
    ".output_linear.weight": ".experts.down_proj",
    ".router.layer.": ".router.",
    "embed_out.": "lm_head.",  # GPT-NeoX.
}


class ModelTensors:
    """It reads the headers of the pool's first checkpoint, which may be written over later.

    Of a model that only vLLM runs, every tensor in the checkpoint counts. So it does if the model
    `is_ours` in no group of the pool.
    """

    def __init__(
        self, config: Mapping[str, Any], source: WeightSource, is_ours: bool = True
    ) -> None:
        self.config = config
        self.roles: dict[str, Weight] = {}  # By key: what an adapter may change.
        self.tables: set[str] = set()  # The roles of the embeddings and the output layer.
        self.quantized: dict[str, list[str]] = {}  # By a quantized matrix's key: its tensors.
        model = _own_architecture(config, source.names) if is_ours else None
        self.architecture = model
        self.is_foreign = model is None
        self._prefix = f"{model.base_prefix}." if model else "model."
        self._prefixes = [self._prefix]
        if model and model.multimodal_class:
            self._prefixes.append("language_model.")
        self._log = model.log() if model else None
        routers = self._log.routers if self._log else []
        self.expert_count = routers[0].logits.weight.shape[0] if routers else 0  # In one layer.
        self.routers = {self.key(router.logits.weight.role) for router in routers}
        names = source.names
        if model and self._log:
            self.tables = {*model.table_names, *(table.role for table in self._log.tables)}
            self.roles = {self.key(weight.role): weight for weight in self._log.weights}
            matrices = quantized_matrices(names) if model.quantization else {}
            self.quantized = {
                key: matrices[weight.name]
                for key, weight in self.roles.items()
                if weight.name in matrices
            }
            read = {weight.name for weight in self._log.weights}.union(*self.quantized.values())
            names = names & read
        self.headers = {name: source.header(name) for name in sorted(names)}
        self._names = {self.key(name): name for name in names}

        # The keys of the embedding and the output layer, if the config ties them.
        self.tied: tuple[str, ...] = ()
        if model and model.is_tied:
            self.tied = tuple(map(self.key, model.table_names))
        elif not model and _HEAD not in self._names:
            embeddings = [key for key in self._names if key.endswith("embed_tokens.weight")]
            self.tied = (*embeddings, _HEAD) if len(embeddings) == 1 else ()
        for key, twin in zip(self.tied, reversed(self.tied), strict=True):
            if key not in self._names and twin in self._names:
                self._names[key] = self._names[twin]

    def key(self, name: str) -> str:
        """One form for all names of a tensor, such as `layers.0.mlp.up_proj.bias`."""
        key = self.split_name(name)[1]
        if self.architecture:
            for stored, renamed in _RENAMED.items():
                key = key.replace(stored, renamed)
        return key

    def split_name(self, name: str) -> tuple[str, str]:
        """The path to the text model that a name begins with, and the rest, with no wrappers."""
        name = _BASE_LAYER.sub("", without_wrappers(name))
        rest = name
        while prefix := next(filter(rest.startswith, self._prefixes), None):
            rest = rest.removeprefix(prefix)
        return name.removesuffix(rest), rest

    def full_name(self, key: str) -> str:
        """Its name in transformers' model with a head."""
        return key if key == _HEAD else self._prefix + key

    def name_of(self, key: str) -> str | None:
        """The checkpoint's name for it. Both of two tied matrices may have the same one."""
        return self._names.get(key)

    def is_ignored(self, key: str) -> bool:
        """Whether a model may have this tensor, though no forward pass reads it."""
        if key.startswith(SIDE_HEADS) or (self.quantized and key.endswith(ACTIVATION_SUFFIXES)):
            return True
        if self.architecture:
            return self.architecture.ignores(self.full_name(key))
        return key.endswith("rotary_emb.inv_freq")

    def refuse_other_config(self, config: Mapping[str, Any]) -> None:
        """An update changes weights only, so a checkpoint has to compute as the model does."""
        if self._log is None:
            is_same = config.get("model_type") == self.config.get("model_type")
        else:
            other = _own_architecture(config, self.headers.keys())
            log = other.log() if other else OpsLog()
            is_same = (log.calls, log.weights) == (self._log.calls, self._log.weights)
            if other and self.architecture:
                is_same &= set(other.quantization) == set(self.architecture.quantization)
        if not is_same:
            keys = sorted({*config, *self.config}.difference(_BOOKKEEPING))
            differing = [key for key in keys if config.get(key) != self.config.get(key)]
            problem = f"its config is another model's: it differs in {', '.join(differing[:8])}"
            raise InvalidParameterError("source", f"{problem}; start a new pool for it")


def _own_architecture(config: Mapping[str, Any], names: Set[str]) -> Architecture | None:
    try:
        if read_quantization(ModelConfig(config)):
            names = float_names(names)
        return architecture_for(config)(config, names, Split())
    except InvalidParameterError:
        return None
