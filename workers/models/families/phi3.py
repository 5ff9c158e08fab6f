"""Phi-3 and Phi-4, whose projections share tensors."""

from collections.abc import Sequence
from typing import ClassVar

from samplepool.workers.models.architecture import Shape
from samplepool.workers.models.decoder import Decoder
from samplepool.workers.models.rope import Rope, read_rope, rope_options
from samplepool.workers.models.weight import Linear, Stripe, linear, sensitive


class Phi3(Decoder):
    model_type = "phi3"
    defaults: ClassVar = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-05,
    }

    def _configure(self) -> Shape:
        # Phi-4-mini's config has these two, which transformers does not read.
        self.config.require("full_attn_mod", 1)
        self.config.require("interpolate_factor", 1)
        return super()._configure()

    def _read_biases(self) -> tuple[bool, bool, bool]:
        return False, False, False

    def _read_windows(self, layers: int) -> Sequence[int | None]:
        return [self.config.optional_size("sliding_window")] * layers

    def _read_ropes(self, layers: int, head_dim: int, positions: int) -> Sequence[Rope | None]:
        options = dict(rope_options(self.config, positions).values)
        if options["rope_type"] in ("su", "yarn"):  # LongRoPE's earlier names.
            options["rope_type"] = "longrope"
        config = self.config.part({"rope_parameters": options})
        also = "longrope", "partial_rotary_factor"
        return [read_rope(config, head_dim, positions, also)] * layers

    def _projections(self, index: int) -> Sequence[Linear]:
        layout = self._layout(index)
        total = layout.width + 2 * layout.kv_width
        parts = (
            (layout.columns, Stripe(0, layout.width, total)),
            (layout.kv_columns, Stripe(layout.width, layout.kv_width, total)),
            (layout.kv_columns, Stripe(total - layout.kv_width, layout.kv_width, total)),
        )
        name = self._name(index, "self_attn.qkv_proj")
        shape = total, self.shape.hidden
        queries, keys, values = (linear(name, shape, rows, stripe=own) for rows, own in parts)
        return queries, keys, sensitive(values)

    def _gate_and_up(self, name: str, inner: int) -> tuple[Linear, Linear]:
        name = f"{name}.gate_up_proj"
        shape = 2 * inner, self.shape.hidden
        rows = self.split.columns(inner)
        gate = linear(name, shape, rows, stripe=Stripe(0, inner, 2 * inner))
        return gate, linear(name, shape, rows, stripe=Stripe(inner, inner, 2 * inner))
