"""The options and tensor names of published models whose weights the tests cannot have.

The facts come from copies of their config.json and safetensors index in public repositories, and
from converters. A comment says where an entry rests on less than that. Of most indexes only some
layers were read. Left out are quantization, and all of a multimodal model's config that is not
about its text model.

In a pattern, {a,b} stands for both a and b, and {experts} for each expert's number.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

_SLIDING = "sliding_attention"
_FULL = "full_attention"
_LINEAR = "linear_attention"


@dataclass(frozen=True, kw_only=True)
class Published:
    config: dict[str, Any]
    root: str = "model."
    outer: str  # The patterns outside the layers.
    layers: list[tuple[Any, str]]  # Some layers' numbers, and the patterns that each of them has.
    experts: int = 0
    unread: str = ""  # Tensors that text generation has no use for. Of a tower, only a few.
    tensors: int | None = None  # How many are read, and their total size, where a source says.
    parameters: int | None = None

    def read_names(self) -> set[str]:
        patterns = self.outer.split()
        for numbers, own in self.layers:
            patterns += [f"{self.root}layers.{at}.{name}" for at in numbers for name in own.split()]
        return {name for pattern in patterns for name in self._expand(pattern)}

    def unread_names(self) -> set[str]:
        return {name for pattern in self.unread.split() for name in self._expand(pattern)}

    def _expand(self, pattern: str) -> Iterator[str]:
        before, *group = re.split(r"\{(.*?)\}", pattern, maxsplit=1)
        if not group:
            yield pattern
            return
        choices = range(self.experts) if group[0] == "experts" else group[0].split(",")
        for after in self._expand(group[1]):
            yield from (f"{before}{choice}{after}" for choice in choices)


def _any_of(numbers):
    return "{" + ",".join(map(str, numbers)) + "}"


def _without(config, *names):
    return {name: value for name, value in config.items() if name not in names}


_TIED = "model.{embed_tokens,norm}.weight "
_UNTIED = _TIED + "lm_head.weight "
_NORMS = "{input,post_attention}_layernorm.weight "
_ATTENTION = "self_attn.{q,k,v,o}_proj.weight "
_HEAD_NORMS = "self_attn.{q,k}_norm.weight "
_MLP = "mlp.{gate,up,down}_proj.weight "
_EXPERTS = "mlp.gate.weight mlp.experts.{experts}.{gate,up,down}_proj.weight "

# fmt: off
_USUAL = {"attention_dropout": 0.0, "initializer_range": 0.02, "use_cache": True}
_SILU = {**_USUAL, "hidden_act": "silu", "torch_dtype": "bfloat16", "tie_word_embeddings": False}

_QWEN3_30B = Published(
    config={
        **_SILU, "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe",
        "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144,
        "num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4,
        "head_dim": 128, "attention_bias": False, "rms_norm_eps": 1e-6,
        "max_position_embeddings": 40960, "rope_theta": 1e6, "rope_scaling": None,
        "use_sliding_window": False, "sliding_window": None, "max_window_layers": 48,
        "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
        "norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": [],
        "output_router_logits": False, "router_aux_loss_coef": 0.001,
        "bos_token_id": 151643, "eos_token_id": 151645, "transformers_version": "4.51.0",
    },
    outer=_UNTIED,
    layers=[(range(48), _NORMS + _ATTENTION + _HEAD_NORMS + _EXPERTS)],
    experts=128,
    tensors=18_867,
)

# No index was found. Only the names of the router and the experts were seen.
_MIXTRAL = Published(
    config={
        **_SILU, "architectures": ["MixtralForCausalLM"], "model_type": "mixtral",
        "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5, "max_position_embeddings": 32768, "rope_theta": 1e6,
        "sliding_window": None, "num_local_experts": 8, "num_experts_per_tok": 2,
        "output_router_logits": False, "router_aux_loss_coef": 0.02,
        "bos_token_id": 1, "eos_token_id": 2, "transformers_version": "4.36.0.dev0",
    },
    outer=_UNTIED,
    layers=[
        (range(32), _NORMS + _ATTENTION),
        (range(32), "block_sparse_moe.gate.weight"),
        (range(32), "block_sparse_moe.experts.{experts}.w{1,2,3}.weight"),
    ],
    experts=8,
)

_GEMMA_LAYER = _NORMS + _MLP + "{pre,post}_feedforward_layernorm.weight "
_GEMMA3 = {
    **_USUAL, "model_type": "gemma3_text", "torch_dtype": "bfloat16",
    "hidden_activation": "gelu_pytorch_tanh", "attention_bias": False, "rms_norm_eps": 1e-6,
    "attn_logit_softcapping": None, "final_logit_softcapping": None,
    "rope_theta": 1_000_000, "rope_local_base_freq": 10_000,
}
_GEMMA3_SCALING = {"rope_type": "linear", "factor": 8.0}

# No index was found. The names are MedGemma's, without its prefix.
_GEMMA3_1B = Published(
    config={
        **_GEMMA3, "architectures": ["Gemma3ForCausalLM"], "cache_implementation": "hybrid",
        "vocab_size": 262144, "hidden_size": 1152, "intermediate_size": 6912,
        "num_hidden_layers": 26, "num_attention_heads": 4, "num_key_value_heads": 1,
        "head_dim": 256, "query_pre_attn_scalar": 256, "max_position_embeddings": 32768,
        "rope_scaling": None, "sliding_window": 512, "sliding_window_pattern": 6,
        "bos_token_id": 2, "eos_token_id": [1, 106], "pad_token_id": 0,
        "transformers_version": "4.52.4",
    },
    outer=_TIED,
    layers=[(range(26), _GEMMA_LAYER + _ATTENTION + _HEAD_NORMS)],
)


def _gemma3_multimodal(text):
    """The names are those in the index of MedGemma 27B, Google's fine-tune of Gemma 3 27B."""
    return Published(
        config={
            "architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3",
            "text_config": text,
        },
        root="language_model.model.",
        outer=f"language_model.{_TIED}",
        layers=[(range(text["num_hidden_layers"]), _GEMMA_LAYER + _ATTENTION + _HEAD_NORMS)],
        unread="multi_modal_projector.{mm_input_projection_weight,mm_soft_emb_norm.weight} "
        "vision_tower.vision_model.{post_layernorm,encoder.layers.0.self_attn.k_proj}.weight",
    )


_GEMMA3_4B = _gemma3_multimodal({
    "model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240,
    "num_hidden_layers": 34, "rope_scaling": _GEMMA3_SCALING, "sliding_window": 1024,
})
_MEDGEMMA = _gemma3_multimodal({
    **_GEMMA3, "vocab_size": 262208, "hidden_size": 5376, "intermediate_size": 21504,
    "num_hidden_layers": 62, "num_attention_heads": 32, "num_key_value_heads": 16,
    "head_dim": 128, "query_pre_attn_scalar": 168, "max_position_embeddings": 131072,
    "rope_scaling": _GEMMA3_SCALING, "sliding_window": 1024,
    "layer_types": ([_SLIDING] * 5 + [_FULL]) * 10 + [_SLIDING] * 2,
})

_TEXT_ROOT = "model.language_model."
_TEXT_TIED = _TEXT_ROOT + "{embed_tokens,norm}.weight "
_GEMMA4 = {
    **_USUAL, "model_type": "gemma4_text", "dtype": "bfloat16", "tie_word_embeddings": True,
    "vocab_size": 262144, "vocab_size_per_layer_input": 262144, "head_dim": 256,
    "global_head_dim": 512, "hidden_activation": "gelu_pytorch_tanh", "attention_bias": False,
    "rms_norm_eps": 1e-6, "final_logit_softcapping": 30.0,
    "rope_parameters": {
        _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
        _FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    },
    "bos_token_id": 2, "eos_token_id": 1, "pad_token_id": 0,
}
_GEMMA4_DENSE = {"enable_moe_block": False, "num_experts": None, "top_k_experts": None}
_GEMMA4_LARGE = {
    **_GEMMA4, "max_position_embeddings": 262144, "sliding_window": 1024,
    "attention_k_eq_v": True, "use_bidirectional_attention": "vision",
    "hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "use_double_wide_mlp": False,
}
_GEMMA4_WRAPPER = {
    "architectures": ["Gemma4ForConditionalGeneration"], "model_type": "gemma4",
    "tie_word_embeddings": True,
}
_GEMMA4_LAYER = _GEMMA_LAYER + "layer_scalar "

# The config is the union of two copies, each of which left some keys out.
_GEMMA4_E2B = Published(
    config={
        **_GEMMA4_WRAPPER,
        "text_config": {
            **_GEMMA4, **_GEMMA4_DENSE, "expert_intermediate_size": None,
            "hidden_size": 1536, "intermediate_size": 6144, "num_hidden_layers": 35,
            "num_attention_heads": 8, "num_key_value_heads": 1, "num_global_key_value_heads": None,
            "max_position_embeddings": 131072, "sliding_window": 512,
            "layer_types": ([_SLIDING] * 4 + [_FULL]) * 7,
            "attention_k_eq_v": False, "use_bidirectional_attention": None,
            "hidden_size_per_layer_input": 256, "num_kv_shared_layers": 20,
            "use_double_wide_mlp": True,
        },
    },
    root=_TEXT_ROOT,
    outer=_TEXT_TIED + _TEXT_ROOT
    + "{embed_tokens_per_layer,per_layer_model_projection,per_layer_projection_norm}.weight",
    layers=[
        (range(35), _GEMMA4_LAYER),
        (range(35), "{per_layer_input_gate,per_layer_projection,post_per_layer_input_norm}.weight"),
        (range(35), "self_attn.{q_proj,q_norm,o_proj}.weight"),
        (range(15), "self_attn.{k_proj,k_norm,v_proj}.weight"),
    ],
    unread=f"{_TEXT_ROOT}layers.{_any_of(range(15, 35))}.self_attn.{{k_proj,k_norm,v_proj}}.weight "
    "model.embed_{audio,vision}.embedding_projection.weight "
    "model.audio_tower.layers.0.self_attn.k_proj.{input_max,linear.weight}",
)


def _gemma4_large(text, more=""):
    """No index was found. The names are E2B's and, for the experts, those that converters read.

    That the full layers have no v_proj follows from attention_k_eq_v.
    """
    layers = range(text["num_hidden_layers"])
    kinds = ([_SLIDING] * 5 + [_FULL]) * (len(layers) // 6)
    return Published(
        config={**_GEMMA4_WRAPPER, "text_config": {**_GEMMA4_LARGE, "layer_types": kinds, **text}},
        root=_TEXT_ROOT,
        outer=_TEXT_TIED,
        layers=[
            (layers, _GEMMA4_LAYER + _HEAD_NORMS + "self_attn.{q,k,o}_proj.weight " + more),
            ([at for at in layers if kinds[at] == _SLIDING], "self_attn.v_proj.weight"),
        ],
    )


_GEMMA4_26B = _gemma4_large(
    {
        "hidden_size": 2816, "intermediate_size": 2112, "num_hidden_layers": 30,
        "num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2,
        "enable_moe_block": True, "num_experts": 128, "top_k_experts": 8,
        "moe_intermediate_size": 704,
    },
    "router.{proj.weight,scale,per_expert_scale} experts.{gate_up,down}_proj "
    "pre_feedforward_layernorm_2.weight post_feedforward_layernorm_{1,2}.weight",
)
_GEMMA4_31B = _gemma4_large({
    **_GEMMA4_DENSE, "expert_intermediate_size": None,
    "hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 60,
    "num_attention_heads": 32, "num_key_value_heads": 16, "num_global_key_value_heads": 4,
})
_GEMMA4_12B = _gemma4_large({
    **_GEMMA4_DENSE, "model_type": "gemma4_unified_text", "moe_intermediate_size": None,
    "hidden_size": 3840, "intermediate_size": 15360, "num_hidden_layers": 48,
    "num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 1,
})
_GEMMA4_12B = replace(
    _GEMMA4_12B,
    config={
        "architectures": ["Gemma4UnifiedForConditionalGeneration"], "model_type": "gemma4_unified",
        "tie_word_embeddings": True,
        "text_config": _without(_GEMMA4_12B.config["text_config"], "dtype"),
    },
    unread="model.embed_{audio,vision}.embedding_projection.weight "
    "model.vision_embedder.{pos_embedding,patch_dense.weight,patch_ln1.bias}",
)

_PHI_CODE = {
    "AutoConfig": "configuration_phi3.Phi3Config",
    "AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM",
}
_PHI3 = {
    **_SILU, "architectures": ["Phi3ForCausalLM"], "model_type": "phi3", "auto_map": _PHI_CODE,
    "vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": 32, "attention_bias": False,
    "rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096, "rope_theta": 1e4,
    "embd_pdrop": 0.0, "resid_pdrop": 0.0,
    "bos_token_id": 1, "eos_token_id": 32000, "pad_token_id": 32000,
}
# From the index of a fine-tune of Phi-4-mini. None was found for the other two.
_PHI_LAYERS = [(range(32), _NORMS + "self_attn.{qkv,o}_proj.weight mlp.{gate_up,down}_proj.weight")]

_PHI3_MINI = Published(
    config={
        **_PHI3, "_name_or_path": "Phi-3-mini-4k-instruct", "max_position_embeddings": 4096,
        "rope_scaling": None, "sliding_window": 2047, "transformers_version": "4.40.2",
    },
    outer=_UNTIED,
    layers=_PHI_LAYERS,
)
# From a conversion to MLX. The factors are rounded here to two decimals.
_PHI35_MINI = Published(
    config={
        **_PHI3, "max_position_embeddings": 131072, "sliding_window": 262144,
        "transformers_version": "4.43.3",
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [
                1.0, 1.02, 1.03, 1.03, *[1.05] * 5, 1.07, 1.1, 1.11, 1.16, 1.16, 1.17, 1.29, 1.34,
                1.68, 1.79, 1.82, 1.85, 1.88, 1.91, 1.94, 1.99, *[2.02] * 6, *[2.03] * 9, 2.08,
                2.09, 2.19, 2.22, 2.59, 2.73, 2.75, 2.84,
            ],
            "long_factor": [
                1.08, 1.11, 1.14, 1.34, 1.59, 1.6, 1.62, 2.62, 3.23, 3.23, 4.79, 7.4, 7.7, 9.09,
                12.2, 17.67, 24.46, 28.57, 30.42, 30.84, 32.59, 32.93, 42.32, 44.96, 50.34, 50.45,
                57.55, 57.93, 58.21, 60.14, 62.61, 62.62, 62.71, 63.14, 63.14, 63.77, 63.93, 63.96,
                63.97, 64.03, 64.07, 64.08, 64.12, 64.41, 64.48, 64.51, 64.53, 64.84,
            ],
        },
    },
    outer=_UNTIED,
    layers=_PHI_LAYERS,
)
_PHI4_MINI = Published(
    config={
        **_PHI3, "_name_or_path": "Phi-4-mini-instruct", "transformers_version": "4.45.0",
        "auto_map": {**_PHI_CODE, "AutoTokenizer": "Xenova/gpt-4o"},
        "vocab_size": 200064, "num_attention_heads": 24, "num_key_value_heads": 8,
        "tie_word_embeddings": True, "mlp_bias": False, "lm_head_bias": False,
        "full_attn_mod": 1, "interpolate_factor": 1, "partial_rotary_factor": 0.75,
        "max_position_embeddings": 131072, "sliding_window": 262144,
        "bos_token_id": 199999, "eos_token_id": 199999, "pad_token_id": 199999,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1.0] * 48,
            "long_factor": [
                *(1.118320672**pair for pair in range(31)),  # The config lists these powers.
                32.03, 32.1, 32.13, 32.23, 32.6, 32.61, 32.64, 32.66, 32.7, 32.71, 32.93, 32.97,
                33.28, 33.49, 33.5, 44.16, 47.77,
            ],
        },
    },
    outer=_TIED,
    layers=_PHI_LAYERS,
    parameters=3_836_021_760,
)

# The names are from a listing of the loaded model.
_OLMO2 = Published(
    config={
        **_SILU, "architectures": ["Olmo2ForCausalLM"], "model_type": "olmo2", "use_cache": False,
        "_name_or_path": "allenai/open_instruct_dev", "transformers_version": "4.47.0.dev0",
        "vocab_size": 100352, "hidden_size": 4096, "intermediate_size": 11008,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 32,
        "attention_bias": False, "rms_norm_eps": 1e-6, "max_position_embeddings": 4096,
        "rope_theta": 500_000, "rope_scaling": None,
        "eos_token_id": 100257, "pad_token_id": 100277,
    },
    outer=_UNTIED,
    layers=[
        (range(32), _ATTENTION + _HEAD_NORMS + _MLP),
        (range(32), "post_{attention,feedforward}_layernorm.weight"),
    ],
)

# Only the index's layers were seen. It has the experts' matrices in MXFP4, as _blocks and _scales.
_GPT_OSS = Published(
    config={
        **_without(_SILU, "torch_dtype"), "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss", "transformers_version": "4.55.0.dev0",
        "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880,
        "num_hidden_layers": 24, "num_attention_heads": 64, "num_key_value_heads": 8,
        "head_dim": 64, "attention_bias": True, "rms_norm_eps": 1e-5,
        "layer_types": [_SLIDING, _FULL] * 12, "sliding_window": 128,
        "max_position_embeddings": 131072, "initial_context_length": 4096, "rope_theta": 150_000,
        "rope_scaling": {
            "rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0,
            "original_max_position_embeddings": 4096, "truncate": False,
        },
        "num_local_experts": 32, "num_experts_per_tok": 4, "experts_per_token": 4,
        "swiglu_limit": 7.0, "output_router_logits": False, "router_aux_loss_coef": 0.9,
        "eos_token_id": 200002, "pad_token_id": 199999,
    },
    outer=_UNTIED,
    layers=[
        (range(24), _NORMS + "self_attn.{q,k,v,o}_proj.{weight,bias} self_attn.sinks"),
        (range(24), "mlp.router.{weight,bias} mlp.experts.{gate_up,down}_proj{,_bias}"),
    ],
)

_QWEN35 = {
    **_USUAL, "dtype": "bfloat16", "hidden_act": "silu", "vocab_size": 248320, "head_dim": 256,
    "attention_bias": False, "attn_output_gate": True, "rms_norm_eps": 1e-6,
    "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_num_key_heads": 16,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128, "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False,
    "max_position_embeddings": 262144, "eos_token_id": 248044,
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 10_000_000, "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10], "mrope_interleaved": True,
    },
}
_QWEN_27B = {
    **_QWEN35, "model_type": "qwen3_5_text", "hidden_size": 5120, "intermediate_size": 17408,
    "num_hidden_layers": 64, "layer_types": ([_LINEAR] * 3 + [_FULL]) * 16,
    "num_attention_heads": 24, "num_key_value_heads": 4, "linear_num_value_heads": 48,
}
_QWEN_35B = {
    **_QWEN35, "model_type": "qwen3_5_moe_text", "hidden_size": 2048,
    "num_hidden_layers": 40, "layer_types": ([_LINEAR] * 3 + [_FULL]) * 10,
    "num_attention_heads": 16, "num_key_value_heads": 2, "linear_num_value_heads": 32,
    "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512, "router_aux_loss_coef": 0.001,
}
_ONLY_QWEN35 = {"mlp_only_layers": []}
_ONLY_QWEN36 = {
    "bos_token_id": 248044, "pad_token_id": None, "partial_rotary_factor": 0.25,
    "tie_word_embeddings": False,
}
_QWEN_SHARED = "mlp.shared_expert.{gate,up,down}_proj.weight mlp.shared_expert_gate.weight "
_QWEN_STACKED = _QWEN_SHARED + "mlp.gate.weight mlp.experts.{gate_up,down}_proj"


def _qwen35_layers(text, mlp):
    kinds = list(enumerate(text["layer_types"]))
    linear = "linear_attn.{A_log,dt_bias} linear_attn.{conv1d,norm,out_proj}.weight "
    linear += "linear_attn.in_proj_{qkv,z,a,b}.weight"
    return [
        (range(len(kinds)), _NORMS + mlp),
        ([at for at, kind in kinds if kind == _FULL], _ATTENTION + _HEAD_NORMS),
        ([at for at, kind in kinds if kind == _LINEAR], linear),
    ]


def _qwen35(text):
    """The names are from the index of Qwen3.6-35B-A3B. None was found for a dense model."""
    is_moe = "num_experts" in text
    return Published(
        config={
            "architectures": [f"Qwen3_5{'Moe' * is_moe}ForConditionalGeneration"],
            "model_type": text["model_type"].removesuffix("_text"),
            "tie_word_embeddings": False, "text_config": text,
        },
        root=_TEXT_ROOT,
        outer=_TEXT_TIED + "lm_head.weight",
        layers=_qwen35_layers(text, _QWEN_STACKED if is_moe else _MLP),
        unread="model.visual.{blocks.9.norm1,merger.norm,patch_embed.proj,pos_embed}.weight "
        "mtp.{fc,norm,pre_fc_norm_hidden,layers.0.self_attn.k_proj}.weight",
    )


# Someone's pruned copy. It has a text model's config under the multimodal class's name, and a
# tensor for each expert.
_QWEN35_PRUNED = Published(
    config={
        **_QWEN_35B, **_ONLY_QWEN35, **_ONLY_QWEN36, "bos_token_id": None, "dtype": "float16",
        "architectures": ["Qwen3_5MoeForConditionalGeneration"], "num_experts": 180,
        "output_router_logits": False, "transformers_version": "5.2.0",
    },
    root=_TEXT_ROOT,
    outer=_TEXT_TIED + "lm_head.weight",
    layers=_qwen35_layers(_QWEN_35B, _QWEN_SHARED + _EXPERTS),
    experts=180,
    parameters=25_091_371_648,
)

_DEEPSEEK = {
    **_SILU, "architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3",
    "auto_map": {
        "AutoConfig": "configuration_deepseek.DeepseekV3Config",
        "AutoModel": "modeling_deepseek.DeepseekV3Model",
        "AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM",
    },
    "attention_bias": False, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
    "v_head_dim": 128, "ep_size": 1, "moe_layer_freq": 1, "norm_topk_prob": True,
    "scoring_func": "sigmoid", "topk_method": "noaux_tc",
}
# No index was found for these two. The names are those that converters read.
_LATENT = _NORMS + "self_attn.{kv_a_proj_with_mqa,kv_a_layernorm,kv_b_proj,o_proj}.weight "
_DEEPSEEK_MOE = _EXPERTS + "mlp.gate.e_score_correction_bias "
_DEEPSEEK_MOE += "mlp.shared_experts.{gate,up,down}_proj.weight"

_DEEPSEEK_V3 = Published(
    config={
        **_DEEPSEEK, "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432,
        "num_hidden_layers": 61, "num_attention_heads": 128, "num_key_value_heads": 128,
        "q_lora_rank": 1536, "rms_norm_eps": 1e-6, "num_nextn_predict_layers": 1,
        "max_position_embeddings": 163840, "rope_theta": 10_000,
        "rope_scaling": {
            "type": "yarn", "factor": 40, "beta_fast": 32, "beta_slow": 1, "mscale": 1.0,
            "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096,
        },
        "first_k_dense_replace": 3, "n_routed_experts": 256, "n_shared_experts": 1,
        "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "n_group": 8, "topk_group": 4,
        "routed_scaling_factor": 2.5,
        "bos_token_id": 0, "eos_token_id": 1, "transformers_version": "4.33.1",
    },
    outer=_UNTIED,
    layers=[
        (range(61), _LATENT + "self_attn.{q_a_proj,q_a_layernorm,q_b_proj}.weight"),
        (range(3), _MLP),
        (range(3, 61), _DEEPSEEK_MOE),
    ],
    experts=256,
    unread="model.layers.61.{embed_tokens,enorm,hnorm,eh_proj,self_attn.o_proj}.weight "
    "model.layers.61.shared_head.{norm,head}.weight "
    "model.layers.61.mlp.experts.{experts}.up_proj.weight",
)
_MOONLIGHT = Published(
    config={
        **_DEEPSEEK, "vocab_size": 163840, "hidden_size": 2048, "intermediate_size": 11264,
        "num_hidden_layers": 27, "num_attention_heads": 16, "num_key_value_heads": 16,
        "q_lora_rank": None, "rms_norm_eps": 1e-5, "num_nextn_predict_layers": 0,
        "max_position_embeddings": 8192, "rope_theta": 5e4,
        "first_k_dense_replace": 1, "n_routed_experts": 64, "n_shared_experts": 2,
        "num_experts_per_tok": 6, "moe_intermediate_size": 1408, "n_group": 1, "topk_group": 1,
        "routed_scaling_factor": 2.446, "aux_loss_alpha": 0.001, "seq_aux": True,
        "pretraining_tp": 1,
        "bos_token_id": 163584, "eos_token_id": 163586, "transformers_version": "4.46.3",
    },
    outer=_UNTIED,
    layers=[
        (range(27), _LATENT + "self_attn.q_proj.weight"),
        (range(1), _MLP),
        (range(1, 27), _DEEPSEEK_MOE),
    ],
    experts=64,
    unread=f"model.layers.{_any_of(range(27))}.self_attn.rotary_emb.inv_freq",
    tensors=5317,
)
# fmt: on

PUBLISHED = {
    "Qwen3-30B-A3B": _QWEN3_30B,
    "Mixtral-8x7B-v0.1": _MIXTRAL,
    "gemma-3-1b-it": _GEMMA3_1B,
    "gemma-3-4b-it": _GEMMA3_4B,
    "medgemma-27b-it": _MEDGEMMA,
    "gemma-4-E2B": _GEMMA4_E2B,
    "gemma-4-12B": _GEMMA4_12B,
    "gemma-4-26B-A4B": _GEMMA4_26B,
    "gemma-4-31B-it": _GEMMA4_31B,
    "Phi-3-mini-4k-instruct": _PHI3_MINI,
    "Phi-3.5-mini-instruct": _PHI35_MINI,
    "Phi-4-mini-instruct": _PHI4_MINI,
    "OLMo-2-7B": _OLMO2,
    "gpt-oss-20b": _GPT_OSS,
    "Qwen3.5-27B": _qwen35(_QWEN_27B | _ONLY_QWEN35),
    "Qwen3.5-35B-A3B": _qwen35(_QWEN_35B | _ONLY_QWEN35),
    "Qwen3.5-25B-REAP-A3B": _QWEN35_PRUNED,
    "Qwen3.6-27B": _qwen35(_QWEN_27B | _ONLY_QWEN36 | {"output_gate_type": "swish"}),
    # The config is that of NVIDIA's quantized copy.
    "Qwen3.6-35B-A3B": _qwen35(_QWEN_35B | _ONLY_QWEN36 | {"output_router_logits": False}),
    "DeepSeek-V3": _DEEPSEEK_V3,
    "Moonlight-16B-A3B": _MOONLIGHT,
}
