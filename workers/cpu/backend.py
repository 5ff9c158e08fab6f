"""A model shard on the CPU: record the forward pass once, and replay it every step."""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from samplepool.sampling.cpu.team import Team
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.results import Tensor
from samplepool.workers.backend import FlatBatch
from samplepool.workers.checkpoint import Checkpoint, refuse_unread
from samplepool.workers.cpu.attention import BLOCK_SIZE, SPAN, head_bytes, scratch_floats
from samplepool.workers.cpu.exchange import Exchange
from samplepool.workers.cpu.instructions import Work
from samplepool.workers.cpu.interpreter import run
from samplepool.workers.cpu.linear import LINEAR_SCRATCH
from samplepool.workers.cpu.recorder import Recorder
from samplepool.workers.messages import ShardInfo, ShardSpec
from samplepool.workers.models.architecture import Architecture
from samplepool.workers.shared_memory import SharedMemory
from samplepool.workers.sockets import Sockets

# Raise the number with any change to the kernels' bits. tests/workers/test_invariance.py pins them.
DEVICE_KIND = "cpu-float32-kernels1"
_CACHE_SHARE = 0.25  # Of the free memory, for all of a pool's shards on the node.
# A container's limit, and the entry of memory.stat for what it cannot reclaim: cgroup 2, then 1.
_CGROUP_FILES = (
    (Path("/sys/fs/cgroup/memory.max"), "anon"),
    (Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"), "total_rss"),
)


class CpuBackend:
    def __init__(
        self,
        spec: ShardSpec,
        model: Architecture,
        checkpoint: Checkpoint,
        team: Team,
        peers: SharedMemory | Sockets | None,
        layers: range,
    ) -> None:
        num_blocks = _count_blocks(spec, model, len(layers))
        memory = peers if isinstance(peers, SharedMemory) else None
        self._recorder = Recorder(spec, checkpoint, num_blocks, memory is not None)
        incoming = self._recorder.incoming(model.shape.hidden) if layers.start else None
        result = model.forward(self._recorder, incoming, layers)
        left = checkpoint.names - self._recorder.names_read
        unread = frozenset(name for name in left if not name.endswith(model.ignored_suffixes))
        if spec.stages == 1:
            refuse_unread(unread)
        self._program = self._recorder.finish(result, memory.allocate if memory else None)
        self._exchanges: list[Exchange] = []
        if isinstance(peers, Sockets):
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
            DEVICE_KIND, BLOCK_SIZE, num_blocks, model.vocabulary, weight_bytes, unread=unread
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


def _count_blocks(spec: ShardSpec, model: Architecture, layers: int) -> int:
    """The cache's blocks, block 0 included. A block takes memory only once it has been used."""
    layer_bytes = len(model.heads.keys) * sum(head_bytes(model.shape.head_dim))
    room = _free_memory() // spec.shards // (layers * layer_bytes)
    if spec.kv_cache_tokens is None:
        all_rows = spec.max_num_seqs * -(-spec.max_model_len // BLOCK_SIZE)
        return 1 + max(min(all_rows, int(room * _CACHE_SHARE / spec.crowd)), 1)
    if spec.kv_cache_tokens > room * BLOCK_SIZE:
        problem = f"{spec.kv_cache_tokens} is more than the {room * BLOCK_SIZE} that fit in memory"
        raise InvalidParameterError("kv_cache_tokens", problem)
    return 1 + -(-spec.kv_cache_tokens // BLOCK_SIZE)


def _free_memory() -> int:
    free: int = psutil.virtual_memory().available
    for limit_file, used_name in _CGROUP_FILES:
        with contextlib.suppress(OSError, KeyError, ValueError):  # Absent, or the limit is "max".
            stat = limit_file.with_name("memory.stat").read_text()
            used = dict(line.split() for line in stat.splitlines())[used_name]
            free = min(free, int(limit_file.read_text()) - int(used))
    return max(free, 0)
