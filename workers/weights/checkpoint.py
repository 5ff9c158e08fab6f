"""Find a model's files, in a folder or on the Hugging Face hub."""

import json
import os
from pathlib import Path
from typing import Any

from samplepool.sampling.errors import InvalidParameterError

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS)
MERGE_ADVICE = "merge it into its base model with PEFT's merge_and_unload(), and save that"

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
# What `save_pretrained(variant="fp16")` writes in place of those two.
_VARIANT_SINGLE = "model.*.safetensors"
_VARIANT_INDEX = "model.safetensors.index.*.json"
_OTHER_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "consolidated*.pth", "*.gguf")


def is_local(name: str) -> bool:
    return os.path.isdir(Path(name).expanduser())


def locate_settings(name: str, revision: str | None, field: str = "model") -> Path:
    """The folder `name`, or a hub model's with its configs and tokenizer, fetched if need be."""
    if is_local(name):
        return Path(name).expanduser().resolve()
    from samplepool.workers.weights import hub

    return hub.fetch_settings(name, revision, field)


def locate_weights(name: str, revision: str | None) -> Path:
    """Like `locate_settings`, with the weights too. It fetches only those that will be read."""
    folder = locate_settings(name, revision)
    if is_local(name):
        return folder
    from samplepool.workers.weights import hub

    hub.fetch_files(name, folder, [_configured_entry(folder) or SINGLE])
    if not _entries(folder):
        hub.fetch_matching(name, folder, [_VARIANT_SINGLE])
    hub.fetch_files(name, folder, files_behind(folder, entry_file(folder)))
    return folder


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidParameterError("model", f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise InvalidParameterError("model", f"{path} should hold a JSON object")
    return content


def read_config(folder: Path) -> dict[str, Any]:
    if (folder / ADAPTER_CONFIG).exists() and not (folder / CONFIG).exists():
        raise _only_an_adapter(folder)
    return read_json(folder / CONFIG)


def entry_file(folder: Path) -> str:
    """The name of the one file that holds the weights, or of the index that lists their files."""
    entries = _entries(folder)
    if not entries:
        raise _no_weights(folder)
    if len(entries) > 1:
        problem = f"{folder} has several variants ({', '.join(entries)})"
        advice = f"name one as transformers_weights in {CONFIG}"
        raise InvalidParameterError("model", f"{problem}; {advice}")
    return entries[0]


def weight_files(folder: Path) -> list[str]:
    """The safetensors files to read, by name. Raises InvalidParameterError if one is missing."""
    entry = entry_file(folder)
    names = files_behind(folder, entry)
    for name in names:
        if not os.path.isfile(folder / name):
            lister = CONFIG if name == entry else entry
            raise InvalidParameterError("model", f"{folder} lacks {name}, which {lister} names")
    return names


def other_weight_files(folder: Path) -> list[str]:
    """The files that `weight_files` leaves out, and that may hold other weights."""
    others = _weight_like_files(folder).difference(weight_files(folder))
    # Mistral publishes each model with a second copy for its own code.
    return sorted(name for name in others if not name.startswith("consolidated"))


def list_briefly(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more


def refuse_unread(names: frozenset[str]) -> None:
    """A tensor that nothing reads means that the config describes another model than the files."""
    if names:
        raise InvalidParameterError("model", f"the config has no use for the tensor {min(names)}")


def _entries(folder: Path) -> list[str]:
    """The candidates for `entry_file`. The first three steps are in transformers' order."""
    if configured := _configured_entry(folder):
        return [configured]
    for name in (SINGLE, INDEX):
        if (folder / name).is_file():
            return [name]
    indexes = [path.name for path in folder.glob(_VARIANT_INDEX)]
    shards = {name for index in indexes for name in files_behind(folder, index)}
    singles = {path.name for path in folder.glob(_VARIANT_SINGLE)} - shards
    return sorted([*indexes, *singles])


def _configured_entry(folder: Path) -> str | None:
    name = read_config(folder).get("transformers_weights")
    if name is None:
        return None
    if not (isinstance(name, str) and name.endswith((".safetensors", ".json"))):
        problem = f"config transformers_weights={name!r} should name a safetensors file or index"
        raise InvalidParameterError("model", problem)
    return name


def files_behind(folder: Path, entry: str) -> list[str]:
    if not entry.endswith(".json"):
        return [entry]
    weight_map = read_json(folder / entry).get("weight_map")
    if not (weight_map and isinstance(weight_map, dict)):
        raise InvalidParameterError("model", f"{folder / entry} has no weight_map")
    return sorted(set(map(str, weight_map.values())))


def _weight_like_files(folder: Path) -> set[str]:
    return {path.name for pattern in _OTHER_WEIGHTS for path in folder.glob(pattern)}


def _no_weights(folder: Path) -> InvalidParameterError:
    if (folder / ADAPTER_CONFIG).exists():
        return _only_an_adapter(folder)
    for name in (SINGLE, INDEX):
        if (folder / name).is_symlink():
            problem = f"{folder / name} links to {(folder / name).readlink()}, which is no file"
            return InvalidParameterError("model", problem)
    problem = f"{folder} has no {SINGLE} or {INDEX}"
    if others := sorted(_weight_like_files(folder)):
        problem += f", but has {list_briefly(others)}"
    advice = "only safetensors weights are read, as transformers' save_pretrained writes them"
    return InvalidParameterError("model", f"{problem}; {advice}")


def _only_an_adapter(folder: Path) -> InvalidParameterError:
    base = read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
    problem = f"{folder} holds a PEFT adapter ({ADAPTER_CONFIG}) for {base!r}, and no whole model"
    return InvalidParameterError("model", f"{problem}; {MERGE_ADVICE}")
