"""A tiny model of each family beyond the first five, with the options that its real configs use.

As in `models.TINY`, no size is a multiple of a vector, a panel or a shard count.
"""

import torch

_SIZES = {
    "vocab_size": 211,
    "hidden_size": 108,
    "intermediate_size": 75,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"


def _rope(**options):
    return {"rope_parameters": {"rope_theta": 500.0, **options}}


_GEMMA3 = {
    **_SIZES,
    "num_hidden_layers": 3,
    "head_dim": 22,
    "query_pre_attn_scalar": 30,
    "sliding_window": 41,
    "layer_types": [_SLIDING, _FULL, _SLIDING],
    "rope_parameters": {
        _SLIDING: {"rope_type": "default", "rope_theta": 100.0},
        _FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
    },
}
_GEMMA4 = {
    **_SIZES,
    "head_dim": 22,
    "global_head_dim": 44,
    "sliding_window": 37,
    "final_logit_softcapping": 3.0,
    "vocab_size_per_layer_input": 211,
}
_QWEN3_5 = {
    **_SIZES,
    "num_hidden_layers": 3,
    "head_dim": 40,
    "layer_types": [_LINEAR, _FULL, _LINEAR],
    "linear_key_head_dim": 18,
    "linear_value_head_dim": 21,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    **_rope(partial_rotary_factor=0.25, mrope_section=[2, 2, 1], mrope_interleaved=True),
}
_DEEPSEEK = {
    **_SIZES,
    "num_key_value_heads": 6,
    "kv_lora_rank": 37,
    "qk_nope_head_dim": 13,
    "qk_rope_head_dim": 10,
    "v_head_dim": 19,
    "moe_intermediate_size": 35,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "first_k_dense_replace": 1,
}
_NEOX = {name: size for name, size in _SIZES.items() if name != "num_key_value_heads"}

# By name: the model_type, the dtype that it is saved in, and its options.
FAMILIES = {
    "qwen3_moe": (
        "qwen3_moe",
        torch.bfloat16,
        {
            **_SIZES,
            "num_hidden_layers": 3,
            "head_dim": 22,
            "num_experts": 7,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 37,
            "norm_topk_prob": True,
            "mlp_only_layers": [1],
        },
    ),
    "mixtral": (
        "mixtral",
        torch.bfloat16,
        {**_SIZES, "num_local_experts": 5, "sliding_window": 41},
    ),
    "granitemoe": (
        "granitemoe",
        torch.bfloat16,
        {
            **_SIZES,
            "num_local_experts": 19,
            "num_experts_per_tok": 4,
            "intermediate_size": 35,
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.22,
            "attention_multiplier": 0.3,
            "logits_scaling": 1.5,
            "tie_word_embeddings": True,
        },
    ),
    "gemma3_text": ("gemma3_text", torch.bfloat16, _GEMMA3),
    # As E2B and E4B: an embedding for each layer, and layers that reuse keys and values.
    "gemma4_text": (
        "gemma4_text",
        torch.bfloat16,
        {
            **_GEMMA4,
            "num_hidden_layers": 5,
            "layer_types": [_SLIDING, _SLIDING, _FULL, _SLIDING, _FULL],
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 13,
        },
    ),
    # As 26B-A4B: experts, and full layers whose keys are their values.
    "gemma4_text-moe": (
        "gemma4_text",
        torch.bfloat16,
        {
            **_GEMMA4,
            "layer_types": [_SLIDING, _FULL],
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 2,
            "moe_intermediate_size": 35,
            "use_bidirectional_attention": "vision",
        },
    ),
    "phi3": (
        "phi3",
        torch.bfloat16,
        {
            **_SIZES,
            "hidden_size": 144,
            "sliding_window": 45,
            "max_position_embeddings": 1024,
            "original_max_position_embeddings": 256,
            **_rope(
                rope_type="longrope",
                partial_rotary_factor=0.75,
                short_factor=[1 + index / 8 for index in range(9)],
                long_factor=[1.0 + index for index in range(9)],
            ),
        },
    ),
    "olmo2": ("olmo2", torch.float32, _SIZES),
    "smollm3": (
        "smollm3",
        torch.bfloat16,
        {**_SIZES, "no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 7},
    ),
    "gpt_neox": ("gpt_neox", torch.float16, {**_NEOX, "hidden_size": 144}),
    "gpt_oss": (
        "gpt_oss",
        torch.bfloat16,
        {
            **_SIZES,
            "head_dim": 22,
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            "sliding_window": 19,
            "swiglu_limit": 1.5,
            **_rope(**_YARN, truncate=False),
        },
    ),
    "qwen3_5_text": ("qwen3_5_text", torch.bfloat16, {**_QWEN3_5, "tie_word_embeddings": True}),
    "qwen3_5_moe_text": (
        "qwen3_5_moe_text",
        torch.bfloat16,
        {
            **{name: value for name, value in _QWEN3_5.items() if name != "intermediate_size"},
            "num_experts": 7,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 35,
            "shared_expert_intermediate_size": 43,
        },
    ),
    "deepseek_v3": (
        "deepseek_v3",
        torch.bfloat16,
        {
            **_DEEPSEEK,
            "num_hidden_layers": 3,
            "q_lora_rank": 29,
            "n_group": 4,
            "topk_group": 2,
            **_rope(**_YARN, mscale=1.0, mscale_all_dim=1.0),
        },
    ),
}
# The other side of each switch. They are only compared with transformers.
VARIANTS = {
    "qwen3_moe-sparse": (
        "qwen3_moe",
        torch.float32,
        {
            **_SIZES,
            "num_experts": 40,
            "moe_intermediate_size": 9,
            "decoder_sparse_step": 2,
            "attention_bias": True,
            "use_sliding_window": True,
            "sliding_window": 9,
            **_rope(**_YARN),
        },
    ),
    "gemma3_text-capped": (
        "gemma3_text",
        torch.float32,
        {**_GEMMA3, "final_logit_softcapping": 2.0, "attention_bias": True},
    ),
    "gemma4_unified_text": (
        "gemma4_unified_text",
        torch.bfloat16,
        {
            **_GEMMA4,
            "layer_types": [_SLIDING, _FULL],
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
        },
    ),
    "phi3-plain": ("phi3", torch.float16, {**_SIZES, "tie_word_embeddings": True}),
    "olmo2-biased": (
        "olmo2",
        torch.bfloat16,
        {**_SIZES, "num_key_value_heads": 6, "attention_bias": True},
    ),
    "smollm3-biased": (
        "smollm3",
        torch.float32,
        {**_SIZES, "no_rope_layers": [0, 1], "mlp_bias": True, **_rope(**_YARN)},
    ),
    "gpt_neox-serial": (
        "gpt_neox",
        torch.float32,
        {
            **_NEOX,
            "use_parallel_residual": False,
            "attention_bias": False,
            "hidden_act": "gelu_fast",
            **_rope(partial_rotary_factor=1.0),
        },
    ),
    # As Moonlight: queries at full rank, and one group.
    "deepseek_v3-plain": (
        "deepseek_v3",
        torch.float32,
        {
            **_DEEPSEEK,
            "q_lora_rank": None,
            "n_group": 1,
            "topk_group": 1,
            "n_shared_experts": 2,
            "norm_topk_prob": False,
            "rope_interleave": False,
            "attention_bias": True,
            "rms_norm_eps": 1e-2,
        },
    ),
}
