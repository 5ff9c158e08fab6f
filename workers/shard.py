"""Put together one model shard and its device's sampler. No Ray is involved."""

import pickle
from pathlib import Path

from samplepool.sampling.cpu.jit import compiled_kernels, compiling
from samplepool.sampling.cpu.sampler import CpuSampler
from samplepool.sampling.cpu.team import Team
from samplepool.sampling.plugins import Plugins
from samplepool.sampling.vocabulary import Vocabulary
from samplepool.workers.checkpoint import Checkpoint, locate_weights, read_json
from samplepool.workers.cpu.backend import CpuBackend
from samplepool.workers.cpu.warm_up import compile_model_kernels, compile_sampler_kernels
from samplepool.workers.gauges import Gauges
from samplepool.workers.messages import ShardSpec
from samplepool.workers.models import architecture_for
from samplepool.workers.models.split import Split
from samplepool.workers.relay import Relay
from samplepool.workers.runner import Runner
from samplepool.workers.shared_memory import SharedMemory
from samplepool.workers.sockets import Sockets
from samplepool.workers.stamps import refuse_changed


def load_shard(
    spec: ShardSpec, rank: int = 0, link: str | Sockets | None = None, stage: int = 0
) -> Runner | Relay:
    """Several shards need a `link`: a region from `create_region`, or sockets across nodes."""
    # Neighbours start at different ends, so on a first start they compile side by side.
    for compile_kernels in (compile_model_kernels, compile_sampler_kernels)[:: (-1) ** rank]:
        with compiling(compile_kernels.__name__):
            compile_kernels()

    folder = Path(spec.folder)
    if not folder.is_dir():
        folder = locate_weights(spec.model, spec.revision)
    checkpoint = Checkpoint(folder)
    config = read_json(folder / "config.json")
    model = architecture_for(config)(config, checkpoint.names, Split(rank, spec.shards))
    peers = SharedMemory(link, rank, spec.shards) if isinstance(link, str) else link
    team = Team(spec.threads)
    layers = Split(stage, spec.stages).part(model.shape.layers)
    backend = CpuBackend(spec, model, checkpoint, team, peers, layers)
    if spec.stamps:  # After loading, so that a change meanwhile is caught too.
        refuse_changed(folder, spec.stamps)
    gauges = Gauges(peers.waited if peers else None, compiled_kernels)
    if stage < spec.stages - 1:
        return Relay(spec, backend, gauges)
    sampler = CpuSampler(team, backend.info.vocabulary, peers, owns_logits=True)
    size = model.shape.vocab_size
    plugins = pickle.loads(spec.plugins) if spec.plugins else Plugins()
    vocabulary = spec.vocabulary or Vocabulary(size, size)
    return Runner(spec, vocabulary, plugins, backend, sampler, gauges)
