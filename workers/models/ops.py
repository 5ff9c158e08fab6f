"""The operations that a device implements, and the descriptions of layers that they take.

A tensor is [tokens, columns]. Every linear layer is split by output column, an expert's too, so no
floating-point sum crosses shards and any shard count gives the same bits.

`T` is whatever stands for a tensor on the device. An operation need not compute at once: the CPU
and CUDA back ends record it, and XLA traces it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

from samplepool.workers.models.rope import Rope
from samplepool.workers.models.weight import Linear, Weight

T = TypeVar("T")
Activation = Literal["silu", "gelu_tanh", "gelu", "sigmoid"]  # "gelu" is the exact one, with erf.


@dataclass(frozen=True)
class Norm:
    """RMS norm, or layer norm if it has a bias. A wider input is normed in groups of `size`."""

    size: int
    weight: Weight | None  # None if all gains are 1.
    epsilon: float
    bias: Weight | None = None


@dataclass(frozen=True)
class AttentionLayer:
    """Causal attention over one layer's cache. Heads are counted within the shard."""

    layer: int  # Whose cache it uses. Gemma 4's last layers use an earlier one's.
    head_dim: int
    kv_head_of: tuple[int, ...]  # For each query head, the KV head that it reads.
    scale: float
    window: int | None = None
    # For each query head, one more score in the softmax, which has no value and is not scaled.
    sinks: Weight | None = None
    value_dim: int | None = None  # If it is not `head_dim`.

    @property
    def kv_heads(self) -> int:
        return self.kv_head_of[-1] + 1 if self.kv_head_of else 0


@dataclass(frozen=True, kw_only=True)
class ExpertRouter:
    """Picks each token's `top_k` experts and their weights, in float32 and on every shard.

    The scores are the softmax or the sigmoid of `logits`. The experts with the highest scores win,
    and among equals the lower id. With a softmax, it is the logits that are compared.
    """

    logits: Linear  # All of its rows.
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    # A winner's weight is its score, over the sum of the winners' if `renormalizes`, times `scale`
    # and times its own entry in `gains`.
    renormalizes: bool = True
    scale: float = 1
    gains: Weight | None = None
    # The rest goes with the sigmoid. The bias counts in the choice, and not in the weights. Only
    # experts of the `top_groups` best groups can win, and a group is as good as its best two.
    choice_bias: Weight | None = None
    groups: int = 1
    top_groups: int = 1


@dataclass(frozen=True)
class ClampedSwiglu:
    """g sigmoid(alpha g) (u + 1), where g = min(gate, limit) and u = clip(up, -limit, limit)."""

    alpha: float
    limit: float


@dataclass(frozen=True, kw_only=True)
class Experts:
    """Each expert computes down(activation(gate(x)) * up(x)). A shard has a slice of every one."""

    gate: tuple[Linear, ...]
    up: tuple[Linear, ...]
    down: tuple[Linear, ...]
    activation: Activation | ClampedSwiglu


@dataclass(frozen=True, kw_only=True)
class DeltaLayer:
    """Gated DeltaNet. Each value head keeps a state S of [key_dim, value_dim], which starts at 0.

    Queries, keys and values first pass a causal convolution of each column over the last few
    tokens, and SiLU. Each query and key is divided by sqrt(its sum of squares + 1e-6), and a query
    also by sqrt(key_dim). Then, token by token:

        S *= exp(-exp(log_rates) * softplus(step + step_bias))
        S += outer(key, (value - key @ S) * sigmoid(strength))
        out = query @ S
    """

    layer: int
    key_dim: int
    value_dim: int
    key_head_of: tuple[int, ...]  # For each value head, the head of queries and keys that it reads.
    # For the queries, the keys and the values: [columns, 1, taps]. The last tap is the token's own.
    convolutions: tuple[Weight, Weight, Weight]
    log_rates: Weight
    step_bias: Weight


class Ops(Protocol[T]):
    def embed(self, tokens: Weight, positions: Weight | None = None) -> T:
        """Each token's embedding, in full on every shard, plus that of its position if given."""

    def norm(self, x: T, norm: Norm) -> T: ...

    def linear(
        self, x: T, layer: Linear, activation: Activation | None = None, residual: T | None = None
    ) -> T:
        """This shard's columns of the output. `residual` has all columns, and ours are added."""

    def linears(self, x: T, layers: Sequence[Linear]) -> Sequence[T]:
        """Several layers on one input, which a device may fuse. All have a bias, or none has."""

    def gated_linear(self, x: T, gate: Linear, up: Linear, activation: Activation) -> T:
        """This shard's columns of activation(gate(x)) * up(x)."""

    def pointwise(
        self,
        x: T,
        *,
        activation: Activation | None = None,
        times: T | None = None,
        gains: Weight | None = None,
        scale: float = 1,
        plus: T | None = None,
    ) -> T:
        """activation(x) * times * gains * scale + plus.

        `times` and `gains` have the columns of x, or a single one that stands for all.
        """

    def softcap(self, x: T, cap: float) -> T:
        """cap * tanh(x / cap)"""

    def rope(self, x: T, rope: Rope) -> T: ...

    def attention(
        self, queries: T, keys: T | None, values: T | None, attention: AttentionLayer
    ) -> T:
        """Cache the keys and values, then attend. If they are None, an earlier layer has."""

    def route(self, x: T, router: ExpertRouter) -> T:
        """Each token's experts and their weights, in a form that only `experts` reads."""

    def experts(self, x: T, routes: T, experts: Experts, residual: T | None = None) -> T:
        """This shard's columns of each token's weighted sum of experts, added in order of id.

        It gathers the experts' inner columns itself. `residual` is as for `linear`.
        """

    def gather(self, x: T, columns: range, width: int) -> T:
        """Join every shard's `columns` into rows of `width`, which every shard gets."""

    def columns(self, x: T, columns: range) -> T:
        """Some columns of a tensor. Each shard may ask for others."""

    def sampled(self, x: T) -> T:
        """Only the tokens whose logits are wanted."""

    # Only latent attention and hybrids call the rest. A back end may lack them, and those models.

    def head_linears(self, x: T, heads: Sequence[Weight], backward: bool = False) -> T:
        """Multiply each head of x by its own matrix, or if `backward` by its transpose."""

    def join_heads(self, first: T, second: T, heads: int) -> T:
        """Each head has its columns of `first`, and then those of `second`."""

    def gated_delta(
        self, queries: T, keys: T, values: T, steps: T, strengths: T, layer: DeltaLayer
    ) -> T:
        """`steps` and `strengths` have a column for each value head. See `DeltaLayer`."""
