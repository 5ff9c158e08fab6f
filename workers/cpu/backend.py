"""A model shard on the CPU: record the forward pass once, and replay it every step."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from samplepool.sampling.cpu.team import Team
from samplepool.sampling.results import Tensor
from samplepool.workers.backend import FlatBatch
from samplepool.workers.cpu.adapters import CpuAdapterStore
from samplepool.workers.cpu.arithmetic import device_kind, speed_advice
from samplepool.workers.cpu.capacity import loaded_bytes, size_pools
from samplepool.workers.cpu.exchange import SocketGather
from samplepool.workers.cpu.kernels.attention import SPAN
from samplepool.workers.cpu.kernels.instructions import CpuInputs
from samplepool.workers.cpu.kernels.interpreter import run
from samplepool.workers.cpu.kernels.kv_cache import BLOCK_SIZE
from samplepool.workers.cpu.kernels.matrices.tile import STORED_ROWS
from samplepool.workers.cpu.program import ProgramBuilder
from samplepool.workers.cpu.recorder import CpuRecorder
from samplepool.workers.cpu.shared_memory import SharedMemory
from samplepool.workers.cpu.weights import CpuWeightStore
from samplepool.workers.messages import ShardInfo, ShardSpec
from samplepool.workers.models.architecture import Architecture
from samplepool.workers.transport.sockets import SocketCollective
from samplepool.workers.weights.source import WeightSource

_NO_STATES = np.zeros((0, 2), np.int32)
_NO_RUNS = np.zeros(1, np.int64)


class CpuBackend:
    """Runs `layers` of the model on the threads of `team`. See `backend.Backend`.

    All the shards of a stage construct it together, with `peers` to reach each other. Raises
    InvalidParameterError if the source does not match the model, or if the cache does not fit.
    """

    def __init__(
        self,
        spec: ShardSpec,
        model: Architecture,
        source: WeightSource,
        team: Team,
        peers: SharedMemory | SocketCollective | None,
        layers: range,
    ) -> None:
        memory = peers if isinstance(peers, SharedMemory) else None
        # Shards that share memory are on one node, which has to hold the weights of them all.
        own_bytes = loaded_bytes(spec, model, source) // spec.stages
        cache = size_pools(spec, model.log(layers), own_bytes * (spec.shards if memory else 1))

        self.weights = CpuWeightStore(model, spec.stages, spec.threads)
        self._builder = ProgramBuilder(spec, self.weights, shares_memory=memory is not None)
        self._recorder = CpuRecorder(self._builder, cache)
        incoming = self._builder.incoming(model.shape.hidden) if layers.start else None
        result = model.forward(self._recorder, incoming, layers)
        self._program = self._builder.finish(result, memory.allocate if memory else None)
        self.weights.fill(source)
        self.adapters = CpuAdapterStore(self.weights, self._program) if spec.max_loras else None

        self._socket_gathers: list[SocketGather] = []
        if isinstance(peers, SocketCollective):
            self._socket_gathers = [SocketGather(gather, peers) for gather in self._builder.gathers]
        self._incoming = incoming.array if incoming else None
        self._result = result.array
        self._gives_logits = layers.stop == model.shape.layers
        self._team = team
        self._scratch = self._builder.scratch(team.size, self._recorder.scratch_floats)
        self._arrivals = memory.arrivals if memory else np.zeros(0, np.int64)
        self._rank = model.split.rank
        self.info = ShardInfo(
            device_kind=device_kind(spec),
            block_size=BLOCK_SIZE,
            **cache._asdict(),
            vocabulary=model.vocabulary,
            weight_bytes=self.weights.nbytes,
            cheap_step_tokens=STORED_ROWS,
            unread=self.weights.unread(source),
            advice=speed_advice(spec),
        )

    def release_cache(self) -> None:
        self._builder.memory.drop_pages()

    def restore_cache(self) -> None:
        """The system gives the pages back as they are touched."""

    def routed_experts(self, tokens: int) -> NDArray[np.int32]:
        return self._recorder.groups.routed_experts(tokens)

    def execute(self, batch: FlatBatch, hidden: Tensor | None = None) -> NDArray[np.float32]:
        if not self.weights.is_filled:
            raise RuntimeError(
                "the shard has no weights, since the last attempt to read them failed"
            )
        if self._incoming is not None:
            self._incoming[: len(batch.token_ids)] = hidden
        # A kernel cannot use a socket, so the program is run in parts, with a gather after each.
        done = 0
        for gather in self._socket_gathers:
            self._replay(self._program[done : gather.before], batch)
            gather.run(batch.token_ids)
            done = gather.before
        self._replay(self._program[done:], batch)
        return self._result[: len(batch.sampled if self._gives_logits else batch.token_ids)]

    def _replay(self, program: NDArray[Any], batch: FlatBatch) -> None:
        replay(program, batch, self._team, self._scratch, self._arrivals, self._rank)


def replay(
    program: NDArray[Any],
    batch: FlatBatch,
    team: Team,
    scratch: NDArray[np.float32],
    arrivals: NDArray[np.int64],
    rank: int,
) -> None:
    """Run recorded instructions on a batch, with all the threads of the team."""
    # A span of attention starts with each row, and at each multiple of SPAN within one.
    starts_span = np.ones(len(batch.slots) + 1, np.bool_)
    starts_span[1:-1] = (batch.slots[1:] != batch.slots[:-1]) | (batch.positions[1:] % SPAN == 0)
    adapters = np.zeros_like(batch.slots) if batch.adapters is None else batch.adapters
    runs = _NO_RUNS
    if batch.states is not None:
        runs = np.flatnonzero(np.diff(batch.slots, prepend=-1, append=-1))
    work = CpuInputs(
        token_ids=batch.token_ids,
        positions=batch.positions,
        slots=batch.slots,
        sampled=batch.sampled,
        block_tables=batch.block_tables,
        window_tables=batch.block_tables if batch.window_tables is None else batch.window_tables,
        states=_NO_STATES if batch.states is None else batch.states,
        has_adapters=batch.adapters is not None,
        adapters=adapters,
        sampled_adapters=adapters[batch.sampled],
        spans=np.flatnonzero(starts_span),
        runs=runs,
        scratch=scratch,
        arrivals=arrivals,
        rank=rank,
    )
    joined, claimed, finished = np.zeros((3, len(program) + 1), np.int64)
    team.run(run, team.size, program, work, joined, claimed, finished)
