"""The forms in which a caller gives weights or an adapter, each as named arrays and a config."""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import fsspec
from numpy.typing import NDArray

from samplepool.cluster.errors import blaming
from samplepool.cluster.weights.tensors import as_array, unusable_dtype
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.weights import checkpoint
from samplepool.workers.weights.source import TYPES, FolderSource, WeightSource

_FORMS = "a folder, a hub name, a URL, a torch module, a mapping, or an iterable of (name, tensor)"


class Incoming(NamedTuple):
    """An array is valid only until the next is read. Reading raises InvalidParameterError."""

    arrays: Iterable[tuple[str, NDArray[Any]]]
    config: Mapping[str, Any] | None = None  # config.json, or adapter_config.json.


@contextmanager
def open_model_source(source: Any) -> Iterator[Incoming]:
    if not isinstance(source, str | os.PathLike):
        yield source if isinstance(source, Incoming) else Incoming(_arrays_in_memory(source))
        return
    name = os.fspath(source)
    with blaming("source"), ExitStack() as cleanup:
        if "://" in name:
            folder = _download(name, [checkpoint.CONFIG], cleanup)
            _download_weights(name, folder)
        else:
            _refuse_missing_folder(name)
            folder = checkpoint.locate_weights(name, None)
        config = checkpoint.read_config(folder)
        yield Incoming(arrays_of(FolderSource(folder)), config)


@contextmanager
def open_adapter_source(source: Any, config: Any) -> Iterator[Incoming]:
    """`config` is for bare tensors: a `peft.LoraConfig`, or the content of its JSON file."""
    if isinstance(source, Incoming):
        yield source
    elif isinstance(source, str | os.PathLike):
        with blaming("source"), ExitStack() as cleanup:
            folder = _locate_adapter(os.fspath(source), cleanup)
            stored = _plain_config(config) or checkpoint.read_json(
                folder / checkpoint.ADAPTER_CONFIG
            )
            yield Incoming(arrays_of(FolderSource(folder, [checkpoint.ADAPTER_WEIGHTS])), stored)
    elif hasattr(source, "peft_config"):
        yield _from_peft_model(source, config)
    elif config is None:
        problem = "is needed with bare tensors, which do not tell the adapter's scale"
        raise InvalidParameterError("config", f"{problem}; pass the LoraConfig or its dict")
    else:
        yield Incoming(_arrays_in_memory(source), _plain_config(config))


def arrays_of(source: WeightSource, names: Iterable[str] | None = None) -> Iterator[Any]:
    """(name, array) for `names`, by default for all."""
    for name in sorted(source.names if names is None else names):
        if (dtype := source.header(name).dtype) not in TYPES:
            raise unusable_dtype(name, dtype)
        try:
            values = source.read_whole(name)
        except OSError as error:
            raise InvalidParameterError("source", f"cannot read {name}: {error}") from error
        yield name, values


def _arrays_in_memory(source: Any) -> Iterator[tuple[str, NDArray[Any]]]:
    if callable(getattr(source, "state_dict", None)):
        source = source.state_dict()
    if isinstance(source, Mapping):
        source = source.items()
    if not isinstance(source, Iterable) or isinstance(source, bytes) or hasattr(source, "shape"):
        raise InvalidParameterError("source", f"should be {_FORMS}, got {type(source).__name__}")
    for item in _explaining_errors(source):
        if not (isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str)):
            problem = f"should give pairs of a name and a tensor, and gave a {type(item).__name__}"
            raise InvalidParameterError("source", problem)
        yield item[0], as_array(*item)


def _explaining_errors(items: Iterable[Any]) -> Iterator[Any]:
    count = 0
    try:
        for item in items:
            yield item
            count += 1
    except Exception as error:
        raise InvalidParameterError("source", f"raised {error!r} after {count} tensors") from error


def _from_peft_model(model: Any, config: Any) -> Incoming:
    from peft import get_peft_model_state_dict

    active = model.active_adapters
    names = active() if callable(active) else active  # A method in transformers' own models.
    if len(names) != 1:
        raise InvalidParameterError("source", f"should have one active adapter, and has {names}")
    # Left to itself, PEFT would ask the hub whether the vocabulary has changed.
    tensors = get_peft_model_state_dict(model, adapter_name=names[0], save_embedding_layers=False)
    return Incoming(
        _arrays_in_memory(tensors), _plain_config(config or model.peft_config[names[0]])
    )


def _plain_config(config: Any) -> dict[str, Any] | None:
    if config is None:
        return None
    values = config.to_dict() if hasattr(config, "to_dict") else config
    try:
        return dict(json.loads(json.dumps(dict(values), default=list)))  # PEFT has sets.
    except (TypeError, ValueError):
        raise InvalidParameterError("config", "should be a LoraConfig, or its dict") from None


def _locate_adapter(name: str, cleanup: ExitStack) -> Path:
    if "://" in name:
        return _download(name, checkpoint.ADAPTER_FILES, cleanup)
    _refuse_missing_folder(name)
    folder = checkpoint.locate_settings(name, None)
    if not checkpoint.is_local(name):
        from samplepool.workers.weights import hub

        hub.fetch_files(name, folder, [checkpoint.ADAPTER_WEIGHTS])
    for file in checkpoint.ADAPTER_FILES:
        if not (folder / file).is_file():
            problem = f"{folder} has no {file}, as PEFT's save_pretrained writes it"
            raise InvalidParameterError("source", problem)
    return folder


def _refuse_missing_folder(name: str) -> None:
    """A name that can only be a path is not worth a question to the hub."""
    is_path = name.startswith(("/", ".", "~")) or os.path.exists(name)
    if not name or (is_path and not checkpoint.is_local(name)):
        raise InvalidParameterError("source", f"{name!r} is not a folder")


def _download(url: str, files: Iterable[str], cleanup: ExitStack) -> Path:
    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="samplepool-")))
    for file in files:
        _fetch(url, file, folder)
    return folder


def _download_weights(url: str, folder: Path) -> None:
    """By name, since a web server lists no folder."""
    if not _fetch(url, checkpoint.SINGLE, folder, is_optional=True):
        _fetch(url, checkpoint.INDEX, folder)
        for file in checkpoint.files_behind(folder, checkpoint.INDEX):
            _fetch(url, file, folder)


def _fetch(url: str, file: str, folder: Path, is_optional: bool = False) -> bool:
    if Path(file).name != file:
        raise InvalidParameterError("source", f"its index names {file!r}, outside its folder")
    try:
        system, path = fsspec.core.url_to_fs(f"{url.rstrip('/')}/{file}")
        if is_optional and not system.exists(path):
            return False
        system.get_file(path, str(folder / file))
    except Exception as error:  # Each file system has errors of its own.
        raise InvalidParameterError("source", f"cannot fetch {file}: {error!r}") from error
    return True
