"""Find a model's files, and read slices of its safetensors without a framework."""

import json
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.models.ops import Weight

SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model"]
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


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


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        # It gives NumPy the bfloat16 that safetensors asks for, and takes half a second to load.
        import ml_dtypes  # noqa: F401

        self._files: dict[str, Any] = {}  # by tensor name
        for path in weight_files(folder):
            try:
                file = safe_open(path, framework="numpy")
            except (OSError, SafetensorError) as error:
                raise InvalidParameterError("model", f"cannot read {path}: {error}") from None
            self._files.update(dict.fromkeys(file.keys(), file))
        self.names = frozenset(self._files)
        self.bytes = sum(path.stat().st_size for path in weight_files(folder))

    def read(self, weight: Weight) -> NDArray[Any]:
        """The weight's own rows, as stored. The rest of the tensor stays on disk."""
        if weight.name not in self._files:
            raise InvalidParameterError("model", f"the checkpoint lacks {weight.name}")
        tensor = self._files[weight.name].get_slice(weight.name)
        stored_shape = weight.shape[::-1] if weight.transposed else weight.shape
        if tuple(tensor.get_shape()) != stored_shape:
            problem = (
                f"has shape {tuple(tensor.get_shape())}, but the config implies {stored_shape}"
            )
            raise InvalidParameterError("model", f"{weight.name} {problem}")
        if tensor.get_dtype() not in ("BF16", "F16", "F32"):
            problem = f"is stored as {tensor.get_dtype()}; BF16, F16 and F32 are supported"
            raise InvalidParameterError("model", f"{weight.name} {problem}")
        rows = slice(weight.rows.start, weight.rows.stop)
        values: NDArray[Any] = tensor[:, rows].T if weight.transposed else tensor[rows]
        return values


def refuse_unread(names: frozenset[str]) -> None:
    if names:
        raise InvalidParameterError("model", f"the config has no use for the tensor {min(names)}")
