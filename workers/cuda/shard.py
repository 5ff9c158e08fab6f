"""A shard on our Triton kernels."""

from samplepool.sampling.cuda.compiling import compilations
from samplepool.sampling.cuda.sampler import CudaSampler
from samplepool.workers.assembly import assemble, model_folder, open_model
from samplepool.workers.cuda.backend import CudaBackend
from samplepool.workers.cuda.capacity import explaining_out_of_memory
from samplepool.workers.cuda.peers import TorchCollective, reveal_neighbours
from samplepool.workers.cuda.target import INTERPRETED, find_target
from samplepool.workers.messages import ShardSpec
from samplepool.workers.models.split import Split
from samplepool.workers.progress import progress
from samplepool.workers.step.meter import StepMeter
from samplepool.workers.step.runner import Runner
from samplepool.workers.step.stage_runner import StageRunner
from samplepool.workers.transport.sockets import SocketCollective


def load(
    spec: ShardSpec, rank: int, collective: SocketCollective | None, stage: int
) -> Runner | StageRunner:
    if collective:
        reveal_neighbours(collective)
    target = find_target(spec.dtype)
    peers = TorchCollective(target, collective) if collective else None
    model, source = open_model(model_folder(spec), Split(rank, spec.shards))
    layers = Split(stage, spec.stages).part(model.shape.layers)
    backend = CudaBackend(spec, target, model, source, peers, layers)
    sampler = CudaSampler(model.vocabulary, peers)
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
    )
