"""Bring a step's integers to the GPU in one copy, at addresses that a CUDA graph can keep."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from samplepool.workers.backend import FlatBatch
from samplepool.workers.cuda.schedule import BLOCK_SIZE, Schedule
from samplepool.workers.cuda.target import Target
from samplepool.workers.messages import ShardSpec

_ALIGNMENT = 4  # Triton compiles another kernel for an address that is not a multiple of 16 bytes.


class Inputs(NamedTuple):
    token_ids: torch.Tensor
    positions: torch.Tensor
    destinations: torch.Tensor  # Each token's block. Padding goes to block 0, which nobody reads.
    work: torch.Tensor  # See `Schedule.work`.
    sampled: torch.Tensor


class Uploader:
    def __init__(self, target: Target, spec: ShardSpec, schedule: Schedule) -> None:
        tokens, on_gpu = spec.max_num_batched_tokens, target.device.type == "cuda"
        size = 3 * tokens + schedule.longest_list(tokens, spec.max_num_seqs) + spec.max_logits
        size += len(Inputs._fields) * _ALIGNMENT
        self._schedule = schedule
        self._host = torch.zeros(size, dtype=torch.int32, pin_memory=on_gpu)
        self._device = target.zeros(size, dtype=torch.int32)
        self._copied = torch.cuda.Event() if on_gpu else None  # type: ignore[no-untyped-call]

    def upload(self, batch: FlatBatch, padded: int) -> Inputs:
        """Where all but `sampled` start depends on `padded` alone."""
        destinations = batch.block_tables[batch.slots, batch.positions // BLOCK_SIZE]
        work = self._schedule.work(batch)
        columns = batch.token_ids, batch.positions, destinations, work, batch.sampled
        sizes = padded, padded, padded, len(work), len(batch.sampled)
        *starts, end = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
        if self._copied:  # A step that samples nothing returns before the GPU has read it.
            self._copied.synchronize()
        staged = self._host.numpy()
        staged[: starts[3]] = 0
        for start, column in zip(starts, columns, strict=True):
            staged[start : start + len(column)] = column
        self._device[:end].copy_(self._host[:end], non_blocking=True)
        if self._copied:
            self._copied.record()
        return Inputs._make(self._device[at : at + n] for at, n in zip(starts, sizes, strict=True))


def probe_batch(token_id: int, sampled: int) -> FlatBatch:
    """One token in block 1, whose logits are wanted `sampled` times. Padding sets its size."""
    ids, zero = np.array([token_id], np.int32), np.zeros(1, np.int32)
    return FlatBatch(ids, zero, zero, np.zeros(sampled, np.int32), np.ones((1, 1), np.int32))
