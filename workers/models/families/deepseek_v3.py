"""DeepSeek-V3 and R1: latent attention, and experts that are chosen by groups.

All heads' keys and values are linear in one short latent vector, and only that is cached. So the
matrix that would make a head's keys is applied backward to its queries, and the one that would make
its values is applied after attention. Prefill does the same, or its bits would not be decoding's.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from samplepool.workers.models.architecture import Shape
from samplepool.workers.models.decoder import Decoder
from samplepool.workers.models.experts import read_experts
from samplepool.workers.models.ops import (
    AttentionLayer,
    ExpertRouter,
    Norm,
    Ops,
    T,
)
from samplepool.workers.models.rope import Rope, read_rope, rope_options
from samplepool.workers.models.split import head_columns
from samplepool.workers.models.weight import Stripe, Weight, linear, whole

_LAYER = re.compile(r"layers\.(\d+)\.")
_LATENT_EPSILON = 1e-6  # In transformers these two norms do not follow rms_norm_eps.


class DeepseekV3(Decoder):
    model_type = "deepseek_v3"
    defaults: ClassVar = {
        "max_position_embeddings": 4096,
        "num_key_value_heads": 128,
        "q_lora_rank": 1536,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
        "n_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "first_k_dense_replace": 3,
        "rope_interleave": True,
    }

    def _configure(self) -> Shape:
        config = self.config
        self._plain_dim = config.size("qk_nope_head_dim", 128)
        self._rope_dim = config.size("qk_rope_head_dim", 64)
        self._latent_dim = config.size("kv_lora_rank", 512)
        self._query_rank = config.optional_size("q_lora_rank")
        self._draft_layers = config.size(
            "num_nextn_predict_layers", config.size("num_mtp_layers", 1, least=0), least=0
        )
        config.require("head_dim", self._rope_dim)
        config.require("qk_head_dim", self._plain_dim + self._rope_dim)
        shape = super()._configure()
        config.require("num_key_value_heads", shape.heads)
        self._scale = (self._plain_dim + self._rope_dim) ** -0.5 * self._yarn_gain() ** 2
        self._read_routing()
        return shape

    def _read_head_dim(self, usual: int) -> int:
        return self.config.size("v_head_dim", 128)

    def _read_ropes(self, layers: int, head_dim: int, positions: int) -> Sequence[Rope | None]:
        rope = read_rope(self.config, self._rope_dim, positions)
        return [replace(rope, interleaved=self.config.flag("rope_interleave"))] * layers

    def _yarn_gain(self) -> float:
        """YaRN scales the rotated columns through RoPE's table, and here all of them again."""
        options = rope_options(self.config, self.config.size("max_position_embeddings"))
        if options.get("rope_type") == "default" or not options.get("mscale_all_dim"):
            return 1
        return 1 + 0.1 * options.number("mscale_all_dim") * math.log(
            max(options.number("factor"), 1)
        )

    def _read_routing(self) -> None:
        config = self.config
        config.require("scoring_func", "sigmoid")
        config.require("topk_method", "noaux_tc")
        self._experts = experts = read_experts(
            config, self.split, self._activation, inner_option="moe_intermediate_size"
        )
        self._dense_layers = config.size("first_k_dense_replace", least=0)
        self._shared_inner = config.size("n_shared_experts") * experts.inner
        self._groups = config.size("n_group")
        self._top_groups = config.size("topk_group")
        self._renormalizes = config.flag("norm_topk_prob")
        self._routed_scale = config.number("routed_scaling_factor")
        group_size, rest = divmod(experts.count, self._groups)
        if rest or group_size < 2:
            raise config.unsupported("n_group")
        if self._top_groups > self._groups or self._top_groups * group_size < experts.top_k:
            raise config.unsupported("topk_group")

    def ignores(self, name: str) -> bool:
        """The layers past the last only predict further tokens, as drafts."""
        layer = _LAYER.search(name)
        is_draft_layer = layer and 0 <= int(layer[1]) - self.shape.layers < self._draft_layers
        return bool(is_draft_layer) or super().ignores(name)

    def _attention(self, ops: Ops[T], x: T, index: int, residual: T | None = None) -> T:
        name = self._name(index, "self_attn")
        latent_dim = self._latent_dim
        key_dim = latent_dim + self._rope_dim
        heads = self.heads.queries
        plain_queries, rope_queries = self._queries(ops, x, name)
        compress = linear(
            f"{name}.kv_a_proj_with_mqa",
            (key_dim, self.shape.hidden),
            range(key_dim),
            self._input_bias,
        )
        compressed = ops.linear(x, compress)
        latent = ops.norm(
            ops.columns(compressed, range(latent_dim)),
            _latent_norm(f"{name}.kv_a_layernorm", latent_dim),
        )
        rope_key = ops.columns(compressed, range(latent_dim, key_dim))
        if rope := self._ropes[index]:
            rope_queries = ops.rope(rope_queries, rope)
            rope_key = ops.rope(rope_key, rope)

        to_keys, to_values = self._expansions(f"{name}.kv_b_proj.weight")
        latent_queries = ops.head_linears(plain_queries, to_keys, backward=True)
        attention = AttentionLayer(
            layer=index,
            head_dim=key_dim,
            kv_head_of=(0,) * len(heads),
            scale=self._scale,
            value_dim=latent_dim,
        )
        queries = ops.join_heads(latent_queries, rope_queries, len(heads))
        mixed = ops.attention(queries, ops.join_heads(latent, rope_key, 1), latent, attention)
        return self._attention_output(ops, ops.head_linears(mixed, to_values), index, residual)

    def _queries(self, ops: Ops[T], x: T, name: str) -> Sequence[T]:
        """This shard's heads: their columns that have no RoPE, and those that have."""
        inputs = self.shape.hidden
        layer_name = f"{name}.q_proj"
        if rank := self._query_rank:
            x = ops.linear(
                x, linear(f"{name}.q_a_proj", (rank, inputs), range(rank), self._input_bias)
            )
            x = ops.norm(x, _latent_norm(f"{name}.q_a_layernorm", rank))
            inputs = rank
            layer_name = f"{name}.q_b_proj"
        period = self._plain_dim + self._rope_dim
        shape = self.shape.heads * period, inputs
        stripes = (
            Stripe(0, self._plain_dim, period),
            Stripe(self._plain_dim, self._rope_dim, period),
        )
        layers = [
            linear(layer_name, shape, head_columns(self.heads.queries, own.length), stripe=own)
            for own in stripes
        ]
        return ops.linears(x, layers)

    def _expansions(self, name: str) -> tuple[list[Weight], list[Weight]]:
        """For each head, the matrix from the latent vector to its keys, and that to its values."""
        period = self._plain_dim + self.shape.head_dim
        shape = self.shape.heads * period, self._latent_dim
        rows = [range(head * period, (head + 1) * period) for head in self.heads.queries]
        to_keys = [Weight(name, shape, own[: self._plain_dim]) for own in rows]
        return to_keys, [Weight(name, shape, own[self._plain_dim :]) for own in rows]

    def _feed_forward(self, ops: Ops[T], x: T, index: int, residual: T | None = None) -> T:
        if index < self._dense_layers:
            return super()._feed_forward(ops, x, index, residual)
        name = self._name(index, "mlp")
        router = ExpertRouter(
            logits=self._experts.logits(f"{name}.gate"),
            top_k=self._experts.top_k,
            scoring="sigmoid",
            renormalizes=self._renormalizes,
            scale=self._routed_scale,
            choice_bias=whole(f"{name}.gate.e_score_correction_bias", self._experts.count),
            groups=self._groups,
            top_groups=self._top_groups,
        )
        experts = self._experts.stored(f"{name}.experts", self.names)
        routed = ops.experts(x, ops.route(x, router), experts, residual)
        return ops.pointwise(
            self._mlp(ops, x, f"{name}.shared_experts", self._shared_inner), plus=routed
        )


def _latent_norm(name: str, size: int) -> Norm:
    return Norm(size, whole(f"{name}.weight", size), _LATENT_EPSILON)
