"""Llama 2 and 3, and the relatives that differ from them in a few switches."""

from samplepool.workers.models.architecture import ACTIVATIONS, Architecture, Shape
from samplepool.workers.models.ops import AttentionLayer, Norm, Ops, T
from samplepool.workers.models.rope import read_rope
from samplepool.workers.models.weight import linear, whole


class Llama(Architecture):
    model_type = "llama"
    base_prefix = "model"
    embedding_name = "embed_tokens"
    final_norm_name = "norm"
    ignored_suffixes = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")
    _default_positions = 2048
    _default_head_dim: int | None = None
    _unused_options: tuple[str, ...] = ("sliding_window", "layer_types")
    _norms_heads = False  # Whether each head's queries and keys are normed before RoPE.

    def _configure(self) -> Shape:
        config = self.config
        config.warn_unused(*self._unused_options)
        hidden = config.size("hidden_size")
        heads = config.size("num_attention_heads")
        head_dim = config.size("head_dim", self._default_head_dim or hidden // heads)
        positions = config.size("max_position_embeddings", self._default_positions)
        self._rope = read_rope(config, head_dim, positions)
        shape = Shape(
            vocab_size=config.size("vocab_size"),
            hidden=hidden,
            intermediate=config.size("intermediate_size"),
            layers=config.size("num_hidden_layers"),
            heads=heads,
            kv_heads=config.size("num_key_value_heads", heads),
            head_dim=head_dim,
            max_positions=self._rope.max_positions,
        )
        self._activation = config.choose("hidden_act", "silu", ACTIVATIONS)
        self._epsilon = config.number("rms_norm_eps", 1e-6)
        self._windows = [self._window(index) for index in range(shape.layers)]
        return shape

    def _biases(self) -> tuple[bool, bool, bool]:
        """Whether queries, keys and values, the attention's output, and the MLP have biases."""
        attention = self.config.get("attention_bias", False)
        return attention, attention, self.config.get("mlp_bias", False)

    def _window(self, layer: int) -> int | None:
        """How many tokens the layer's attention sees, or None for all of them."""
        return None

    def _embed(self, ops: Ops[T]) -> T:
        return ops.embed(self._token_table())

    def _layer(self, ops: Ops[T], x: T, index: int) -> T:
        name = f"{self._root}layers.{index}"
        hidden = self.shape.hidden
        x = self._attend(ops, x, ops.norm(x, self._norm(f"{name}.input_layernorm", hidden)), index)
        normed = ops.norm(x, self._norm(f"{name}.post_attention_layernorm", hidden))
        return self._feed_forward(ops, x, normed, f"{name}.mlp")

    def _attend(self, ops: Ops[T], x: T, normed: T, index: int) -> T:
        name = f"{self._root}layers.{index}.self_attn"
        shape = self.shape
        input_bias, output_bias, _ = self._biases()
        width = shape.heads * shape.head_dim
        kv_width = shape.kv_heads * shape.head_dim
        columns = self._head_columns(self.heads.queries)
        kv_columns = self._head_columns(self.heads.keys)
        queries, keys, values = ops.linears(
            normed,
            [
                linear(f"{name}.q_proj", (width, shape.hidden), columns, input_bias),
                linear(f"{name}.k_proj", (kv_width, shape.hidden), kv_columns, input_bias),
                linear(f"{name}.v_proj", (kv_width, shape.hidden), kv_columns, input_bias),
            ],
        )
        if self._norms_heads:
            queries = ops.norm(queries, self._norm(f"{name}.q_norm", shape.head_dim))
            keys = ops.norm(keys, self._norm(f"{name}.k_norm", shape.head_dim))
        queries = ops.rope(queries, self._rope)
        keys = ops.rope(keys, self._rope)
        attention = AttentionLayer(
            layer=index,
            head_dim=shape.head_dim,
            kv_head_of=self.heads.kv_head_of,
            scale=shape.head_dim**-0.5,
            window=self._windows[index],
        )
        mixed = ops.gather(ops.attention(queries, keys, values, attention), columns, width)
        own = self.split.columns(shape.hidden)
        output = linear(f"{name}.o_proj", (shape.hidden, width), own, output_bias)
        return self._add(ops, x, mixed, output)

    def _feed_forward(self, ops: Ops[T], x: T, normed: T, name: str) -> T:
        hidden = self.shape.hidden
        inner = self.shape.intermediate
        _, _, bias = self._biases()
        columns = self.split.columns(inner)
        gate = linear(f"{name}.gate_proj", (inner, hidden), columns, bias)
        up = linear(f"{name}.up_proj", (inner, hidden), columns, bias)
        down = linear(f"{name}.down_proj", (hidden, inner), self.split.columns(hidden), bias)
        gated = ops.gather(ops.gated_linear(normed, gate, up, self._activation), columns, inner)
        return self._add(ops, x, gated, down)

    def _final_norm(self, ops: Ops[T], x: T) -> T:
        return ops.norm(x, self._norm(self._root + self.final_norm_name, self.shape.hidden))

    def _norm(self, name: str, width: int) -> Norm:
        return Norm(width, whole(f"{name}.weight", width), self._epsilon)


class Mistral(Llama):
    model_type = "mistral"
    _default_positions = 131_072
    _unused_options = ()

    def _biases(self) -> tuple[bool, bool, bool]:
        return False, False, False

    def _window(self, layer: int) -> int | None:
        self.config.require("layer_types")
        return _sliding_window(self)


class Qwen2(Llama):
    model_type = "qwen2"
    _default_positions = 32_768
    _unused_options = ()

    def _biases(self) -> tuple[bool, bool, bool]:
        return True, False, False

    def _window(self, layer: int) -> int | None:
        config = self.config
        config.require("dual_chunk_attention_config")
        kinds = config.get("layer_types")
        if kinds and not (
            isinstance(kinds, list)
            and layer < len(kinds)
            and {*map(str, kinds)} <= {"full_attention", "sliding_attention"}
        ):
            raise config.unsupported("layer_types")
        late = layer >= config.size("max_window_layers", 28, least=0)
        slides = kinds[layer] == "sliding_attention" if kinds else late
        return _sliding_window(self) if slides and config.get("use_sliding_window") else None


class Qwen3(Qwen2):
    model_type = "qwen3"
    _default_head_dim = 128
    _norms_heads = True

    def _biases(self) -> tuple[bool, bool, bool]:
        attention = self.config.get("attention_bias", False)
        return attention, attention, False


def _sliding_window(model: Llama) -> int | None:
    """An absent option means 4096, and a null one means no window."""
    if model.config.get("sliding_window", 4096) is None:
        return None
    return model.config.size("sliding_window", 4096)
