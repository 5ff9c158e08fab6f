"""SmolLM3, in which every few layers have no RoPE."""

from collections.abc import Sequence
from typing import ClassVar

from samplepool.workers.models.decoder import Decoder
from samplepool.workers.models.rope import Rope, read_rope


class SmolLm3(Decoder):
    model_type = "smollm3"
    defaults: ClassVar = {
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 4,
        "rope_theta": 2_000_000,
        "tie_word_embeddings": True,
    }

    def _read_biases(self) -> tuple[bool, bool, bool]:
        attention = self.config.flag("attention_bias")
        return attention, attention, self.config.flag("mlp_bias")

    def _read_windows(self, layers: int) -> Sequence[int | None]:
        config = self.config
        config.get("max_window_layers")  # Its configs have this from Qwen, and nothing reads it.
        window = config.optional_size("sliding_window")
        may_slide = config.flag("use_sliding_window")
        usual = [may_slide and not rotates for rotates in self._rotating_layers(layers)]
        sliding = self._read_sliding_layers(usual)
        if any(sliding) and not may_slide:  # transformers' kinds of attention disagree on this.
            raise config.unsupported("layer_types")
        return [window if slides else None for slides in sliding]

    def _read_ropes(self, layers: int, head_dim: int, positions: int) -> Sequence[Rope | None]:
        rope = read_rope(self.config, head_dim, positions)
        return [rope if rotates else None for rotates in self._rotating_layers(layers)]

    def _rotating_layers(self, layers: int) -> list[int]:
        """Despite its name, no_rope_layers has a 1 for each layer that has RoPE."""
        period = self.config.size("no_rope_layer_interval", 4)
        listed = self.config.for_each_layer("no_rope_layers", layers, 0, 1)
        return listed or [(index + 1) % period > 0 for index in range(layers)]
