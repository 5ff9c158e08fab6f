"""Where a shard finds its model: in the pool's folder, or after an update in the pool's spool."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.messages import ShardSpec
from samplepool.workers.models import architecture_for
from samplepool.workers.models.architecture import Architecture
from samplepool.workers.models.split import Split
from samplepool.workers.weights.checkpoint import (
    CONFIG,
    is_local,
    locate_weights,
    read_config,
    weight_files,
)
from samplepool.workers.weights.digests import reading_unchanged
from samplepool.workers.weights.quantized_source import as_float_source
from samplepool.workers.weights.source import FolderSource, WeightSource
from samplepool.workers.weights.spooled import SpooledSource


def model_folder(spec: ShardSpec) -> Path:
    """The pool's own folder, or this node's copy from the hub if it lacks any of those files."""
    folder = Path(spec.folder)
    if spec.revision is not None:
        return folder if _is_whole(folder, spec) else locate_weights(spec.model, spec.revision)
    # A relative name may lead to another place on this node. It never leads to the hub.
    if not folder.is_dir() and is_local(spec.model):
        return locate_weights(spec.model, None)
    return folder


def _is_whole(folder: Path, spec: ShardSpec) -> bool:
    """The hub's cache has a snapshot's folder as soon as it has any one of its files."""
    try:
        names = {CONFIG, *weight_files(folder)}
    except InvalidParameterError:
        return False
    return names.issuperset(spec.file_digests or ())


def guarding_files(spec: ShardSpec) -> AbstractContextManager[None]:
    """Load a shard inside this. It raises ModelChangedError if the files are not the pool's."""
    if spec.weights or not spec.file_digests:
        return nullcontext()
    return reading_unchanged(model_folder(spec), spec.file_digests)


def open_weights(spec: ShardSpec) -> tuple[Mapping[str, Any], WeightSource]:
    """The model's config, and its weights, of which none has been read yet."""
    if spec.weights:  # A trainer may have written over the folder since.
        config = spec.weights.config
        return config, as_float_source(config, SpooledSource(spec.weights))
    folder = model_folder(spec)
    source = FolderSource(folder)
    config = read_config(folder)
    return config, as_float_source(config, source)


def open_model(spec: ShardSpec, split: Split) -> tuple[Architecture, WeightSource]:
    """The model as one shard sees it, and its weights."""
    config, source = open_weights(spec)
    return architecture_for(config)(config, source.names, split), source
