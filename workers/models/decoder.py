"""The layers of a Llama-like model. A family overrides the few methods in which it differs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from samplepool.workers.models.architecture import ACTIVATIONS, Architecture, Shape
from samplepool.workers.models.ops import AttentionLayer, Norm, Ops, T
from samplepool.workers.models.rope import Rope, read_rope
from samplepool.workers.models.split import Heads, head_columns
from samplepool.workers.models.weight import Linear, linear, sensitive, whole

_EARLY_SHARE = 1 / 8  # Of the layers. More would cost speed.


@dataclass(frozen=True)
class HeadLayout:
    """The widths of one layer's queries and keys, and this shard's columns of them."""

    own: Heads
    head_dim: int
    width: int
    kv_width: int

    @property
    def columns(self) -> range:
        return head_columns(self.own.queries, self.head_dim)

    @property
    def kv_columns(self) -> range:
        return head_columns(self.own.keys, self.head_dim)


class Decoder(Architecture):
    """Each layer has attention and then a gated MLP, each behind an RMS norm.

    The methods for those two blocks return only this shard's columns, with `residual` added.
    """

    base_prefix = "model"
    embedding_name = "embed_tokens"
    final_norm_name = "norm"
    ignored_suffixes: ClassVar[tuple[str, ...]] = (
        "rotary_emb.inv_freq",
        "rotary_emb.cos_cached",
        "rotary_emb.sin_cached",
    )
    _activation_option: ClassVar[str] = "hidden_act"
    _epsilon_option: ClassVar[str] = "rms_norm_eps"
    _inner_option: ClassVar[str] = "intermediate_size"
    _rope_extras: ClassVar[tuple[str, ...]] = ()  # See `read_rope`.
    _norms_heads: ClassVar[bool] = False  # Whether each head's queries and keys are normed.
    _gain_shift: ClassVar[float] = 0  # See `Weight.shift`.

    def _configure(self) -> Shape:
        config = self.config
        hidden = config.size("hidden_size")
        heads = config.size("num_attention_heads")
        layers = config.size("num_hidden_layers")
        head_dim = self._read_head_dim(hidden // heads)
        self._activation = config.choose(self._activation_option, "silu", ACTIVATIONS)
        self._epsilon = config.number(self._epsilon_option, 1e-6)
        self._scale: float = head_dim**-0.5
        self._input_bias, self._output_bias, self._mlp_bias = self._read_biases()
        self._windows = self._read_windows(layers)
        positions = config.size("max_position_embeddings", self.defaults["max_position_embeddings"])
        self._ropes = self._read_ropes(layers, head_dim, positions)
        ropes = list(filter(None, self._ropes))
        self.short_positions = ropes[0].short_positions if ropes else None
        return Shape(
            vocab_size=config.size("vocab_size"),
            hidden=hidden,
            intermediate=config.size(self._inner_option),
            layers=layers,
            heads=heads,
            kv_heads=config.size("num_key_value_heads", heads),
            head_dim=head_dim,
            max_positions=min((rope.max_positions for rope in ropes), default=positions),
        )

    def _read_head_dim(self, usual: int) -> int:
        return self.config.size("head_dim", self.defaults.get("head_dim", usual))

    def _read_biases(self) -> tuple[bool, bool, bool]:
        """Whether queries, keys and values, the attention's output, and the MLP have biases."""
        attention = self.config.flag("attention_bias")
        return attention, attention, False

    def _read_windows(self, layers: int) -> Sequence[int | None]:
        """How many tokens each layer's attention sees, or None for all of them."""
        return [None] * layers

    def _read_ropes(self, layers: int, head_dim: int, positions: int) -> Sequence[Rope | None]:
        return [read_rope(self.config, head_dim, positions, self._rope_extras)] * layers

    def _read_sliding_layers(self, usual: Sequence[bool]) -> Sequence[bool]:
        """Which layers have a window: those that layer_types says, or else the `usual` ones."""
        sliding = "sliding_attention"
        kinds = self.config.for_each_layer("layer_types", len(usual), sliding, "full_attention")
        return [kind == sliding for kind in kinds] if kinds else usual

    def _embed(self, ops: Ops[T]) -> T:
        return ops.embed(self._token_table())

    def _layer(self, ops: Ops[T], x: T, index: int) -> T:
        normed = self._normed(ops, x, index, "input_layernorm")
        x = self._gather(ops, self._attention(ops, normed, index, residual=x))
        normed = self._normed(ops, x, index, "post_attention_layernorm")
        return self._gather(ops, self._feed_forward(ops, normed, index, residual=x))

    def _final_norm(self, ops: Ops[T], x: T) -> T:
        return ops.norm(x, self._norm(self._root + self.final_norm_name, self.shape.hidden))

    # Attention.

    def _attention(self, ops: Ops[T], x: T, index: int, residual: T | None = None) -> T:
        queries, keys, values = self._project(ops, x, index)
        mixed = self._attend(ops, queries, keys, values, index)
        return self._attention_output(ops, mixed, index, residual)

    def _project(self, ops: Ops[T], x: T, index: int) -> Sequence[T]:
        """This shard's queries, keys and values."""
        return ops.linears(x, self._projections(index))

    def _projections(self, index: int) -> Sequence[Linear]:
        name = self._name(index, "self_attn")
        layout = self._layout(index)
        hidden = self.shape.hidden
        bias = self._input_bias
        return [
            linear(f"{name}.q_proj", (layout.width, hidden), layout.columns, bias),
            linear(f"{name}.k_proj", (layout.kv_width, hidden), layout.kv_columns, bias),
            sensitive(linear(f"{name}.v_proj", (layout.kv_width, hidden), layout.kv_columns, bias)),
        ]

    def _attend(self, ops: Ops[T], queries: T, keys: T, values: T, index: int) -> T:
        if self._norms_heads:
            queries = ops.norm(queries, self._head_norm(index, "q_norm"))
            keys = ops.norm(keys, self._head_norm(index, "k_norm"))
        if rope := self._ropes[index]:
            queries = ops.rope(queries, rope)
            keys = ops.rope(keys, rope)
        return ops.attention(queries, keys, values, self._attention_layer(index))

    def _attention_layer(self, index: int) -> AttentionLayer:
        layout = self._layout(index)
        return AttentionLayer(
            layer=index,
            head_dim=layout.head_dim,
            kv_head_of=layout.own.kv_head_of,
            scale=self._scale,
            window=self._windows[index],
        )

    def _attention_output(
        self, ops: Ops[T], mixed: T, index: int, residual: T | None, name: str = "self_attn.o_proj"
    ) -> T:
        layout = self._layout(index)
        output = self._output_layer(self._name(index, name), layout.width, self._output_bias)
        mixed = ops.gather(mixed, layout.columns, layout.width)
        return ops.linear(mixed, output, residual=residual)

    def _layout(self, index: int) -> HeadLayout:
        size = self.shape.head_dim
        return HeadLayout(self.heads, size, self.shape.heads * size, self.shape.kv_heads * size)

    # The feed-forward block.

    def _feed_forward(self, ops: Ops[T], x: T, index: int, residual: T | None = None) -> T:
        # Early layers give the first token its huge activations, which magnify their own errors.
        is_early = index < _EARLY_SHARE * self.shape.layers
        name = self._name(index, "mlp")
        return self._mlp(ops, x, name, self.shape.intermediate, residual, is_sensitive=is_early)

    def _mlp(
        self,
        ops: Ops[T],
        x: T,
        name: str,
        inner: int,
        residual: T | None = None,
        is_sensitive: bool = False,
    ) -> T:
        gated = ops.gated_linear(x, *self._gate_and_up(name, inner), self._activation)
        gated = ops.gather(gated, self.split.columns(inner), inner)
        down = self._output_layer(f"{name}.down_proj", inner, self._mlp_bias)
        return ops.linear(gated, sensitive(down) if is_sensitive else down, residual=residual)

    def _gate_and_up(self, name: str, inner: int) -> tuple[Linear, Linear]:
        shape = inner, self.shape.hidden
        rows = self.split.columns(inner)
        gate = linear(f"{name}.gate_proj", shape, rows, self._mlp_bias)
        return gate, linear(f"{name}.up_proj", shape, rows, self._mlp_bias)

    # Names and small layers.

    def _name(self, index: int, part: str) -> str:
        return f"{self._root}layers.{index}.{part}"

    def _output_layer(self, name: str, inputs: int, bias: bool = False) -> Linear:
        """A layer that ends a block."""
        hidden = self.shape.hidden
        return linear(name, (hidden, inputs), self.split.columns(hidden), bias)

    def _normed(self, ops: Ops[T], x: T, index: int, name: str) -> T:
        return ops.norm(x, self._norm(self._name(index, name), self.shape.hidden))

    def _head_norm(self, index: int, name: str) -> Norm:
        return self._norm(self._name(index, f"self_attn.{name}"), self._layout(index).head_dim)

    def _norm(self, name: str, size: int) -> Norm:
        return Norm(size, whole(f"{name}.weight", size, shift=self._gain_shift), self._epsilon)
