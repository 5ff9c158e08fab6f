"""Name the files in a model's folder that would change the output, and that the pool passes by."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from samplepool.workers.weights.checkpoint import (
    ADAPTER_CONFIG,
    CONFIG,
    MERGE_ADVICE,
    entry_file,
    list_briefly,
    other_weight_files,
    read_json,
)

# AutoGPTQ's, AutoAWQ's, ModelOpt's and exllama's. transformers reads none of them.
_QUANTIZATION_CONFIGS = (
    "quantize_config.json",
    "quant_config.json",
    "hf_quant_config.json",
    "quantization_config.json",
)
_TOKENIZER_CONFIG = "tokenizer_config.json"
_CUSTOM_GENERATE = "custom_generate/generate.py"


def describe_unused_files(
    folder: Path, tokenizer_folder: Path, model_config: Mapping[str, Any]
) -> Iterator[str]:
    """A warning for each kind of such files."""
    others = other_weight_files(folder)
    if adapter := _adapter_files(folder):
        problem = f"The PEFT adapter in {folder} ({list_briefly(adapter)}) is not applied"
        yield f"{problem}, so the output is the base model's. To use it, {MERGE_ADVICE}."
    entry = entry_file(folder)
    if others := [name for name in others if name not in adapter]:
        yield f"The weights in {folder} come from {entry}, and not from {list_briefly(others)}."
    if not model_config.get("quantization_config"):
        for name in _QUANTIZATION_CONFIGS:
            if (folder / name).exists():
                problem = f"{CONFIG} has no quantization_config, so the model counts as unquantized"
                yield f"{folder / name} is set aside: {problem}."
    for path in _custom_code(folder, tokenizer_folder, model_config):
        yield f"The custom code in {path} is never run. Built-in code takes its place."


def _adapter_files(folder: Path) -> list[str]:
    """PEFT saves an adapter that has a name of its own in a subfolder."""
    patterns = (ADAPTER_CONFIG, "adapter_model.*", f"*/{ADAPTER_CONFIG}")
    paths = (path for pattern in patterns for path in sorted(folder.glob(pattern)))
    return [str(path.relative_to(folder)) for path in paths]


def _custom_code(
    folder: Path, tokenizer_folder: Path, model_config: Mapping[str, Any]
) -> Iterator[str]:
    if model_config.get("auto_map"):
        yield f"the auto_map of {folder / CONFIG}"
    path = tokenizer_folder / _TOKENIZER_CONFIG
    if path.exists() and read_json(path).get("auto_map"):
        yield f"the auto_map of {path}"
    if (folder / _CUSTOM_GENERATE).exists():
        yield str(folder / _CUSTOM_GENERATE)
