"""A model shard on the CPU: record the forward pass once, and replay it every step."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from samplepool.sampling.cpu.team import Team
from samplepool.sampling.results import Tensor
from samplepool.workers.backend import FlatBatch
from samplepool.workers.cpu.capacity import count_blocks
from samplepool.workers.cpu.exchange import Exchange
from samplepool.workers.cpu.kernels.attention import BLOCK_SIZE, SPAN, scratch_floats
from samplepool.workers.cpu.kernels.instructions import Work
from samplepool.workers.cpu.kernels.interpreter import run
from samplepool.workers.cpu.kernels.linear import LINEAR_SCRATCH
from samplepool.workers.cpu.recorder import Recorder
from samplepool.workers.cpu.shared_memory import SharedMemory
from samplepool.workers.messages import ShardInfo, ShardSpec
from samplepool.workers.models.architecture import Architecture
from samplepool.workers.transport.sockets import SocketCollective
from samplepool.workers.weights.checkpoint import Checkpoint, refuse_unread

# Raise the number with any change to the kernels' bits. tests/workers/test_invariance.py pins them.
DEVICE_KIND = "cpu-float32-kernels1"


class CpuBackend:
    def __init__(
        self,
        spec: ShardSpec,
        model: Architecture,
        checkpoint: Checkpoint,
        team: Team,
        peers: SharedMemory | SocketCollective | None,
        layers: range,
    ) -> None:
        memory = peers if isinstance(peers, SharedMemory) else None
        nearby = checkpoint.bytes // spec.stages // (1 if memory else spec.shards)
        num_blocks = count_blocks(spec, model, len(layers), nearby)
        self._recorder = Recorder(spec, checkpoint, num_blocks, memory is not None)
        incoming = self._recorder.incoming(model.shape.hidden) if layers.start else None
        result = model.forward(self._recorder, incoming, layers)
        left = checkpoint.names - self._recorder.names_read
        unread = frozenset(name for name in left if not name.endswith(model.ignored_suffixes))
        if spec.stages == 1:
            refuse_unread(unread)
        self._program = self._recorder.finish(result, memory.allocate if memory else None)
        self._exchanges: list[Exchange] = []
        if isinstance(peers, SocketCollective):
            self._exchanges = [Exchange(gather, peers) for gather in self._recorder.gathers]
        self._incoming, self._result = incoming.array if incoming else None, result.array
        self._gives_logits = layers.stop == model.shape.layers
        self._team = team
        floats = max(scratch_floats(model.shape.head_dim, spec.max_model_len), LINEAR_SCRATCH)
        self._scratch = self._recorder.scratch(team.size, floats)
        self._arrivals = memory.arrivals if memory else np.zeros(0, np.int64)
        self._rank = model.split.rank
        weight_bytes = self._recorder.weights.used
        self.info = ShardInfo(
            device_kind=DEVICE_KIND,
            block_size=BLOCK_SIZE,
            num_blocks=num_blocks,
            vocabulary=model.vocabulary,
            weight_bytes=weight_bytes,
            unread=unread,
        )

    def execute(self, batch: FlatBatch, hidden: Tensor | None = None) -> NDArray[np.float32]:
        if self._incoming is not None:
            self._incoming[: len(batch.token_ids)] = hidden
        done, means = 0, (self._team, self._scratch, self._arrivals, self._rank)
        for exchange in self._exchanges:
            replay(self._program[done : exchange.before], batch, *means)
            exchange.run(batch.token_ids)
            done = exchange.before
        replay(self._program[done:], batch, *means)
        return self._result[: len(batch.sampled if self._gives_logits else batch.token_ids)]


def replay(
    program: NDArray[Any],
    batch: FlatBatch,
    team: Team,
    scratch: NDArray[np.float32],
    arrivals: NDArray[np.int64],
    rank: int,
) -> None:
    starts = np.ones(len(batch.slots) + 1, np.bool_)
    starts[1:-1] = (batch.slots[1:] != batch.slots[:-1]) | (batch.positions[1:] % SPAN == 0)
    work = Work(*batch, np.flatnonzero(starts), scratch, arrivals, rank)
    team.run(run, team.size, program, work, *np.zeros((3, len(program) + 1), np.int64))
