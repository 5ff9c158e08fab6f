"""Gemma 3: a norm on each side of each block, and sliding layers with a RoPE of their own."""

from collections.abc import Sequence
from typing import Any, ClassVar

from samplepool.workers.models.architecture import Shape
from samplepool.workers.models.decoder import Decoder
from samplepool.workers.models.ops import (
    Ops,
    T,
)
from samplepool.workers.models.rope import Rope, read_rope


class Gemma(Decoder):
    """What Gemma 3 and Gemma 4 share."""

    _activation_option = "hidden_activation"
    _norms_heads = True

    def _configure(self) -> Shape:
        is_capped = self.config.get("final_logit_softcapping") is not None
        self._logit_cap = self.config.number("final_logit_softcapping") if is_capped else None
        return super()._configure()

    def _read_windows(self, layers: int) -> Sequence[int | None]:
        period = self.config.size("sliding_window_pattern", 6)
        sliding = self._read_sliding_layers([(index + 1) % period > 0 for index in range(layers)])
        window = self.config.size("sliding_window")
        return [window if slides else None for slides in sliding]

    def _rope_parameters(self, kind: str) -> dict[str, Any]:
        """Those of one kind of layer."""
        nested = self.config.get("rope_parameters") or {}
        kinds = {"full_attention", "sliding_attention"}
        if not (
            isinstance(nested, dict)
            and kinds.issuperset(nested)
            and isinstance(nested.get(kind), dict | None)
        ):
            raise self.config.unsupported("rope_parameters")
        return nested.get(kind) or {}

    def _embed(self, ops: Ops[T]) -> T:
        return ops.pointwise(super()._embed(ops), scale=self.shape.hidden**0.5)

    def _layer(self, ops: Ops[T], x: T, index: int) -> T:
        normed = self._normed(ops, x, index, "input_layernorm")
        output = self._gather(ops, self._attention(ops, normed, index))
        x = ops.pointwise(self._normed(ops, output, index, "post_attention_layernorm"), plus=x)
        output = self._second_block(ops, x, index)
        return ops.pointwise(self._normed(ops, output, index, "post_feedforward_layernorm"), plus=x)

    def _second_block(self, ops: Ops[T], x: T, index: int) -> T:
        normed = self._normed(ops, x, index, "pre_feedforward_layernorm")
        return self._gather(ops, self._feed_forward(ops, normed, index))

    def _scale_logits(self, ops: Ops[T], logits: T) -> T:
        return ops.softcap(logits, self._logit_cap) if self._logit_cap else logits


class Gemma3(Gemma):
    model_type = "gemma3_text"
    multimodal_class = "Gemma3ForConditionalGeneration"
    multimodal_type = "gemma3"
    # The published multimodal configs leave most of these out.
    defaults: ClassVar = {
        "vocab_size": 262_208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "sliding_window": 4096,
        "query_pre_attn_scalar": 256,
        "rope_theta": 1_000_000,
        "rope_local_base_freq": 10_000,
    }
    _gain_shift = 1

    def _configure(self) -> Shape:
        shape = super()._configure()
        self._scale = self.config.number("query_pre_attn_scalar") ** -0.5
        return shape

    def _read_ropes(self, layers: int, head_dim: int, positions: int) -> Sequence[Rope | None]:
        config = self.config
        scaling = config.get("rope_scaling") or {}
        if not isinstance(scaling, dict):
            raise config.unsupported("rope_scaling")
        # Older configs have no rope_parameters, and a rope_scaling for the full layers only.
        full = {
            "rope_theta": config.get("rope_theta"),
            **self._rope_parameters("full_attention"),
            **scaling,
        }
        sliding = {
            "rope_theta": config.get("rope_local_base_freq"),
            **self._rope_parameters("sliding_attention"),
        }
        full_rope, sliding_rope = (
            read_rope(config.part({"rope_parameters": own}), head_dim, positions)
            for own in (full, sliding)
        )
        return [sliding_rope if window else full_rope for window in self._windows]
