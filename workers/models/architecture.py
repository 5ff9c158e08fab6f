"""What the architectures share: their sizes, their split, and the outline of a forward pass."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any, ClassVar

from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.models.config import ModelConfig
from samplepool.workers.models.ops import Activation, Linear, Ops, T, Weight
from samplepool.workers.models.split import Split

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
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
    tied_by_default: ClassVar[bool] = False
    # Tensors that checkpoints carry and that no forward pass reads.
    ignored_suffixes: ClassVar[tuple[str, ...]] = ()

    def __init__(self, config: Mapping[str, Any], names: Set[str], split: Split) -> None:
        self.config = ModelConfig(config)
        self.config.require("quantization_config")
        self.config.require("is_causal", True)
        self.names = names
        self.split = split
        self.shape = shape = self._configure()
        if shape.heads % shape.kv_heads:
            raise self.config.unsupported("num_key_value_heads")
        if split.shards > shape.heads:
            problem = f"{split.shards} is more than the model's {shape.heads} attention heads"
            raise InvalidParameterError("tensor_parallel_size", problem)
        self.heads = split.heads(shape.heads, shape.kv_heads)
        self.vocabulary = split.columns(shape.vocab_size)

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
        tied = self.config.get("tie_word_embeddings", self.tied_by_default)
        head = self._table("lm_head.weight")
        if tied and head.name not in self.names:
            head = self._token_table()
        return ops.linear(self._final_norm(ops, ops.sampled(x)), Linear(head))

    def apply_layers(self, ops: Ops[T], x: T, layers: range) -> T:
        for index in layers:
            x = self._layer(ops, x, index)
        return x

    @abstractmethod
    def _configure(self) -> Shape:
        """Read the options from `self.config`, and refuse those that are not implemented."""

    @abstractmethod
    def _token_table(self) -> Weight: ...

    @abstractmethod
    def _embed(self, ops: Ops[T]) -> T: ...

    @abstractmethod
    def _layer(self, ops: Ops[T], x: T, index: int) -> T: ...

    @abstractmethod
    def _final_norm(self, ops: Ops[T], x: T) -> T: ...

    def _table(self, name: str) -> Weight:
        """This shard's rows of a matrix that has a row for each token id."""
        return Weight(name, (self.shape.vocab_size, self.shape.hidden), self.vocabulary)

    def _head_columns(self, heads: range, offset: int = 0) -> range:
        size = self.shape.head_dim
        return range(offset + heads.start * size, offset + heads.stop * size)

    def _add(self, ops: Ops[T], x: T, branch: T, layer: Linear) -> T:
        """x + layer(branch). Each shard computes its own columns, and then gets all of them."""
        own_columns = ops.linear(branch, layer, residual=x)
        return ops.gather(own_columns, layer.weight.rows, self.shape.hidden)


def whole(name: str, *shape: int) -> Weight:
    """A tensor that every shard holds in full."""
    return Weight(name, shape, range(shape[0]))


def linear(
    name: str, shape: tuple[int, int], rows: range, bias: bool, transposed: bool = False
) -> Linear:
    """These `rows` of the layer whose tensors are `name`.weight and `name`.bias."""
    weight = Weight(f"{name}.weight", shape, rows, transposed)
    return Linear(weight, Weight(f"{name}.bias", shape[:1], rows) if bias else None)
