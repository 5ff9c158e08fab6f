"""What to do about a key of config.json that a family's own code has not looked at."""

import re

from samplepool.workers.models.config import ModelConfig

# They concern training, generation, the tokenizer, or how transformers runs the same arithmetic.
_HARMLESS = re.compile(
    r"_.*|.*_token_(id|ids|index)|.*dropout.*|.*_pdrop|.*_version|unsloth_.*"
    r"|output_(attentions|hidden_states|router_logits|scores|past)|return_dict(_in_generate)?"
    r"|architectures|auto_map|model_type|(torch_)?dtype|transformers_weights|transformers\.js_config"
    r"|use_cache|cache_implementation|gradient_checkpointing|chunk_size_feed_forward"
    r"|initializer_range|pretraining_tp|ep_size|router_aux_loss_coef|router_jitter_noise"
    r"|aux_loss_alpha|seq_aux|id2label|label2id|num_labels|problem_type|is_decoder"
    r"|is_encoder_decoder|tokenizer_class|max_length|mtp_.*|mamba_ssm_dtype"
    # Generation settings, which the pool applies or names by itself.
    r"|temperature|(top|min|typical)_p|top_k|do_sample|min_length|(min|max)_new_tokens|stop_strings"
    r"|(repetition|length|diversity)_penalty|num_(beams|beam_groups|return_sequences)"
    r"|(begin_)?suppress_tokens|bad_words_ids|no_repeat_ngram_size|early_stopping"
)
# Some family, or some engine for these families, computes otherwise if one of these is set. Each
# is listed with the values that ask for nothing new.
_ARITHMETIC: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("attention_bias", "mlp_bias", "qkv_bias", "lm_head_bias"), (False,)),
    **dict.fromkeys(("alibi", "use_qk_norm", "qk_layernorm", "add_cross_attention"), (False,)),
    **dict.fromkeys(("use_sliding_window", "use_bidirectional_attention"), (False,)),
    **dict.fromkeys(("attn_output_gate", "use_parallel_residual", "rope_interleave"), (False,)),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling"), (1,)),
    **dict.fromkeys(("logit_scale", "routed_scaling_factor", "n_group", "topk_group"), (1,)),
    **dict.fromkeys(("moe_layer_freq", "decoder_sparse_step"), (1,)),
    **dict.fromkeys(("n_shared_experts", "shared_expert_intermediate_size"), (0,)),
    **dict.fromkeys(("shared_intermediate_size", "first_k_dense_replace"), (0,)),
    **dict.fromkeys(("num_experts", "num_local_experts", "num_kv_shared_layers"), (0,)),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv"), ()),
    **dict.fromkeys(("attention_multiplier", "query_pre_attn_scalar", "swiglu_limit"), ()),
    **dict.fromkeys(("sliding_window", "attention_chunk_size", "no_rope_layers"), ()),
    **dict.fromkeys(("dual_chunk_attention_config", "index_topk", "topk_method"), ()),
    "mlp_only_layers": ([],),
    "norm_topk_prob": (True,),
    "scoring_func": ("softmax",),
    "position_embedding_type": ("rope",),
}


def account_for_other_keys(config: ModelConfig) -> None:
    """Refuse those that are known to change the arithmetic, and warn of those that are unknown."""
    for name in sorted(config.values.keys() - config.asked):
        if name in _ARITHMETIC:
            config.require(name, *_ARITHMETIC[name])
        elif name == "layer_types":
            config.for_each_layer(name, 1, "full_attention")
        elif not _HARMLESS.fullmatch(name) and config.get(name) not in (None, False):
            config.warn(name, "is not applied: this model has no such option in transformers")


def warn_of_other_arithmetic(config: ModelConfig) -> None:
    """For the families whose configs have always run with such keys."""
    for name in sorted(config.values.keys() & _ARITHMETIC.keys() - config.asked):
        if config.get(name) not in _ARITHMETIC[name]:
            config.warn_unused(name)
