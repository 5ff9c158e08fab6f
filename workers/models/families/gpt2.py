"""GPT-2."""

from typing import ClassVar

from samplepool.workers.models.architecture import ACTIVATIONS, Architecture, Shape
from samplepool.workers.models.ops import AttentionLayer, Norm, Ops, T
from samplepool.workers.models.split import head_columns
from samplepool.workers.models.weight import Linear, linear, sensitive, whole

# For each size, the name that transformers also takes for it, and its default.
_SIZES = {
    "n_embd": ("hidden_size", 768),
    "n_head": ("num_attention_heads", 12),
    "n_layer": ("num_hidden_layers", 12),
    "n_positions": ("max_position_embeddings", 1024),
}


class Gpt2(Architecture):
    model_type = "gpt2"
    base_prefix = "transformer"
    embedding_name = "wte"
    final_norm_name = "ln_f"
    defaults: ClassVar = {"tie_word_embeddings": True}
    accounts_for_every_key = False
    ignored_suffixes = (".attn.bias", ".attn.masked_bias")

    def _configure(self) -> Shape:
        config = self.config
        config.require("add_cross_attention", False)
        config.require("pruned_heads", {})
        self._activation = config.choose("activation_function", "gelu_new", ACTIVATIONS)
        self._epsilon = config.number("layer_norm_epsilon", 1e-5)
        config.warn_unused("sliding_window", "layer_types")
        hidden = self._size("n_embd")
        heads = self._size("n_head")
        return Shape(
            vocab_size=config.size("vocab_size", 50_257),
            hidden=hidden,
            intermediate=config.size("n_inner", 4 * hidden),
            layers=self._size("n_layer"),
            heads=heads,
            kv_heads=heads,
            head_dim=hidden // heads,
            max_positions=self._size("n_positions"),
        )

    def _size(self, name: str) -> int:
        alias, default = _SIZES[name]
        if self.config.get(name) is None:
            return self.config.size(alias, default)
        if self.config.get(alias) not in (None, self.config.get(name)):
            self.config.warn(alias, f"is not applied, since it has {name} too")
        return self.config.size(name)

    def _embed(self, ops: Ops[T]) -> T:
        positions = whole(f"{self._root}wpe.weight", self.shape.max_positions, self.shape.hidden)
        return ops.embed(self._token_table(), positions)

    def _layer(self, ops: Ops[T], x: T, index: int) -> T:
        x = self._attend(ops, x, index)
        return self._feed_forward(ops, x, index)

    def _attend(self, ops: Ops[T], x: T, index: int) -> T:
        name = f"h.{index}"
        hidden = self.shape.hidden
        # One tensor holds the projections of the queries, the keys and the values, in that order.
        heads = self.heads.queries
        thirds = [head_columns(heads, self.shape.head_dim, part * hidden) for part in range(3)]
        to_queries, to_keys, to_values = (
            self._linear(f"{name}.attn.c_attn", 3 * hidden, hidden, rows) for rows in thirds
        )
        queries, keys, values = ops.linears(
            ops.norm(x, self._norm(f"{name}.ln_1")), [to_queries, to_keys, sensitive(to_values)]
        )
        attention = AttentionLayer(
            layer=index,
            head_dim=self.shape.head_dim,
            kv_head_of=self.heads.kv_head_of,
            scale=self._scale(index),
        )
        mixed = ops.gather(ops.attention(queries, keys, values, attention), thirds[0], hidden)
        output = self._linear(f"{name}.attn.c_proj", hidden, hidden, self.split.columns(hidden))
        return self._gather(ops, ops.linear(mixed, output, residual=x))

    def _feed_forward(self, ops: Ops[T], x: T, index: int) -> T:
        name = f"h.{index}"
        hidden = self.shape.hidden
        inner = self.shape.intermediate
        columns = self.split.columns(inner)
        up = self._linear(f"{name}.mlp.c_fc", inner, hidden, columns)
        down = self._linear(f"{name}.mlp.c_proj", hidden, inner, self.split.columns(hidden))
        activated = ops.linear(ops.norm(x, self._norm(f"{name}.ln_2")), up, self._activation)
        return self._gather(
            ops, ops.linear(ops.gather(activated, columns, inner), down, residual=x)
        )

    def _final_norm(self, ops: Ops[T], x: T) -> T:
        return ops.norm(x, self._norm(self.final_norm_name))

    def _scale(self, layer: int) -> float:
        scale: float = 1
        if self.config.get("scale_attn_weights", True):
            scale = self.shape.head_dim**-0.5
        if self.config.get("scale_attn_by_inverse_layer_idx"):
            scale /= layer + 1
        return scale

    def _linear(self, name: str, outputs: int, inputs: int, rows: range) -> Linear:
        return linear(self._root + name, (outputs, inputs), rows, bias=True, transposed=True)

    def _norm(self, name: str) -> Norm:
        name = self._root + name
        hidden = self.shape.hidden
        gains = whole(f"{name}.weight", hidden)
        return Norm(hidden, gains, self._epsilon, whole(f"{name}.bias", hidden))
