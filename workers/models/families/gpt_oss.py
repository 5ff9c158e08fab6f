"""gpt-oss: experts with a clamped gate, and attention with sinks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from samplepool.workers.models.architecture import Shape
from samplepool.workers.models.decoder import Decoder
from samplepool.workers.models.experts import read_experts
from samplepool.workers.models.ops import (
    AttentionLayer,
    ClampedSwiglu,
    ExpertRouter,
    Ops,
    T,
)
from samplepool.workers.models.rope import Rope, read_rope
from samplepool.workers.models.weight import Weight


class GptOss(Decoder):
    model_type = "gpt_oss"
    defaults: ClassVar = {
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "attention_bias": True,
        "sliding_window": 128,
        "rms_norm_eps": 1e-05,
        "rope_theta": 150_000,
        "num_experts": 128,
        "num_experts_per_tok": 4,
    }

    def _configure(self) -> Shape:
        config = self.config
        shape = super()._configure()
        config.require("hidden_act", "silu")
        gate = ClampedSwiglu(config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7))
        self._experts = read_experts(config, self.split, gate, inner_option="intermediate_size")
        # The published configs repeat two options under the names of OpenAI's own code.
        config.require("experts_per_token", self._experts.top_k)
        config.get("initial_context_length")
        return shape

    def _read_windows(self, layers: int) -> Sequence[int | None]:
        sliding = self._read_sliding_layers([index % 2 == 0 for index in range(layers)])
        window = self.config.size("sliding_window")
        return [window if slides else None for slides in sliding]

    def _read_ropes(self, layers: int, head_dim: int, positions: int) -> Sequence[Rope | None]:
        config = self.config
        if config.get("rope_scaling") is None and config.get("rope_parameters") is None:
            yarn = {
                "rope_type": "yarn",
                "factor": 32,
                "truncate": False,
                "original_max_position_embeddings": 4096,
            }
            config = config.part({"rope_theta": config.get("rope_theta"), "rope_parameters": yarn})
        return [read_rope(config, head_dim, positions)] * layers

    def _attention_layer(self, index: int) -> AttentionLayer:
        sinks = Weight(
            self._name(index, "self_attn.sinks"), (self.shape.heads,), self.heads.queries
        )
        return replace(super()._attention_layer(index), sinks=sinks)

    def _feed_forward(self, ops: Ops[T], x: T, index: int, residual: T | None = None) -> T:
        logits = self._experts.logits(self._name(index, "mlp.router"), bias=True)
        routes = ops.route(x, ExpertRouter(logits=logits, top_k=self._experts.top_k))
        name = self._name(index, "mlp.experts")
        experts = self._experts.stacked(
            f"{name}.gate_up_proj", f"{name}.down_proj", as_gpt_oss=True
        )
        return ops.experts(x, routes, experts, residual)
