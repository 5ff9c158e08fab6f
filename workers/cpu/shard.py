"""A shard on our CPU kernels."""

from samplepool.sampling.cpu.jit import compiled_kernels, compiling
from samplepool.sampling.cpu.sampler import CpuSampler
from samplepool.sampling.cpu.team import Team
from samplepool.workers.assembly import assemble, model_folder, open_model
from samplepool.workers.cpu.backend import CpuBackend
from samplepool.workers.cpu.shared_memory import SharedMemory
from samplepool.workers.cpu.warm_up import compile_model_kernels, compile_sampler_kernels
from samplepool.workers.messages import ShardSpec
from samplepool.workers.models.split import Split
from samplepool.workers.step.meter import StepMeter
from samplepool.workers.step.runner import Runner
from samplepool.workers.step.stage_runner import StageRunner
from samplepool.workers.transport.sockets import SocketCollective


def load(
    spec: ShardSpec, rank: int, link: str | SocketCollective | None, stage: int
) -> Runner | StageRunner:
    # Neighbours start at different ends, so on a first start they compile side by side.
    for compile_kernels in (compile_model_kernels, compile_sampler_kernels)[:: (-1) ** rank]:
        with compiling(compile_kernels.__name__):
            compile_kernels()

    model, source = open_model(model_folder(spec), Split(rank, spec.shards))
    peers = SharedMemory(link, rank, spec.shards) if isinstance(link, str) else link
    team = Team(spec.threads)
    layers = Split(stage, spec.stages).part(model.shape.layers)
    backend = CpuBackend(spec, model, source, team, peers, layers)
    return assemble(
        spec,
        stage,
        model.shape.vocab_size,
        backend,
        lambda: CpuSampler(team, backend.info.vocabulary, peers, owns_logits=True),
        lambda: StepMeter(peers.waited if peers else None, compiled_kernels),
    )
