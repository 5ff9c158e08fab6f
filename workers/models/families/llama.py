"""Llama 2 and 3, and the relatives that differ from them in a few switches."""

from collections.abc import Sequence
from typing import ClassVar

from samplepool.workers.models.decoder import Decoder


class Llama(Decoder):
    model_type = "llama"
    defaults: ClassVar = {"max_position_embeddings": 2048}
    accounts_for_every_key = False

    def _read_biases(self) -> tuple[bool, bool, bool]:
        attention = bool(self.config.get("attention_bias"))
        return attention, attention, bool(self.config.get("mlp_bias"))

    def _read_windows(self, layers: int) -> Sequence[int | None]:
        self.config.warn_unused("sliding_window", "layer_types")
        return [None] * layers


class Mistral(Llama):
    model_type = "mistral"
    defaults: ClassVar = {"max_position_embeddings": 131_072, "sliding_window": 4096}

    def _read_biases(self) -> tuple[bool, bool, bool]:
        return False, False, False

    def _read_windows(self, layers: int) -> Sequence[int | None]:
        self.config.require("layer_types")
        return [self.config.optional_size("sliding_window")] * layers


class Qwen2(Llama):
    model_type = "qwen2"
    defaults: ClassVar = {"max_position_embeddings": 32_768, "sliding_window": 4096}

    def _read_biases(self) -> tuple[bool, bool, bool]:
        return True, False, False

    def _read_windows(self, layers: int) -> Sequence[int | None]:
        config = self.config
        config.require("dual_chunk_attention_config")
        first = config.size("max_window_layers", 28, least=0)
        sliding: Sequence[bool] = [index >= first for index in range(layers)]
        if config.get("layer_types"):
            sliding = self._read_sliding_layers(sliding)
        if not (config.get("use_sliding_window") and any(sliding)):
            return [None] * layers
        return [config.optional_size("sliding_window") if slides else None for slides in sliding]


class Qwen3(Qwen2):
    model_type = "qwen3"
    defaults: ClassVar = {**Qwen2.defaults, "head_dim": 128}
    _norms_heads = True

    def _read_biases(self) -> tuple[bool, bool, bool]:
        attention = bool(self.config.get("attention_bias"))
        return attention, attention, False
