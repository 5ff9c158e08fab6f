"""The operations that a device implements, and the descriptions of weights that they take.

A tensor is [tokens, columns]. Every linear layer is split by output column, so no floating-point
sum crosses shards and any shard count gives the same bits.

`T` is whatever stands for a tensor on the device. An operation need not compute at once: the CPU
and CUDA back ends record it, and XLA traces it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol, TypeVar

from samplepool.workers.models.rope import Rope

T = TypeVar("T")
Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True)
class Weight:
    """Names this shard's `rows` of a checkpoint's tensor. It holds no values.

    `shape` is that of the whole tensor: [outputs] or [outputs, inputs].
    """

    name: str
    shape: tuple[int, ...]
    rows: range
    transposed: bool = False  # The checkpoint stores it as [inputs, outputs].
    # Its name in a model whose embedding and output layer are not tied, if that is another.
    untied_name: str | None = field(default=None, compare=False)

    @property
    def role(self) -> str:
        """An adapter may change the output layer and leave an embedding that is tied to it."""
        return self.untied_name or self.name


@dataclass(frozen=True)
class Linear:
    weight: Weight
    bias: Weight | None = None


@dataclass(frozen=True)
class Norm:
    """RMS norm, or layer norm if it has a bias. A wider input is normed in groups of its length."""

    weight: Weight
    epsilon: float
    bias: Weight | None = None


@dataclass(frozen=True)
class AttentionLayer:
    """Causal attention over one layer's cache. Heads are counted within the shard."""

    layer: int
    head_dim: int
    kv_head_of: tuple[int, ...]  # For each query head, the KV head that it reads.
    scale: float
    window: int | None = None


class Ops(Protocol[T]):
    def embed(self, tokens: Weight, positions: Weight | None = None) -> T:
        """Each token's embedding, in full on every shard, plus that of its position if given."""

    def norm(self, x: T, norm: Norm) -> T: ...

    def linear(
        self, x: T, layer: Linear, activation: Activation | None = None, residual: T | None = None
    ) -> T:
        """This shard's columns of the output. `residual` has all columns, and ours are added."""

    def linears(self, x: T, layers: Sequence[Linear]) -> Sequence[T]:
        """Several layers on one input, which a device may fuse."""

    def gated_linear(self, x: T, gate: Linear, up: Linear, activation: Activation) -> T:
        """This shard's columns of activation(gate(x)) * up(x)."""

    def rope(self, x: T, rope: Rope) -> T: ...

    def attention(self, queries: T, keys: T, values: T, attention: AttentionLayer) -> T:
        """Cache the keys and values, then attend."""

    def gather(self, x: T, columns: range, width: int) -> T:
        """Join every shard's `columns` into rows of `width`, which every shard gets."""

    def sampled(self, x: T) -> T:
        """Only the tokens whose logits are wanted."""
