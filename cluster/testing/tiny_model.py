"""A Llama with random weights and a byte tokenizer, made in an instant and with no network."""

import json
import os
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_HEADS = 4
_END = "<end>"
_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "


def make_tiny_model(folder: str | os.PathLike[str], seed: int = 0) -> Path:
    """Write it to `folder`, and return that. It takes text and chats, and writes nonsense.

    Raises FileExistsError unless the folder is new or empty.
    """
    return write_llama(Path(folder), seed, hidden=64, layers=4)


def write_llama(path: Path, seed: int, hidden: int, layers: int) -> Path:
    path.mkdir(parents=True, exist_ok=True)
    if any(path.iterdir()):
        raise FileExistsError(f"{path} is not empty")
    vocab_size = _write_tokenizer(path)
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": vocab_size,
        "hidden_size": hidden,
        "intermediate_size": 2 * hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": _HEADS,
        "max_position_embeddings": 2048,
        "eos_token_id": 0,
    }
    (path / "config.json").write_text(json.dumps(config))
    _write_weights(path, seed, vocab_size, hidden, layers)
    return path


def _write_tokenizer(path: Path) -> int:
    """A token for each byte, and one that ends a text. Returns their number."""
    pieces = [_END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_END])
    tokenizer.save(str(path / "tokenizer.json"))

    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END}
    (path / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": _TEMPLATE}))
    return len(pieces)


def _write_weights(path: Path, seed: int, vocab_size: int, hidden: int, layers: int) -> None:
    inner = 2 * hidden
    spread = 1.6 / hidden**0.5
    shapes = dict.fromkeys(("model.embed_tokens", "lm_head"), (vocab_size, hidden))
    gains = ["model.norm"]
    for layer in (f"model.layers.{index}" for index in range(layers)):
        shapes |= {f"{layer}.self_attn.{part}_proj": (hidden, hidden) for part in "qkvo"}
        shapes |= {f"{layer}.mlp.{part}_proj": (inner, hidden) for part in ("gate", "up")}
        shapes[f"{layer}.mlp.down_proj"] = hidden, inner
        gains += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
    rng = np.random.default_rng(seed)
    weights = {name: rng.normal(0, spread, shape) for name, shape in shapes.items()}
    weights |= {name: np.ones(hidden) for name in gains}
    tensors = {f"{name}.weight": value.astype(np.float32) for name, value in weights.items()}
    save_file(tensors, path / "model.safetensors", {"format": "pt"})
