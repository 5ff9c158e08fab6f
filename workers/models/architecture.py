"""What the architectures share: their sizes, their split, and the outline of a forward pass."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any, ClassVar

from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.models.config import ModelConfig
from samplepool.workers.models.ops import Activation, Ops, T
from samplepool.workers.models.split import Split
from samplepool.workers.models.weight import Linear, Weight

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
}


@dataclass(frozen=True)
class Shape:
    """The sizes of the whole model, before it is split."""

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
    tied_by_default: ClassVar[bool] = False
    # Tensors that checkpoints carry and that no forward pass reads.
    ignored_suffixes: ClassVar[tuple[str, ...]] = ()

    def __init__(self, config: Mapping[str, Any], names: Set[str], split: Split) -> None:
        self.config = ModelConfig(config)
        self.config.require("quantization_config")
        self.config.require("is_causal", True)
        self.config.require("per_layer_config", {})
        self.config.warn_unused("attention_chunk_size", "logit_scale", "configuration_files")
        if self.config.get("model_type", self.model_type) != self.model_type:
            problem = f"disagrees with its architectures, so the model runs as {self.model_type}"
            self.config.warn("model_type", problem)
        self.names = names
        self._root = self._find_root()
        self.split = split
        self.shape = shape = self._configure()
        if shape.heads % shape.kv_heads:
            raise self.config.unsupported("num_key_value_heads")
        if split.shards > shape.heads:
            problem = f"{split.shards} is more than the model's {shape.heads} attention heads"
            raise InvalidParameterError("tensor_parallel_size", problem)
        self.heads = split.heads(shape.heads, shape.kv_heads)
        self.vocabulary = split.columns(shape.vocab_size)

    @property
    def is_tied(self) -> bool:
        """Whether the config makes the output layer and the embedding one matrix."""
        return bool(self.config.get("tie_word_embeddings", self.tied_by_default))

    @property
    def table_names(self) -> tuple[str, str]:
        """Those of the embedding and the output layer, whether or not the checkpoint has both."""
        return self._embedding_name(), self._head_name()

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
        return ops.linear(self._final_norm(ops, ops.sampled(x)), Linear(head))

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

    def _find_root(self) -> str:
        """What the layers' names start with in this checkpoint.

        A base model is saved without the prefix, and a model inside a trainer's class with two.
        """
        usual = f"{self.base_prefix}."
        roots = (usual, "", usual + usual)
        found = (root for root in roots if f"{root}{self.final_norm_name}.weight" in self.names)
        return next(found, usual)

    def _embedding_name(self) -> str:
        return f"{self._root}{self.embedding_name}.weight"

    def _head_name(self) -> str:
        nested = f"{self.base_prefix}.lm_head.weight"
        return nested if nested in self.names else "lm_head.weight"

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

    def _head_columns(self, heads: range, offset: int = 0) -> range:
        size = self.shape.head_dim
        return range(offset + heads.start * size, offset + heads.stop * size)

    def _add(self, ops: Ops[T], x: T, branch: T, layer: Linear) -> T:
        """x + layer(branch). Each shard computes its own columns, and then gets all of them."""
        own_columns = ops.linear(branch, layer, residual=x)
        return ops.gather(own_columns, layer.weight.rows, self.shape.hidden)
