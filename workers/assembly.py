"""The steps of loading a shard that all back ends share."""

import pickle
from collections.abc import Callable
from pathlib import Path

import numpy as np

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
from samplepool.workers.weights.checkpoint import locate_weights, read_json
from samplepool.workers.weights.digests import refuse_changed
from samplepool.workers.weights.source import FolderSource, WeightSource

_ADDRESS_BYTES = 300


def model_folder(spec: ShardSpec) -> Path:
    folder = Path(spec.folder)
    return folder if folder.is_dir() else locate_weights(spec.model, spec.revision)


def open_model(folder: Path, split: Split) -> tuple[Architecture, WeightSource]:
    """The model as one shard sees it, and its weights, of which none has been read yet."""
    source = FolderSource(folder)
    config = read_json(folder / "config.json")
    return architecture_for(config)(config, source.names, split), source


def rendezvous(link: SocketCollective) -> Address:
    """A free port on the first shard's node, for a framework's own collectives. All call this."""
    with listen_on(link.host) as listener:
        own = f"{link.host} {listener.getsockname()[1]}".encode().ljust(_ADDRESS_BYTES)
    host, port = link.broadcast(np.frombuffer(own, np.uint8)).tobytes().decode().split()
    return host, int(port)


def assemble(
    spec: ShardSpec,
    stage: int,
    vocab_size: int,
    backend: Backend,
    make_sampler: Callable[[], Sampler],
    make_meter: Callable[[], StepMeter],
) -> Runner | StageRunner:
    """Only a last stage has a sampler. The meter is made after it, and so misses its warm-up."""
    if spec.file_digests:  # After loading, so that a change meanwhile is caught too.
        refuse_changed(model_folder(spec), spec.file_digests)
    if stage < spec.stages - 1:
        return StageRunner(spec, backend, make_meter())
    plugins = pickle.loads(spec.plugins) if spec.plugins else Plugins()
    vocabulary = spec.vocabulary or Vocabulary(vocab_size, vocab_size)
    return Runner(spec, vocabulary, plugins, backend, make_sampler(), make_meter())
