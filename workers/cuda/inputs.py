"""Bring a step's integers to the GPU in one copy, at addresses that a CUDA graph can keep."""

from typing import NamedTuple

import torch

from samplepool._integers import round_up
from samplepool.sampling.cuda.transfers import DeviceEvent
from samplepool.workers.backend import FlatBatch
from samplepool.workers.cuda.schedule import BLOCK_SIZE, AttentionSchedule
from samplepool.workers.cuda.target import Target
from samplepool.workers.messages import ShardSpec

_ALIGNMENT = 4  # Triton compiles another kernel for an address that is not a multiple of 16 bytes.


class CudaInputs(NamedTuple):
    """A step's integers on the GPU. The first three are padded to the size of the step's graph."""

    token_ids: torch.Tensor
    positions: torch.Tensor
    destinations: torch.Tensor  # Each token's block. Padding goes to block 0, which nobody reads.
    work: torch.Tensor  # See `AttentionSchedule.work`.
    sampled: torch.Tensor


class Uploader:
    """Packs a step's `CudaInputs` into one pinned buffer, and copies that to the GPU."""

    def __init__(self, target: Target, spec: ShardSpec, schedule: AttentionSchedule) -> None:
        tokens = spec.max_num_batched_tokens
        on_gpu = target.device.type == "cuda"
        size = 3 * tokens + schedule.longest_list(tokens, spec.max_num_seqs) + spec.max_logits
        size += len(CudaInputs._fields) * _ALIGNMENT
        self._schedule = schedule
        self._host = torch.zeros(size, dtype=torch.int32, pin_memory=on_gpu)
        self._device = target.zeros(size, dtype=torch.int32)
        self._copied = DeviceEvent(target.device)

    def upload(self, batch: FlatBatch, padded: int) -> CudaInputs:
        """Start the copy. The addresses of all but `sampled` depend only on `padded`."""
        destinations = batch.block_tables[batch.slots, batch.positions // BLOCK_SIZE]
        work = self._schedule.work(batch)
        stride = round_up(padded, _ALIGNMENT)
        work_start = 3 * stride
        sampled_start = work_start + round_up(len(work), _ALIGNMENT)
        end = sampled_start + round_up(len(batch.sampled), _ALIGNMENT)

        if not self._copied.is_done():  # The GPU has yet to read the last step's.
            self._copied.wait()
        staged = self._host.numpy()
        staged[:work_start] = 0
        starts = 0, stride, 2 * stride, work_start, sampled_start
        columns = batch.token_ids, batch.positions, destinations, work, batch.sampled
        for start, column in zip(starts, columns, strict=True):
            staged[start : start + len(column)] = column
        self._device[:end].copy_(self._host[:end], non_blocking=True)
        self._copied = DeviceEvent(self._device.device)
        return CudaInputs(
            token_ids=self._device[:padded],
            positions=self._device[stride : stride + padded],
            destinations=self._device[2 * stride : 2 * stride + padded],
            work=self._device[work_start : work_start + len(work)],
            sampled=self._device[sampled_start : sampled_start + len(batch.sampled)],
        )
