"""The tensors that a model has, and the other names that a trainer may know them by."""

from collections.abc import Mapping, Set
from typing import Any

from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.models import architecture_for
from samplepool.workers.models.architecture import Architecture
from samplepool.workers.models.ops_log import OpsLog
from samplepool.workers.models.split import Split
from samplepool.workers.models.weight import Weight
from samplepool.workers.weights.source import WeightSource, without_wrappers
from samplepool.workers.weights.store import SIDE_HEADS

_HEAD = "lm_head.weight"
# Keys of a config that differ between two saves of one model.
_BOOKKEEPING = ("_name_or_path", "dtype", "torch_dtype", "transformers_version", "use_cache")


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
        model = _own_architecture(config, source.names) if is_ours else None
        self.architecture = model
        self.is_foreign = model is None
        self._prefix = f"{model.base_prefix}." if model else "model."
        self._ignored_suffixes = model.ignored_suffixes if model else ("rotary_emb.inv_freq",)
        self._log = _log_of(model) if model else None
        names = source.names
        if model and self._log:
            self.tables = {*model.table_names, *(table.role for table in self._log.tables)}
            self.roles = {self.key(weight.role): weight for weight in self._log.weights}
            names = names & {weight.name for weight in self._log.weights}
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
        """A name without what wrappers and base models add, such as `layers.0.mlp.up_proj.bias`."""
        key = without_wrappers(name).replace(".base_layer.", ".")
        while key.startswith(self._prefix):
            key = key.removeprefix(self._prefix)
        return key

    def full_name(self, key: str) -> str:
        """Its name in transformers' model with a head, which is what PEFT's patterns match."""
        return key if key == _HEAD else self._prefix + key

    def name_of(self, key: str) -> str | None:
        """The checkpoint's name for it. Both of two tied matrices may have the same one."""
        return self._names.get(key)

    def is_ignored(self, key: str) -> bool:
        """Whether a model may have this tensor, though no forward pass reads it."""
        return key.startswith(SIDE_HEADS) or key.endswith(self._ignored_suffixes)

    def refuse_other_config(self, config: Mapping[str, Any]) -> None:
        """An update changes weights only, so a checkpoint has to compute as the model does."""
        if self._log is None:
            is_same = config.get("model_type") == self.config.get("model_type")
        else:
            other = _own_architecture(config, self.headers.keys())
            log = _log_of(other) if other else OpsLog()
            is_same = (log.calls, log.weights) == (self._log.calls, self._log.weights)
        if not is_same:
            keys = sorted({*config, *self.config}.difference(_BOOKKEEPING))
            differing = [key for key in keys if config.get(key) != self.config.get(key)]
            problem = f"its config is another model's: it differs in {', '.join(differing[:8])}"
            raise InvalidParameterError("source", f"{problem}; start a new pool for it")


def _own_architecture(config: Mapping[str, Any], names: Set[str]) -> Architecture | None:
    try:
        return architecture_for(config)(config, names, Split())
    except InvalidParameterError:
        return None


def _log_of(model: Architecture) -> OpsLog:
    log = OpsLog()
    model.forward(log)
    return log
