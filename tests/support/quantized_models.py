"""Quantized checkpoints of any model, each beside its float32 copy, made by others' code."""

import re
import shutil
from types import SimpleNamespace

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from model_folders import edit_json
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

# Qwen3.5's FP8 checkpoints leave in_proj_a and in_proj_b alone, which run with their neighbours.
USUAL = r"(?!.*(embed|lm_head|in_proj_[ab]\.|conv1d|bias|wte|wpe))"
_SIZES = {
    "vocab_size": 211,
    "hidden_size": 192,
    "intermediate_size": 320,
    "num_hidden_layers": 1,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
}
# The libraries want groups that divide a layer's inputs.
RECIPES = {
    "llama": ("llama", torch.bfloat16, _SIZES),
    "qwen3_moe": (
        "qwen3_moe",
        torch.bfloat16,
        {**_SIZES, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    ),
    "gpt_oss": (
        "gpt_oss",
        torch.bfloat16,
        {
            **_SIZES,
            "num_hidden_layers": 2,
            "num_local_experts": 3,
            "num_experts_per_tok": 2,
            "intermediate_size": 288,
        },
    ),
}
EXPERTS = r".*experts\.\w+_proj$"


class CompressedTensors:
    """`weights` is that of a config's group."""

    def __init__(self, stored_as, scale_dtype=torch.bfloat16, **weights):
        self.arguments = QuantizationArgs(**weights)
        self.scheme = QuantizationScheme(targets=["Linear"], weights=self.arguments)
        self.compressor = BaseCompressor.get_value_from_registry(stored_as)
        self.scale_dtype = scale_dtype
        self.group = self.scheme.model_dump(mode="json") | {"format": stored_as}
        self.config = {"quant_method": "compressed-tensors", "config_groups": {"one": self.group}}

    def __call__(self, matrix):
        """Its tensors by the ends of their names, and its float32 values."""
        if matrix.ndim == 3:
            parts, values = zip(*map(self, matrix), strict=True)
            tensors = {end: torch.stack([part[end] for part in parts]) for end in parts[0]}
            if "_shape" in tensors:
                tensors["_shape"] = torch.tensor(matrix.shape)
            return tensors, torch.stack(values)
        matrix = matrix.float()
        scale, zero_point = calculate_qparams(*self._extremes(matrix), self.arguments)
        scale = scale.to(self.scale_dtype)
        given = {"weight": matrix, "weight_scale": scale, "weight_zero_point": zero_point}
        stored = self.compressor.compress(given, self.scheme)
        widened = stored | {"weight_scale": scale.float()}
        values = self.compressor.decompress(widened, self.scheme)["weight"]
        return {name.removeprefix("weight"): tensor for name, tensor in stored.items()}, values

    def _extremes(self, matrix):
        if self.arguments.strategy == "tensor":
            return matrix.min().reshape(1), matrix.max().reshape(1)
        rows, inputs = self.arguments.block_structure or (1, self.arguments.group_size)
        size = rows, inputs or matrix.shape[1]
        largest = torch.nn.MaxPool2d(size, ceil_mode=True)
        return -largest(-matrix[None])[0], largest(matrix[None])[0]


class BlockFp8:
    """As DeepSeek and Qwen publish it: the last blocks of a matrix may be partial."""

    def __init__(self, *block, scale_fmt="float"):
        self.block = block
        self.config = {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "fmt": "e4m3",
            "scale_fmt": scale_fmt,
            "weight_block_size": list(block),
        }
        self.owner = SimpleNamespace(quantization_config=SimpleNamespace(**self.config))

    def __call__(self, matrix):
        rows, inputs = matrix.shape[-2:]
        padding = 0, -inputs % self.block[1], 0, -rows % self.block[0]
        stored = Fp8Quantize(self.owner).convert({"": torch.nn.functional.pad(matrix, padding)})
        values = Fp8Dequantize(self.owner)._dequantize_one(*stored.values(), torch.float32)
        return stored | {"": stored[""][..., :rows, :inputs]}, values[..., :rows, :inputs]


class Mxfp4:
    """Random codes, since transformers' code that chooses them needs a GPU."""

    def __init__(self):
        kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
        self.config = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, matrix):
        experts, inputs, outputs = matrix.shape
        shape = experts, outputs, inputs // 32
        options = {"dtype": torch.uint8, "generator": self.generator}
        blocks = torch.randint(256, (*shape, 16), **options)
        scales = torch.randint(119, 123, shape, **options)
        scales[:, 0, 0] = 0  # The least scale, which is subnormal in float32.
        values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {"_blocks": blocks, "_scales": scales}, values


def int4(**weights):
    return CompressedTensors("pack-quantized", num_bits=4, **weights)


def quantize(original, root, quantizers):
    """Returns the two folders. A matrix gets the quantizer of the first pattern that it matches."""
    stored = {}
    floats = {}
    for path in sorted(original.glob("*.safetensors")):
        for name, tensor in sorted(load_file(path).items()):
            matching = [one for pattern, one in quantizers.items() if re.match(pattern, name)]
            parts, floats[name] = {"": tensor}, tensor.float()
            if matching and tensor.ndim > 1:
                parts, floats[name] = matching[0](tensor)
            stored |= {name + end: part for end, part in parts.items()}
    for name, tensors in {"quantized": stored, "floats": floats}.items():
        shutil.copytree(original, root / name, ignore=shutil.ignore_patterns("*.safetensors*"))
        contiguous = {key: tensor.contiguous() for key, tensor in tensors.items()}
        save_file(contiguous, root / name / "model.safetensors", {"format": "pt"})
    first, *others = quantizers.values()
    config = first.config
    if others:
        groups = {f"group_{at}": one.group for at, one in enumerate(quantizers.values())}
        config = config | {"format": "mixed-precision", "config_groups": groups}
    edit_json(root / "quantized" / "config.json", quantization_config=config)
    return root / "quantized", root / "floats"
