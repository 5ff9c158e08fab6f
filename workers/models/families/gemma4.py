"""Gemma 4. Its full layers have wider heads than its sliding ones.

The small models also give each layer an embedding of its own, and let their last layers reuse
earlier keys and values. The 26B model has experts beside each MLP.
"""

import re
from collections.abc import Sequence
from typing import Any, ClassVar

from samplepool.workers.models.architecture import Shape
from samplepool.workers.models.decoder import HeadLayout
from samplepool.workers.models.experts import read_experts
from samplepool.workers.models.families.gemma3 import Gemma
from samplepool.workers.models.ops import (
    ExpertRouter,
    Norm,
    Ops,
    T,
)
from samplepool.workers.models.rope import Rope, read_rope
from samplepool.workers.models.weight import Weight, linear, whole

_UNUSED_BY_SHARERS = re.compile(r"layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.")


class Gemma4(Gemma):
    model_type = "gemma4_text"
    multimodal_class = "Gemma4ForConditionalGeneration"
    multimodal_type = "gemma4"
    defaults: ClassVar = {
        "vocab_size": 262_144,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 30,
        "num_attention_heads": 8,
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "global_head_dim": 512,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262_144,
        "rope_parameters": {
            "sliding_attention": {"rope_theta": 10000},
            "full_attention": {
                "rope_type": "proportional",
                "partial_rotary_factor": 0.25,
                "rope_theta": 1000000.0,
            },
        },
    }
    has_layer_options = True

    def _configure(self) -> Shape:
        config = self.config
        config.require("use_bidirectional_attention", "vision")  # Only images see ahead.
        self._keys_are_values = config.flag("attention_k_eq_v")  # In the full layers.
        self._doubles_mlp = config.flag("use_double_wide_mlp")  # In the layers that share.
        shape = super()._configure()
        self._scale = 1
        self._first_sharer = shape.layers - config.size("num_kv_shared_layers", 0, least=0)
        owners = self._windows[: max(self._first_sharer, 0)]
        if set(owners) != set(self._windows):
            raise config.unsupported("num_kv_shared_layers")
        self._last_owner = {window: index for index, window in enumerate(owners)}

        self._layer_input_dim = config.size("hidden_size_per_layer_input", 0, least=0)
        self._layer_input_ids = config.size("vocab_size_per_layer_input", 0, least=0)
        if self._layer_input_dim and self._layer_input_ids < shape.vocab_size:
            raise config.unsupported("vocab_size_per_layer_input")
        self._experts = None
        if config.flag("enable_moe_block"):
            self._experts = read_experts(
                config,
                self.split,
                self._activation,
                inner_option="moe_intermediate_size",
                top_k_option="top_k_experts",
            )
        return shape

    def _read_windows(self, layers: int) -> Sequence[int | None]:
        """transformers makes the last layer a full one, whatever the config says."""
        self.config.require("sliding_window_pattern", 6)
        return [*super()._read_windows(layers)[:-1], None]

    def _read_ropes(self, layers: int, head_dim: int, positions: int) -> Sequence[Rope | None]:
        self._layouts = [self._read_layout(index, head_dim) for index in range(layers)]
        ropes = []
        for window, layout in zip(self._windows, self._layouts, strict=True):
            own = self._rope_parameters("sliding_attention" if window else "full_attention")
            also = (
                ["proportional", "partial_rotary_factor"]
                if own.get("rope_type") == "proportional"
                else []
            )
            config = self.config.part({"rope_parameters": own})
            ropes.append(read_rope(config, layout.head_dim, positions, also))
        return ropes

    def _read_layout(self, index: int, head_dim: int) -> HeadLayout:
        config = self.config
        heads = config.size("num_attention_heads")
        own = config.part(self._layer_options(index))
        head_dim = own.size("head_dim", head_dim)
        kv_heads = own.size("num_key_value_heads", config.size("num_key_value_heads"))
        if heads % kv_heads:
            raise own.unsupported("num_key_value_heads")
        if own.values.keys() - own.asked:
            raise config.unsupported("per_layer_config")
        self._require_heads(heads, "attention heads")
        return HeadLayout(
            self.split.heads(heads, kv_heads), head_dim, heads * head_dim, kv_heads * head_dim
        )

    def _layer_options(self, index: int) -> dict[str, Any]:
        """Newer configs list the options of each layer that differs. Older ones have two keys."""
        config = self.config
        older = {
            "head_dim": config.get("global_head_dim"),
            "num_key_value_heads": config.get("num_global_key_value_heads"),
        }
        if "per_layer_config" not in config.values:
            if not self._keys_are_values:
                del older["num_key_value_heads"]
            return {} if self._windows[index] else older
        try:
            by_layer = (config.get("per_layer_config") or {}).items()
            return {int(layer): dict(own) for layer, own in by_layer}.get(index, {})
        except (AttributeError, TypeError, ValueError):
            raise config.unsupported("per_layer_config") from None

    def ignores(self, name: str) -> bool:
        unused = _UNUSED_BY_SHARERS.search(name)
        return super().ignores(name) or bool(unused and int(unused[1]) >= self._first_sharer)

    def _last_cut(self) -> int:
        shared = [self._last_owner[window] for window in self._windows[self._first_sharer :]]
        return min(shared, default=super()._last_cut())

    def apply_layers(self, ops: Ops[T], x: T, layers: range) -> T:
        # Each stage looks the tokens up again, so that only x has to pass between stages.
        embedded = self._embed(ops) if self._layer_input_dim and layers else None
        for index in layers:
            x = self._layer(ops, x, index)
            if embedded is not None:
                x = ops.pointwise(self._layer_input_block(ops, x, embedded, index), plus=x)
            x = ops.pointwise(x, gains=whole(self._name(index, "layer_scalar"), 1))
        return x

    def _layout(self, index: int) -> HeadLayout:
        return self._layouts[index]

    def _attention(self, ops: Ops[T], x: T, index: int, residual: T | None = None) -> T:
        if index < self._first_sharer:
            return super()._attention(ops, x, index, residual)
        queries = ops.linear(x, self._projections(index)[0])
        queries = ops.norm(queries, self._head_norm(index, "q_norm"))
        if rope := self._ropes[index]:
            queries = ops.rope(queries, rope)
        owner = self._attention_layer(self._last_owner[self._windows[index]])
        return self._attention_output(
            ops, ops.attention(queries, None, None, owner), index, residual
        )

    def _project(self, ops: Ops[T], x: T, index: int) -> Sequence[T]:
        if self._keys_are_values and not self._windows[index]:
            queries, keys = ops.linears(x, self._projections(index)[:2])
            values = keys
        else:
            queries, keys, values = ops.linears(x, self._projections(index))
        return (
            queries,
            keys,
            ops.norm(values, Norm(self._layout(index).head_dim, None, self._epsilon)),
        )

    def _feed_forward(self, ops: Ops[T], x: T, index: int, residual: T | None = None) -> T:
        times = 2 if self._doubles_mlp and index >= self._first_sharer else 1
        return self._mlp(
            ops, x, self._name(index, "mlp"), times * self.shape.intermediate, residual
        )

    def _second_block(self, ops: Ops[T], x: T, index: int) -> T:
        dense = super()._second_block(ops, x, index)
        if self._experts is None:
            return dense
        name = self._name(index, "router")
        hidden = self.shape.hidden
        router = ExpertRouter(
            logits=self._experts.logits(f"{name}.proj"),
            top_k=self._experts.top_k,
            gains=whole(f"{name}.per_expert_scale", self._experts.count),
        )
        normed = ops.norm(x, Norm(hidden, whole(f"{name}.scale", hidden), self._epsilon))
        routes = ops.route(ops.pointwise(normed, scale=hidden**-0.5), router)
        experts = self._experts.stored(self._name(index, "experts"), self.names)
        normed = self._normed(ops, x, index, "pre_feedforward_layernorm_2")
        sparse = self._gather(ops, ops.experts(normed, routes, experts))
        sparse = self._normed(ops, sparse, index, "post_feedforward_layernorm_2")
        return ops.pointwise(
            self._normed(ops, dense, index, "post_feedforward_layernorm_1"), plus=sparse
        )

    def _layer_input_block(self, ops: Ops[T], x: T, embedded: T, index: int) -> T:
        """The layer's own embedding of the token, gated by x. It is narrow, and so is not split."""
        size = self._layer_input_dim
        hidden = self.shape.hidden
        all_layers = self.shape.layers * size
        own = range(index * size, (index + 1) * size)
        projection = linear(f"{self._root}per_layer_model_projection", (all_layers, hidden), own)
        projected = ops.pointwise(ops.linear(embedded, projection), scale=hidden**-0.5)
        projected = ops.norm(projected, self._norm(f"{self._root}per_layer_projection_norm", size))
        table = Weight(
            f"{self._root}embed_tokens_per_layer.weight",
            (self._layer_input_ids, all_layers),
            self.vocabulary,
            columns=own,
        )
        layer_input = ops.pointwise(ops.embed(table), scale=size**0.5, plus=projected)

        gate = linear(self._name(index, "per_layer_input_gate"), (size, hidden), range(size))
        gated = ops.pointwise(
            ops.linear(x, gate, self._activation), times=layer_input, scale=2**-0.5
        )
        output = ops.linear(
            gated, self._output_layer(self._name(index, "per_layer_projection"), size)
        )
        return self._normed(ops, self._gather(ops, output), index, "post_per_layer_input_norm")


class Gemma4Unified(Gemma4):
    """The 12B model, which has no towers. Its text model is a dense Gemma 4."""

    model_type = "gemma4_unified_text"
    multimodal_class = "Gemma4UnifiedForConditionalGeneration"
    multimodal_type = "gemma4_unified"
    defaults: ClassVar = {
        **Gemma4.defaults,
        "max_position_embeddings": 262_144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    }

    def _configure(self) -> Shape:
        self.config.require("hidden_size_per_layer_input", 0)
        self.config.require("enable_moe_block", False)
        return super()._configure()
