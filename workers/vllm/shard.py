"""A shard that hosts vLLM's worker. Imports come late here, since they read the environment."""

import secrets
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.results import Tensor
from samplepool.sampling.sampler import Sampler
from samplepool.workers.assembly import assemble
from samplepool.workers.backend import FlatBatch
from samplepool.workers.capacity import blocks_in_room
from samplepool.workers.messages import ShardInfo, ShardSpec
from samplepool.workers.model_files import model_folder
from samplepool.workers.progress import progress
from samplepool.workers.step.meter import StepMeter
from samplepool.workers.step.runner import Runner
from samplepool.workers.step.stage_runner import StageRunner
from samplepool.workers.transport.sockets import SocketCollective
from samplepool.workers.vllm import environment
from samplepool.workers.vllm.agreement import Follower, Leader
from samplepool.workers.vllm.folder_view import viewing_headers, viewing_own_weights
from samplepool.workers.vllm.requests import VllmRequests
from samplepool.workers.vllm.weights import VllmWeights, torch_tensors
from samplepool.workers.weights.spooled import SpooledSource

if TYPE_CHECKING:
    from samplepool.workers.vllm.internals import VllmWorker


class VllmBackend:
    """See `backend.Backend`. vLLM loads and holds the weights itself, so there is no store."""

    adapters = None

    def __init__(self, spec: ShardSpec, worker: "VllmWorker", blocks: int) -> None:
        self._worker = worker
        self.weights = VllmWeights(worker)
        self._requests = VllmRequests(spec.max_num_seqs, spec.max_model_len, worker.block_size)
        # vLLM sums across shards in floating point, so their number changes the bits.
        words = [*worker.kernels(), f"vllm{environment.VLLM_VERSION}", f"tp{spec.shards}"]
        self.info = ShardInfo(
            device_kind="-".join([spec.device, *words]),
            block_size=worker.block_size,
            num_blocks=blocks,
            vocabulary=range(worker.vocab_size),
            weight_bytes=worker.weight_bytes,
        )

    def release_cache(self) -> None:
        self._worker.drop_cache_pages()

    def restore_cache(self) -> None:
        """The system gives the pages back as they are touched."""

    def routed_experts(self, tokens: int) -> Tensor:
        """The pool refuses such requests: see `reports_experts` in description.py."""
        raise NotImplementedError("vLLM's models do not report their experts to us")

    def execute(self, batch: FlatBatch, hidden: Tensor | None = None) -> Tensor:
        return self._worker.forward(batch, self._requests.chunks(batch))


def load(
    spec: ShardSpec, rank: int, collective: SocketCollective | None, stage: int
) -> Runner | StageRunner:
    # After an update, a trainer may have written over the pool's folder, or removed it.
    view = (
        viewing_headers(spec.weights) if spec.weights else viewing_own_weights(model_folder(spec))
    )
    with view as folder:
        worker = _start_worker(spec, folder, rank, collective)
        # Before the cache is sized, so that the sampler's tables count as memory in use.
        sampler = _make_sampler(spec, worker, collective)
        progress("warming up vLLM")
        blocks = _count_blocks(spec, worker)
        if collective:
            blocks = int(collective.all_gather(np.array([blocks])).min())
        worker.allocate(blocks)
    backend = VllmBackend(spec, worker, blocks)
    return assemble(
        spec,
        stage,
        vocab_size=worker.vocab_size,
        backend=backend,
        make_sampler=lambda: sampler,
        make_meter=lambda: _meter(spec, collective),
    )


def _start_worker(
    spec: ShardSpec, folder: Path, rank: int, collective: SocketCollective | None
) -> "VllmWorker":
    progress("importing vLLM")
    environment.prepare(spec, collective.host if collective else "127.0.0.1")
    from samplepool.workers.transport.process_group import (
        gather_text,
        node_gpus,
        start_process_group,
    )

    gpus = node_gpus(collective) if collective and spec.device == "cuda" else []
    gpu = environment.show_gpus(gpus) if gpus else 0
    environment.require_version()
    from samplepool.workers.vllm.internals import VllmWorker

    worker = VllmWorker(spec, folder, sees_neighbours=bool(gpus))
    start_process_group(worker.collectives, collective)
    name = f"samplepool-{secrets.token_hex(8)}"
    if collective and len(set(gather_text(collective, collective.host))) == 1:
        name = gather_text(collective, name)[0]
    progress("loading the weights")
    tensors = torch_tensors(SpooledSource(spec.weights)) if spec.weights else None
    worker.load(rank, gpu, name, tensors)
    return worker


def _make_sampler(
    spec: ShardSpec, worker: "VllmWorker", collective: SocketCollective | None
) -> Any:
    if collective is None:
        return _warm_sampler(spec, worker)
    if collective.rank == 0:
        return Leader(_warm_sampler(spec, worker), collective)
    return Follower(collective)


def _warm_sampler(spec: ShardSpec, worker: "VllmWorker") -> Sampler:
    progress("compiling the sampler")
    if spec.device == "cuda":
        from samplepool.sampling.cuda.sampler import CudaSampler

        sampler = CudaSampler()
        sampler.warm_up(worker.vocab_size, spec.max_num_seqs, spec.max_logits, worker.logits_dtype)
        return sampler
    from samplepool.sampling.cpu.jit import compiling
    from samplepool.sampling.cpu.sampler import CpuSampler
    from samplepool.sampling.cpu.team import Team
    from samplepool.workers.cpu.warm_up import compile_sampler_kernels

    with compiling(compile_sampler_kernels.__name__):
        compile_sampler_kernels()
    return CpuSampler(Team(spec.threads), owns_logits=True)


def _count_blocks(spec: ShardSpec, worker: "VllmWorker") -> int:
    if spec.device == "cpu":
        from samplepool.workers.cpu.capacity import blocks_in_memory

        return blocks_in_memory(spec, worker.block_size, worker.block_bytes, weight_bytes=0)
    room = worker.free_gpu_memory() // worker.block_bytes - 1  # One is for padding.
    if room < 1:
        problem = (
            f"{spec.gpu_memory_utilization} leaves no room for a KV cache; raise it or "
            "tensor_parallel_size, or lower max_num_batched_tokens"
        )
        raise InvalidParameterError("gpu_memory_utilization", problem)
    return blocks_in_room(spec, worker.block_size, room)


def _meter(spec: ShardSpec, collective: SocketCollective | None) -> StepMeter:
    if spec.device == "cuda":
        from samplepool.sampling.cuda.compiling import compilations
    else:
        from samplepool.sampling.cpu.jit import compiled_kernels as compilations
    return StepMeter(collective.waited if collective else None, compilations)
