"""Qwen3.5 and 3.6. Most layers have Gated DeltaNet in place of attention."""

from typing import ClassVar

from samplepool.workers.models.architecture import Shape
from samplepool.workers.models.decoder import Decoder
from samplepool.workers.models.experts import read_experts
from samplepool.workers.models.ops import DeltaLayer, ExpertRouter, Norm, Ops, T
from samplepool.workers.models.split import head_columns
from samplepool.workers.models.weight import Stripe, Weight, linear, whole


class Qwen35(Decoder):
    model_type = "qwen3_5_text"
    multimodal_class = "Qwen3_5ForConditionalGeneration"
    multimodal_type = "qwen3_5"
    defaults: ClassVar = {
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
    }
    # The three axes of an image's positions are all the same for text.
    _rope_extras = ("partial_rotary_factor", "mrope_section", "mrope_interleaved")
    _norms_heads = True
    _gain_shift = 1

    def _configure(self) -> Shape:
        config = self.config
        shape = super()._configure()
        config.require("hidden_act", "silu", "swish")
        config.require("attn_output_gate", True)
        config.require("output_gate_type", "silu", "swish")
        period = config.size("full_attention_interval", 4)
        usual = [
            "linear_attention" if (index + 1) % period else "full_attention"
            for index in range(shape.layers)
        ]
        self._kinds = (
            config.for_each_layer("layer_types", shape.layers, "linear_attention", "full_attention")
            or usual
        )
        self._taps = config.size("linear_conv_kernel_dim", 4)
        self._key_dim = config.size("linear_key_head_dim", 128)
        self._value_dim = config.size("linear_value_head_dim", 128)
        self._key_heads = config.size("linear_num_key_heads", 16)
        self._value_heads = config.size("linear_num_value_heads", 32)
        if self._value_heads % self._key_heads:
            raise config.unsupported("linear_num_key_heads")
        self._require_heads(self._value_heads, "heads of linear attention")
        return shape

    def _attention(self, ops: Ops[T], x: T, index: int, residual: T | None = None) -> T:
        if self._kinds[index] == "linear_attention":
            return self._linear_attention(ops, x, index, residual)
        # q_proj has each head's queries, and then a gate for its output.
        layout = self._layout(index)
        size = layout.head_dim
        name = self._name(index, "self_attn.q_proj")
        shape = 2 * layout.width, self.shape.hidden
        stripes = Stripe(0, size, 2 * size), Stripe(size, size, 2 * size)
        layers = [
            linear(name, shape, layout.columns, self._input_bias, stripe=own) for own in stripes
        ]
        queries, gate, keys, values = ops.linears(x, [*layers, *self._projections(index)[1:]])
        mixed = self._attend(ops, queries, keys, values, index)
        gated = ops.pointwise(gate, activation="sigmoid", times=mixed)
        return self._attention_output(ops, gated, index, residual)

    def _linear_attention(self, ops: Ops[T], x: T, index: int, residual: T | None) -> T:
        name = self._name(index, "linear_attn")
        hidden = self.shape.hidden
        heads = self.split.heads(self._value_heads, self._key_heads)
        key_width = self._key_heads * self._key_dim
        value_width = self._value_heads * self._value_dim
        total = 2 * key_width + value_width
        columns = head_columns(heads.queries, self._value_dim)
        # This shard's rows of the queries, the keys and the values, which share two tensors.
        thirds = (
            head_columns(heads.keys, self._key_dim),
            head_columns(heads.keys, self._key_dim, key_width),
            head_columns(heads.queries, self._value_dim, 2 * key_width),
        )
        queries, keys, values, gate, steps, strengths = ops.linears(
            x,
            [
                *(linear(f"{name}.in_proj_qkv", (total, hidden), rows) for rows in thirds),
                linear(f"{name}.in_proj_z", (value_width, hidden), columns),
                linear(f"{name}.in_proj_a", (self._value_heads, hidden), heads.queries),
                linear(f"{name}.in_proj_b", (self._value_heads, hidden), heads.queries),
            ],
        )
        first, second, third = (
            Weight(f"{name}.conv1d.weight", (total, 1, self._taps), rows) for rows in thirds
        )
        layer = DeltaLayer(
            layer=index,
            key_dim=self._key_dim,
            value_dim=self._value_dim,
            key_head_of=heads.kv_head_of,
            convolutions=(first, second, third),
            log_rates=Weight(f"{name}.A_log", (self._value_heads,), heads.queries),
            step_bias=Weight(f"{name}.dt_bias", (self._value_heads,), heads.queries),
        )
        mixed = ops.gated_delta(queries, keys, values, steps, strengths, layer)
        gains = whole(f"{name}.norm.weight", self._value_dim)  # These alone are stored unshifted.
        mixed = ops.norm(mixed, Norm(self._value_dim, gains, self._epsilon))
        gated = ops.gather(
            ops.pointwise(gate, activation="silu", times=mixed), columns, value_width
        )
        return ops.linear(
            gated, self._output_layer(f"{name}.out_proj", value_width), residual=residual
        )


class Qwen35Moe(Qwen35):
    model_type = "qwen3_5_moe_text"
    multimodal_class = "Qwen3_5MoeForConditionalGeneration"
    multimodal_type = "qwen3_5_moe"
    defaults: ClassVar = {
        **Qwen35.defaults,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    }
    _inner_option = "shared_expert_intermediate_size"

    def _configure(self) -> Shape:
        shape = super()._configure()
        self._experts = read_experts(
            self.config, self.split, self._activation, inner_option="moe_intermediate_size"
        )
        return shape

    def _feed_forward(self, ops: Ops[T], x: T, index: int, residual: T | None = None) -> T:
        name = self._name(index, "mlp")
        router = ExpertRouter(
            logits=self._experts.logits(f"{name}.gate"), top_k=self._experts.top_k
        )
        experts = self._experts.stored(f"{name}.experts", self.names)
        routed = ops.experts(x, ops.route(x, router), experts, residual)
        shared = self._mlp(ops, x, f"{name}.shared_expert", self.shape.intermediate)
        gate = linear(f"{name}.shared_expert_gate", (1, self.shape.hidden), range(1))
        return ops.pointwise(shared, times=ops.linear(x, gate, "sigmoid"), plus=routed)
