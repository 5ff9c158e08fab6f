"""What the architectures share: their sizes, their split, and the outline of a forward pass."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any, ClassVar

from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.models.config import ModelConfig
from samplepool.workers.models.config_keys import account_for_other_keys, warn_of_other_arithmetic
from samplepool.workers.models.ops import Activation, Ops, T
from samplepool.workers.models.ops_log import OpsLog
from samplepool.workers.models.quantization import read_quantization
from samplepool.workers.models.split import Split
from samplepool.workers.models.weight import Linear, Weight

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
}
# What a multimodal checkpoint has beside its text model, and heads that only make drafts.
_OTHER_PARTS = re.compile(
    r"(model\.)?(visual|vision_tower|audio_tower|embed_vision|embed_audio|multi_modal_projector"
    r"|vision_embedder|mtp)\."
)


@dataclass(frozen=True)
class Shape:
    """The sizes of the whole model, before it is split.

    Layers may differ in their heads and inner sizes. `Architecture.log` tells what each really has.
    """

    vocab_size: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int


class Architecture(ABC):
    """One shard's view of a model: its sizes, and its forward pass over any device's `Ops`.

    It takes the content of config.json, the `names` of the checkpoint's tensors, and this shard's
    place in the split. It holds no weights. Raises InvalidParameterError, naming the option, for a
    config that it would compute wrongly.
    """

    model_type: ClassVar[str]
    # The attribute under which transformers keeps all but the output layer, and the names there of
    # the token embedding and the final norm.
    base_prefix: ClassVar[str]
    embedding_name: ClassVar[str]
    final_norm_name: ClassVar[str]
    head_names: ClassVar[tuple[str, ...]] = ("lm_head",)  # The last is transformers' own.
    # The class name and the model_type of a multimodal model whose text model this is.
    multimodal_class: ClassVar[str | None] = None
    multimodal_type: ClassVar[str | None] = None
    # What transformers takes for the options that a config leaves out.
    defaults: ClassVar[Mapping[str, Any]] = {}
    # Tensors that checkpoints carry and that no forward pass reads.
    ignored_suffixes: ClassVar[tuple[str, ...]] = ()
    # Configs that the first release ran still run, whatever other keys they have.
    accounts_for_every_key: ClassVar[bool] = True
    has_layer_options: ClassVar[bool] = False  # Whether it reads per_layer_config.

    def __init__(self, config: Mapping[str, Any], names: Set[str], split: Split) -> None:
        self.config = ModelConfig(self._text_config(config), self.defaults)
        self.quantization = read_quantization(self.config)
        self.config.require("is_causal", True)
        if not self.has_layer_options:
            self.config.require("per_layer_config", {})
        self.config.warn_unused("configuration_files")
        if self.config.get("model_type", self.model_type) != self.model_type:
            problem = f"disagrees with its architectures, so the model runs as {self.model_type}"
            self.config.warn("model_type", problem)
        # Whether the config makes the output layer and the embedding one matrix.
        self.is_tied = bool(self.config.get("tie_word_embeddings"))
        self.short_positions: int | None = None  # See `Rope.short_positions`.
        self.names = names
        self._root = self._find_root()
        self.split = split
        self.shape = shape = self._configure()
        if shape.heads % shape.kv_heads:
            raise self.config.unsupported("num_key_value_heads")
        self._require_heads(shape.heads, "attention heads")
        self.heads = split.heads(shape.heads, shape.kv_heads)
        self.vocabulary = split.columns(shape.vocab_size)
        if self.accounts_for_every_key:
            account_for_other_keys(self.config)
        else:
            warn_of_other_arithmetic(self.config)

    @property
    def table_names(self) -> tuple[str, str]:
        """Those of the embedding and the output layer, whether or not the checkpoint has both."""
        return self._embedding_name(), self._head_name()

    def ignores(self, name: str) -> bool:
        """Whether a checkpoint may have this tensor, though no forward pass reads it."""
        is_other_part = self.multimodal_class and _OTHER_PARTS.match(name)
        return bool(is_other_part) or name.endswith(self.ignored_suffixes)

    def stage_layers(self, stage: int, stages: int) -> range:
        """The layers of one stage of a pipeline. Raises InvalidParameterError for too many."""
        layers = self.shape.layers
        last_cut = self._last_cut()
        if stages > last_cut + 1:
            problem = f"{stages} is more than the model's {layers} layers"
            if last_cut < layers - 1:
                problem = f"{stages} is more than the {last_cut + 1} stages that the model allows"
                problem += f", since the layers from {last_cut} on share their keys and values"
            raise InvalidParameterError("pipeline_parallel_size", problem)
        if Split(stages - 1, stages).part(layers).start <= last_cut:
            return Split(stage, stages).part(layers)
        is_last = stage == stages - 1
        return range(last_cut, layers) if is_last else Split(stage, stages - 1).part(last_cut)

    def log(self, layers: range | None = None) -> OpsLog:
        """What a stage with these layers does, by default with all of them."""
        log = OpsLog()
        self.forward(log, () if layers and layers.start else None, layers)
        return log

    def forward(self, ops: Ops[T], x: T | None = None, layers: range | None = None) -> T:
        """Run `layers`, by default all of them.

        Without `x`, it starts by embedding the tokens. If `layers` ends with the model's last, it
        returns this shard's logits, and otherwise the activations for the next stage.
        """
        if layers is None:
            layers = range(self.shape.layers)
        if x is None:
            x = self._embed(ops)
        x = self.apply_layers(ops, x, layers)
        if layers.stop < self.shape.layers:
            return x
        head = self._table(self._head_name(), self._embedding_name())
        logits = ops.linear(self._final_norm(ops, ops.sampled(x)), Linear(head))
        return self._scale_logits(ops, logits)

    def apply_layers(self, ops: Ops[T], x: T, layers: range) -> T:
        for index in layers:
            x = self._layer(ops, x, index)
        return x

    @abstractmethod
    def _configure(self) -> Shape:
        """Read the options from `self.config`, and refuse those that are not implemented."""

    @abstractmethod
    def _embed(self, ops: Ops[T]) -> T: ...

    @abstractmethod
    def _layer(self, ops: Ops[T], x: T, index: int) -> T: ...

    @abstractmethod
    def _final_norm(self, ops: Ops[T], x: T) -> T: ...

    def _scale_logits(self, ops: Ops[T], logits: T) -> T:
        return logits

    def _last_cut(self) -> int:
        """The last layer with which a stage of a pipeline may begin."""
        return self.shape.layers - 1

    def _require_heads(self, heads: int, kind: str) -> None:
        if self.split.shards > heads:
            problem = f"{self.split.shards} is more than the model's {heads} {kind}"
            raise InvalidParameterError("tensor_parallel_size", problem)

    def _text_config(self, config: Mapping[str, Any]) -> Mapping[str, Any]:
        """A multimodal model's config has that of its text model inside."""
        is_multimodal = "text_config" in config or config.get("model_type") == self.multimodal_type
        if not (self.multimodal_class and is_multimodal):
            return config
        text = config.get("text_config") or {}
        if not isinstance(text, dict):
            raise ModelConfig(config).unsupported("text_config")
        shared = ("quantization_config", "tie_word_embeddings")
        return text | {name: config[name] for name in shared if config.get(name) is not None}

    def _find_root(self) -> str:
        """What the layers' names start with in this checkpoint.

        A base model is saved without the prefix, and a model inside a trainer's class with two.
        """
        usual = f"{self.base_prefix}."
        roots = [usual, "", usual + usual]
        if self.multimodal_class:
            roots += ["model.language_model.", "language_model.model.", "language_model."]
        found = (root for root in roots if f"{root}{self.final_norm_name}.weight" in self.names)
        return next(found, usual)

    def _embedding_name(self) -> str:
        return f"{self._root}{self.embedding_name}.weight"

    def _head_name(self) -> str:
        prefixes = f"{self.base_prefix}.", "language_model.", ""
        names = [f"{prefix}{name}.weight" for prefix in prefixes for name in self.head_names]
        return next((name for name in names if name in self.names), names[-1])

    def _token_table(self) -> Weight:
        return self._table(self._embedding_name(), self._head_name())

    def _table(self, name: str, twin: str) -> Weight:
        """This shard's rows of a matrix that has a row for each token id.

        A checkpoint may keep tied matrices under just one of their two names.
        """
        stored = name
        if self.is_tied and name not in self.names:
            stored = twin if twin in self.names else self._embedding_name()
        shape = self.shape.vocab_size, self.shape.hidden
        return Weight(stored, shape, self.vocabulary, untied_name=name)

    def _gather(self, ops: Ops[T], own_columns: T) -> T:
        """Each shard computes its own columns of a block's output, and then gets all of them."""
        return ops.gather(own_columns, self.split.columns(self.shape.hidden), self.shape.hidden)
