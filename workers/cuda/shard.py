"""A shard on our Triton kernels."""

from samplepool.sampling.cuda.compiling import compilations
from samplepool.sampling.cuda.sampler import CudaSampler
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.primitives import Collective
from samplepool.workers.assembly import assemble
from samplepool.workers.cuda.backend import CudaBackend
from samplepool.workers.cuda.capacity import explaining_out_of_memory
from samplepool.workers.cuda.description import missing_build_tool
from samplepool.workers.cuda.peers import TorchCollective, reveal_neighbours
from samplepool.workers.cuda.runner import CudaRunner
from samplepool.workers.cuda.shard_sampler import ShardSampler
from samplepool.workers.cuda.target import INTERPRETED, Target, find_target
from samplepool.workers.messages import ShardSpec
from samplepool.workers.model_files import open_model
from samplepool.workers.models.architecture import Architecture
from samplepool.workers.models.split import Split
from samplepool.workers.progress import progress
from samplepool.workers.step.meter import StepMeter
from samplepool.workers.step.runner import Runner
from samplepool.workers.step.stage_runner import StageRunner
from samplepool.workers.transport.sockets import SocketCollective
from samplepool.workers.weights.source import WeightSource


def load(
    spec: ShardSpec, rank: int, collective: SocketCollective | None, stage: int
) -> Runner | StageRunner:
    if collective:
        reveal_neighbours(collective)
    target = find_target(spec.dtype)
    if not INTERPRETED and (problem := missing_build_tool()):
        raise InvalidParameterError("device", problem)
    peers = TorchCollective(target, collective) if collective else None
    model, source = open_model(spec, Split(rank, spec.shards))
    return start(spec, stage, target=target, peers=peers, model=model, source=source)


def start(
    spec: ShardSpec,
    stage: int,
    *,
    target: Target,
    peers: Collective | None,
    model: Architecture,
    source: WeightSource,
) -> Runner | StageRunner:
    layers = model.stage_layers(stage, spec.stages)
    backend = CudaBackend(spec, target, model, source, peers, layers)
    sampler = ShardSampler(model.vocabulary, peers) if peers else CudaSampler(model.vocabulary)
    if not INTERPRETED:
        backend.compile()
        if stage == spec.stages - 1:
            progress("compiling the sampler")
            with explaining_out_of_memory("steps"):
                sampler.warm_up(model.shape.vocab_size, spec.max_num_seqs, spec.max_logits)
    backend.allocate_cache()
    if not INTERPRETED:
        backend.capture()
    return assemble(
        spec,
        stage,
        vocab_size=model.shape.vocab_size,
        backend=backend,
        make_sampler=lambda: sampler,
        make_meter=lambda: StepMeter(compiled=compilations),
        runner_class=CudaRunner,
    )
