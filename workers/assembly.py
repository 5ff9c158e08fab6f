"""The steps of loading a shard that all back ends share."""

import pickle
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np

from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.plugins import Plugins
from samplepool.sampling.sampler import Sampler
from samplepool.sampling.vocabulary import Vocabulary
from samplepool.workers.backend import Backend
from samplepool.workers.messages import ShardSpec
from samplepool.workers.models import architecture_for
from samplepool.workers.models.architecture import Architecture
from samplepool.workers.models.split import Split
from samplepool.workers.step.meter import StepMeter
from samplepool.workers.step.runner import Runner
from samplepool.workers.step.stage_runner import StageRunner
from samplepool.workers.transport.sockets import Address, SocketCollective, listen_on
from samplepool.workers.weights.checkpoint import (
    CONFIG,
    is_local,
    locate_weights,
    read_config,
    weight_files,
)
from samplepool.workers.weights.digests import reading_unchanged
from samplepool.workers.weights.source import FolderSource, WeightSource

_ADDRESS_BYTES = 300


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
    if not spec.file_digests:
        return nullcontext()
    return reading_unchanged(model_folder(spec), spec.file_digests)


def open_model(folder: Path, split: Split) -> tuple[Architecture, WeightSource]:
    """The model as one shard sees it, and its weights, of which none has been read yet."""
    source = FolderSource(folder)
    config = read_config(folder)
    return architecture_for(config)(config, source.names, split), source


def rendezvous(collective: SocketCollective) -> Address:
    """A free port on the first shard's node, for a framework's own collectives.

    All the shards of a stage must call this, and they all get the same address.
    """
    with listen_on(collective.host) as listener:
        own = f"{collective.host} {listener.getsockname()[1]}".encode().ljust(_ADDRESS_BYTES)
    host, port = collective.broadcast(np.frombuffer(own, np.uint8)).tobytes().decode().split()
    return host, int(port)


def assemble(
    spec: ShardSpec,
    stage: int,
    vocab_size: int,
    backend: Backend,
    make_sampler: Callable[[], Sampler],
    make_meter: Callable[[], StepMeter],
    runner_class: type[Runner] = Runner,
) -> Runner | StageRunner:
    """Put a runner around a loaded back end. Only the last stage of a pipeline gets a sampler.

    The meter is made after the sampler, so that it does not count the sampler's warm-up among the
    compilations.
    """
    if stage < spec.stages - 1:
        return StageRunner(spec, backend, make_meter())
    plugins = pickle.loads(spec.plugins) if spec.plugins else Plugins()
    vocabulary = spec.vocabulary or Vocabulary(vocab_size, vocab_size)
    sampler = make_sampler()
    return runner_class(
        spec,
        vocabulary=vocabulary,
        plugins=plugins,
        backend=backend,
        sampler=sampler,
        meter=make_meter(),
    )
