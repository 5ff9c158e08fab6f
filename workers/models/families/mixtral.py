"""Mixtral."""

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


class Mixtral(Decoder):
    model_type = "mixtral"
    defaults: ClassVar = {
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-05,
        "rope_theta": 1_000_000,
        "num_experts": 8,
        "num_experts_per_tok": 2,
    }

    def _configure(self) -> Shape:
        shape = super()._configure()
        self._experts = read_experts(
            self.config, self.split, self._activation, inner_option="intermediate_size"
        )
        return shape

    def _read_biases(self) -> tuple[bool, bool, bool]:
        return False, False, False

    def _read_windows(self, layers: int) -> Sequence[int | None]:
        return [self.config.optional_size("sliding_window")] * layers

    def _feed_forward(self, ops: Ops[T], x: T, index: int, residual: T | None = None) -> T:
        name = self._name(index, "mlp")
        if f"{name}.gate.weight" in self.names:  # It was saved as transformers holds it.
            experts = self._experts.stored(f"{name}.experts", self.names)
        else:
            name = self._name(index, "block_sparse_moe")
            experts = self._experts.separate(f"{name}.experts", gate="w1", up="w3", down="w2")
        router = ExpertRouter(
            logits=self._experts.logits(f"{name}.gate"), top_k=self._experts.top_k
        )
        return ops.experts(x, ops.route(x, router), experts, residual)
