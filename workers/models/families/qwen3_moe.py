"""Qwen3's mixtures of experts."""

from collections.abc import Sequence
from typing import ClassVar

from samplepool.workers.models.architecture import Shape
from samplepool.workers.models.decoder import Decoder
from samplepool.workers.models.experts import read_experts
from samplepool.workers.models.ops import (
    ExpertRouter,
    Ops,
    T,
)


class Qwen3Moe(Decoder):
    model_type = "qwen3_moe"
    defaults: ClassVar = {
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    }
    _norms_heads = True

    def _configure(self) -> Shape:
        shape = super()._configure()
        config = self.config
        self._experts = read_experts(
            config, self.split, self._activation, inner_option="moe_intermediate_size"
        )
        self._renormalizes = config.flag("norm_topk_prob")
        step = config.size("decoder_sparse_step", 1)
        dense = config.get("mlp_only_layers") or []
        if not isinstance(dense, list):
            raise config.unsupported("mlp_only_layers")
        self._sparse = [
            index for index in range(shape.layers)[step - 1 :: step] if index not in dense
        ]
        return shape

    def _read_windows(self, layers: int) -> Sequence[int | None]:
        window = self.config.optional_size("sliding_window")
        self.config.get("max_window_layers")  # Unlike Qwen3, this family slides in all or none.
        return [window if self.config.flag("use_sliding_window") else None] * layers

    def _feed_forward(self, ops: Ops[T], x: T, index: int, residual: T | None = None) -> T:
        if index not in self._sparse:
            return super()._feed_forward(ops, x, index, residual)
        router = ExpertRouter(
            logits=self._experts.logits(self._name(index, "mlp.gate")),
            top_k=self._experts.top_k,
            renormalizes=self._renormalizes,
        )
        experts = self._experts.stored(self._name(index, "mlp.experts"), self.names)
        return ops.experts(x, ops.route(x, router), experts, residual)
