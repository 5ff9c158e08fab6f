"""A shard on our CPU kernels."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial

from samplepool.sampling.cpu.jit import compiled_kernels, compiling
from samplepool.sampling.cpu.sampler import CpuSampler
from samplepool.sampling.cpu.team import Team
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.assembly import assemble
from samplepool.workers.cpu.backend import CpuBackend
from samplepool.workers.cpu.capacity import bytes_per_block, loaded_bytes
from samplepool.workers.cpu.shared_memory import SharedMemory
from samplepool.workers.cpu.warm_up import compile_model_kernels, compile_sampler_kernels
from samplepool.workers.messages import DraftSpec, ReservedMemory, ShardInfo, ShardSpec
from samplepool.workers.model_files import open_model
from samplepool.workers.models.drafting import draft_length, naming_draft
from samplepool.workers.models.split import Split
from samplepool.workers.step.draft_model import DraftModel
from samplepool.workers.step.draft_runner import DraftingRunner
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
    draft = _DraftFiles(spec, spec.draft, model.split) if spec.draft else None
    if draft:
        spec = replace(spec, reserved=draft.memory(collective))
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
        runner_class=draft.load(backend.info, team, collective) if draft else Runner,
    )


class _DraftFiles:
    """The draft model before it is loaded. It is split as the target is, and has its options."""

    def __init__(self, target: ShardSpec, draft: DraftSpec, split: Split) -> None:
        draft = replace(draft, quantization=draft.quantization or target.quantization)
        self._spec = replace(
            target,
            **asdict(draft),
            draft=None,
            weights=None,
            file_digests=None,  # Other weights would change no output.
            max_loras=0,
        )
        with naming_draft(draft.model):
            self._model, self._source = open_model(self._spec, split)
            if draft_length(self._model) < draft.max_model_len:
                raise InvalidParameterError("model", "its config has changed since the pool began")

    def memory(self, peers: SharedMemory | SocketCollective | None) -> ReservedMemory:
        on_node = self._spec.shards if isinstance(peers, SharedMemory) else 1
        return ReservedMemory(
            weight_bytes=loaded_bytes(self._spec, self._model, self._source) * on_node,
            block_bytes=bytes_per_block(self._spec, self._model.log()),
        )

    def load(
        self, target: ShardInfo, team: Team, peers: SharedMemory | SocketCollective | None
    ) -> Callable[..., DraftingRunner]:
        """Returns what makes a runner that has it. Its cache has as many blocks as the target's."""
        spec = replace(self._spec, kv_cache_tokens=(target.num_blocks - 1) * target.block_size)
        shape = self._model.shape
        with naming_draft(spec.model):
            backend = CpuBackend(spec, self._model, self._source, team, peers, range(shape.layers))
        return partial(
            DraftingRunner,
            draft=DraftModel(spec, backend, shape.vocab_size),
            draft_sampler=CpuSampler(team, backend.info.vocabulary, peers, owns_logits=True),
        )


def _compile_kernels(rank: int) -> None:
    jobs = [compile_model_kernels, compile_sampler_kernels]
    if rank % 2:
        # On a first start, two shards then compile one set each, and load the other from disk.
        jobs.reverse()
    for job in jobs:
        with compiling(job.__name__):
            job()
