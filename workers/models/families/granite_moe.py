"""Granite's mixtures of experts, which scale the embedding, each block and the logits."""

from typing import ClassVar

from samplepool.workers.models.architecture import Shape
from samplepool.workers.models.decoder import Decoder
from samplepool.workers.models.experts import read_experts
from samplepool.workers.models.ops import ExpertRouter, Ops, T


class GraniteMoe(Decoder):
    model_type = "granitemoe"
    defaults: ClassVar = {
        "max_position_embeddings": 2048,
        "num_experts": 8,
        "num_experts_per_tok": 2,
    }

    def _configure(self) -> Shape:
        shape = super()._configure()
        config = self.config
        self._experts = read_experts(
            config, self.split, self._activation, inner_option="intermediate_size"
        )
        self._scale = config.number("attention_multiplier", 1)
        self._embedding_scale = config.number("embedding_multiplier", 1)
        self._block_scale = config.number("residual_multiplier", 1)
        self._logit_scale = 1 / config.number("logits_scaling", 1)
        return shape

    def _embed(self, ops: Ops[T]) -> T:
        return ops.pointwise(super()._embed(ops), scale=self._embedding_scale)

    def _layer(self, ops: Ops[T], x: T, index: int) -> T:
        for norm, block in (
            ("input_layernorm", self._attention),
            ("post_attention_layernorm", self._feed_forward),
        ):
            output = self._gather(ops, block(ops, self._normed(ops, x, index, norm), index))
            x = ops.pointwise(output, scale=self._block_scale, plus=x)
        return x

    def _feed_forward(self, ops: Ops[T], x: T, index: int, residual: T | None = None) -> T:
        name = self._name(index, "block_sparse_moe")
        if f"{name}.router.weight" in self.names:  # It was saved as transformers holds it.
            logits = self._experts.logits(f"{name}.router")
            experts = self._experts.stored(f"{name}.experts", self.names)
        else:
            logits = self._experts.logits(f"{name}.router.layer")
            experts = self._experts.stacked(
                f"{name}.input_linear.weight", f"{name}.output_linear.weight"
            )
        routes = ops.route(x, ExpertRouter(logits=logits, top_k=self._experts.top_k))
        return ops.experts(x, routes, experts, residual)

    def _scale_logits(self, ops: Ops[T], logits: T) -> T:
        return ops.pointwise(logits, scale=self._logit_scale)
