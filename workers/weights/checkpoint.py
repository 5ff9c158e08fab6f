"""Find a model's files, in a folder or on the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

from samplepool.sampling.errors import InvalidParameterError

SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model"]
_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def locate(name: str, revision: str | None, patterns: list[str], field: str = "model") -> Path:
    """The folder `name`, or that of the hub's files that match `patterns`, fetched if need be."""
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser().resolve()
    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]
            )
        )
    except Exception as error:  # The hub's client raises many kinds, by version and transport.
        reason = " ".join(str(error).split())[:300]
        raise InvalidParameterError(
            field, f"{name!r} is not a folder, and the hub did not serve it: {reason}"
        ) from error


def locate_weights(name: str, revision: str | None) -> Path:
    return locate(name, revision, [*SMALL_FILES, "model*.safetensors"])


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InvalidParameterError("model", f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise InvalidParameterError("model", f"{path} should hold a JSON object")
    return content


def weight_files(folder: Path) -> list[Path]:
    """The folder's one safetensors file, or those that its index lists."""
    if (folder / _SINGLE).exists():
        return [folder / _SINGLE]
    if not (folder / _INDEX).exists():
        raise InvalidParameterError(
            "model", f"{folder} has no {_SINGLE} or {_INDEX}; only safetensors weights are read"
        )
    weight_map = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(weight_map, dict):
        raise InvalidParameterError("model", f"{folder / _INDEX} has no weight_map")
    return [folder / name for name in sorted(set(map(str, weight_map.values())))]


def refuse_unread(names: frozenset[str]) -> None:
    """A tensor that nothing reads means that the config describes another model than the files."""
    if names:
        raise InvalidParameterError("model", f"the config has no use for the tensor {min(names)}")
