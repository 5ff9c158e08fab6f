"""A shard on our CPU kernels."""

from samplepool.sampling.cpu.jit import compiled_kernels, compiling
from samplepool.sampling.cpu.sampler import CpuSampler
from samplepool.sampling.cpu.team import Team
from samplepool.workers.assembly import assemble
from samplepool.workers.cpu.backend import CpuBackend
from samplepool.workers.cpu.shared_memory import SharedMemory
from samplepool.workers.cpu.warm_up import compile_model_kernels, compile_sampler_kernels
from samplepool.workers.messages import ShardSpec
from samplepool.workers.model_files import open_model
from samplepool.workers.models.split import Split
from samplepool.workers.step.meter import StepMeter
from samplepool.workers.step.runner import Runner
from samplepool.workers.step.stage_runner import StageRunner
from samplepool.workers.transport.sockets import SocketCollective


def load(
    spec: ShardSpec, rank: int, peers: str | SocketCollective | None, stage: int
) -> Runner | StageRunner:
    _compile_kernels(rank)
    model, source = open_model(spec, Split(rank, spec.shards))
    collective = SharedMemory(peers, rank, spec.shards) if isinstance(peers, str) else peers
    team = Team(spec.threads)
    layers = model.stage_layers(stage, spec.stages)
    backend = CpuBackend(spec, model, source, team, collective, layers)
    return assemble(
        spec,
        stage,
        vocab_size=model.shape.vocab_size,
        backend=backend,
        make_sampler=lambda: CpuSampler(
            team, backend.info.vocabulary, collective, owns_logits=True
        ),
        make_meter=lambda: StepMeter(collective.waited if collective else None, compiled_kernels),
    )


def _compile_kernels(rank: int) -> None:
    jobs = [compile_model_kernels, compile_sampler_kernels]
    if rank % 2:
        # On a first start, two shards then compile one set each, and load the other from disk.
        jobs.reverse()
    for job in jobs:
        with compiling(job.__name__):
            job()
