"""The models under test, and transformers as their oracle."""

import copy
import functools

import torch
import transformers
from families import FAMILIES, VARIANTS

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "distilbert/distilgpt2"
PYTHIA = "EleutherAI/pythia-160m"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
OLMO = "allenai/OLMo-2-0425-1B-Instruct"
SMOL3 = "HuggingFaceTB/SmolLM3-3B"

# No size is a multiple of a vector, a panel or a shard count.
_SIZES = {
    "vocab_size": 211,
    "hidden_size": 108,
    "intermediate_size": 150,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
_GPT2 = {"vocab_size": 211, "n_embd": 60, "n_layer": 2, "n_head": 5, "n_positions": 256}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def _rope(**options):
    return {"rope_parameters": {"rope_theta": 500.0, **options}}


TINY = {
    "llama": ("llama", torch.bfloat16, {**_SIZES, "tie_word_embeddings": True}),
    "llama2-linear": (
        "llama",
        torch.float16,
        {**_SIZES, "num_key_value_heads": 6, **_rope(rope_type="linear", factor=4.0)},
    ),
    "llama2-dynamic": (
        "llama",
        torch.float32,
        {**_SIZES, **_rope(rope_type="dynamic", factor=2.0)},
    ),
    "llama3": (
        "llama",
        torch.bfloat16,
        {**_SIZES, **_rope(**_LLAMA3, original_max_position_embeddings=64)},
    ),
    "llama-biased": (
        "llama",
        torch.float32,
        {**_SIZES, "attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1},
    ),
    "mistral": ("mistral", torch.bfloat16, {**_SIZES, "sliding_window": 41, "head_dim": 80}),
    "qwen2": (
        "qwen2",
        torch.float32,
        {**_SIZES, "use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    ),
    "qwen2-yarn": (
        "qwen2",
        torch.bfloat16,
        {**_SIZES, **_rope(rope_type="yarn", factor=4.0, original_max_position_embeddings=64)},
    ),
    "qwen3": ("qwen3", torch.bfloat16, {**_SIZES, "head_dim": 40}),
    "gpt2": ("gpt2", torch.float32, _GPT2),
    "gpt2-scaled": ("gpt2", torch.float16, {**_GPT2, "scale_attn_by_inverse_layer_idx": True}),
    # Three layers for three stages, and weights that are spread as a trained model's are.
    "deep": ("llama", torch.bfloat16, {**_SIZES, "num_hidden_layers": 3, "intermediate_size": 301}),
    "deep-gpt2": ("gpt2", torch.float16, {**_GPT2, "n_layer": 3}),
}


def save_tiny(name, folder, recipes=TINY | FAMILIES | VARIANTS):
    model_type, dtype, options = recipes[name]
    config = transformers.AutoConfig.for_model(
        model_type, bos_token_id=1, eos_token_id=2, pad_token_id=None, **copy.deepcopy(options)
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomize(model, spread_as_trained=name.startswith("deep"))
    model.to(dtype).save_pretrained(folder, max_shard_size="100KB" if name == "qwen3" else "1GB")


@torch.no_grad()
def randomize(model, spread_as_trained=False):
    generator = torch.Generator().manual_seed(0)
    stored = model.state_dict()
    buffers = [(key, buffer) for key, buffer in model.named_buffers() if key in stored]
    for key, tensor in sorted([*model.named_parameters(), *buffers]):
        # Biases and gains start at 0 and 1, where leaving them out would go unnoticed.
        is_gain = tensor.ndim == 1 and key.endswith(("weight", "scale", "scalar")) and tensor.any()
        steps = torch.randint(-100, 101, tensor.shape, generator=generator)
        if spread_as_trained:
            steps = 60 * torch.randn(tensor.shape, generator=generator)
        tensor.copy_(steps / 512 + is_gain)


def load(folder, dtype="auto"):
    """torch's grouped product takes no experts of our odd sizes."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, experts_implementation="eager"
    )
    if model.config.model_type == "gpt_oss":  # transformers 5.17 always clamps at 7.
        for layer in model.model.layers:
            layer.mlp.experts.limit = model.config.swiglu_limit
    return model


@functools.cache
def oracle(model):
    return load(model, torch.float32).eval()


@functools.cache
def tokenizer(model):
    return transformers.AutoTokenizer.from_pretrained(model)


@torch.no_grad()
def oracle_logits(model, token_ids):
    return oracle(model)(torch.tensor([list(token_ids)])).logits[0]


@functools.cache
def oracle_greedy(model, prompt, count, penalty=1.0):
    ids = torch.tensor([prompt])
    options = {"do_sample": False, "max_new_tokens": count, "repetition_penalty": penalty}
    tokens = oracle(model).generate(ids, attention_mask=torch.ones_like(ids), **options)
    return tokens[0, len(prompt) :].tolist()
