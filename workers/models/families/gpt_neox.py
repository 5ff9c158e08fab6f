"""GPT-NeoX and Pythia."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from samplepool.workers.models.architecture import Shape
from samplepool.workers.models.decoder import Decoder
from samplepool.workers.models.ops import (
    Norm,
    Ops,
    T,
)
from samplepool.workers.models.rope import Rope, read_rope
from samplepool.workers.models.weight import Linear, Stripe, linear, sensitive, whole


class GptNeoX(Decoder):
    model_type = "gpt_neox"
    base_prefix = "gpt_neox"
    embedding_name = "embed_in"
    final_norm_name = "final_layer_norm"
    head_names = ("embed_out", "lm_head")
    defaults: ClassVar = {
        "max_position_embeddings": 2048,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-05,
        "attention_bias": True,
        "use_parallel_residual": True,
        "rotary_pct": 0.25,
        "rotary_emb_base": 10_000,
    }
    ignored_suffixes = (*Decoder.ignored_suffixes, ".attention.bias", ".attention.masked_bias")
    _epsilon_option = "layer_norm_eps"

    def _configure(self) -> Shape:
        shape = super()._configure()
        self.config.require("num_key_value_heads", shape.heads)
        self.config.require("head_dim", shape.hidden // shape.heads)
        self._is_parallel = self.config.flag("use_parallel_residual")
        return shape

    def _read_ropes(self, layers: int, head_dim: int, positions: int) -> Sequence[Rope | None]:
        config = self.config
        options = {name: config.get(name) for name in ("rope_scaling", "rope_parameters")}
        # Some releases of transformers saved these two under both names.
        for name, own_name in (
            ("rope_theta", "rotary_emb_base"),
            ("partial_rotary_factor", "rotary_pct"),
        ):
            config.require(name, config.get(own_name))
            given = options["rope_scaling"] or options["rope_parameters"]
            if not (isinstance(given, dict) and name in given):
                options[name] = config.get(own_name)
        return [
            read_rope(config.part(options), head_dim, positions, ["partial_rotary_factor"])
        ] * layers

    def _layer(self, ops: Ops[T], x: T, index: int) -> T:
        queries, keys, values = self._project(
            ops, self._normed(ops, x, index, "input_layernorm"), index
        )
        mixed = self._attend(ops, queries, keys, values, index)
        attended = self._gather(
            ops, self._attention_output(ops, mixed, index, x, "attention.dense")
        )
        normed = self._normed(
            ops, x if self._is_parallel else attended, index, "post_attention_layernorm"
        )
        return self._gather(ops, self._feed_forward(ops, normed, index, residual=attended))

    def _projections(self, index: int) -> Sequence[Linear]:
        """One tensor has a head's queries, keys and values, and then the next head's."""
        name = self._name(index, "attention.query_key_value")
        layout = self._layout(index)
        size = layout.head_dim
        shape = 3 * layout.width, self.shape.hidden
        stripes = (Stripe(part * size, size, 3 * size) for part in range(3))
        queries, keys, values = (
            linear(name, shape, layout.columns, self._input_bias, stripe=own) for own in stripes
        )
        return queries, keys, sensitive(values)

    def _feed_forward(self, ops: Ops[T], x: T, index: int, residual: T | None = None) -> T:
        inner = self.shape.intermediate
        own = self.split.columns(inner)
        up = linear(self._name(index, "mlp.dense_h_to_4h"), (inner, self.shape.hidden), own, True)
        down = self._output_layer(self._name(index, "mlp.dense_4h_to_h"), inner, bias=True)
        activated = ops.gather(ops.linear(x, up, self._activation), own, inner)
        return ops.linear(activated, down, residual=residual)

    def _norm(self, name: str, size: int) -> Norm:
        return replace(super()._norm(name, size), bias=whole(f"{name}.bias", size))
