"""OLMo 2, which norms each block's output and not its input."""

from collections.abc import Sequence
from typing import ClassVar

from samplepool.workers.models.decoder import Decoder
from samplepool.workers.models.ops import (
    Ops,
    T,
)
from samplepool.workers.models.weight import linear


class Olmo2(Decoder):
    model_type = "olmo2"
    defaults: ClassVar = {
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-05,
    }

    def _layer(self, ops: Ops[T], x: T, index: int) -> T:
        for block, norm in (
            (self._attention, "post_attention_layernorm"),
            (self._feed_forward, "post_feedforward_layernorm"),
        ):
            output = self._gather(ops, block(ops, x, index))
            x = ops.pointwise(self._normed(ops, output, index, norm), plus=x)
        return x

    def _project(self, ops: Ops[T], x: T, index: int) -> Sequence[T]:
        layout = self._layout(index)
        queries = self._normed_over_heads(ops, x, self._name(index, "self_attn.q"), layout.width)
        keys = self._normed_over_heads(ops, x, self._name(index, "self_attn.k"), layout.kv_width)
        values = ops.linear(x, self._projections(index)[2])
        return ops.columns(queries, layout.columns), ops.columns(keys, layout.kv_columns), values

    def _normed_over_heads(self, ops: Ops[T], x: T, name: str, width: int) -> T:
        """One norm covers all the heads, so every shard needs them all."""
        own = self.split.columns(width)
        layer = linear(f"{name}_proj", (width, self.shape.hidden), own, self._input_bias)
        return ops.norm(
            ops.gather(ops.linear(x, layer), own, width), self._norm(f"{name}_norm", width)
        )
