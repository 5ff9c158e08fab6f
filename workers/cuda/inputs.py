"""Bring a step's integers to the GPU in one copy, at addresses that a CUDA graph can keep."""

from typing import NamedTuple

import numpy as np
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
    # Each token's slot, padded too, and each sampled token's. None in a step with no adapter.
    adapters: torch.Tensor | None = None
    sampled_adapters: torch.Tensor | None = None
    slots_in_use: frozenset[int] = frozenset()  # With 0, if a token has no adapter.

    def for_head(self) -> "CudaInputs":
        """The head's tokens are the sampled ones."""
        return self if self.adapters is None else self._replace(adapters=self.sampled_adapters)


class Uploader:
    """Packs a step's `CudaInputs` into one pinned buffer, and copies that to the GPU."""

    def __init__(self, target: Target, spec: ShardSpec, schedule: AttentionSchedule) -> None:
        tokens = spec.max_num_batched_tokens
        on_gpu = target.device.type == "cuda"
        size = 3 * tokens + schedule.longest_list(tokens, spec.max_num_seqs) + spec.max_logits
        if spec.max_loras:
            size += tokens + spec.max_logits
        size += len(CudaInputs._fields) * _ALIGNMENT
        self._schedule = schedule
        self._host = torch.zeros(size, dtype=torch.int32, pin_memory=on_gpu)
        self._device = target.zeros(size, dtype=torch.int32)
        self._copied = DeviceEvent(target.device)

    def upload(self, batch: FlatBatch, padded: int) -> CudaInputs:
        """Start the copy.

        The addresses that a graph reads depend only on `padded`, and on whether there are adapters.
        """
        destinations = batch.block_tables[batch.slots, batch.positions // BLOCK_SIZE]
        work = self._schedule.work(batch)
        stride = round_up(padded, _ALIGNMENT)
        work_start = (3 if batch.adapters is None else 4) * stride
        sampled_start = work_start + round_up(len(work), _ALIGNMENT)
        sampled_end = end = sampled_start + round_up(len(batch.sampled), _ALIGNMENT)
        starts = [0, stride, 2 * stride, work_start, sampled_start]
        columns = [batch.token_ids, batch.positions, destinations, work, batch.sampled]
        if batch.adapters is not None:
            starts += [3 * stride, sampled_end]
            columns += [batch.adapters, batch.adapters[batch.sampled]]
            end += len(batch.sampled)

        if not self._copied.is_done():  # The GPU has yet to read the last step's.
            self._copied.wait()
        staged = self._host.numpy()
        staged[:work_start] = 0
        for start, column in zip(starts, columns, strict=True):
            staged[start : start + len(column)] = column
        self._device[:end].copy_(self._host[:end], non_blocking=True)
        self._copied = DeviceEvent(self._device.device)
        inputs = CudaInputs(
            token_ids=self._device[:padded],
            positions=self._device[stride : stride + padded],
            destinations=self._device[2 * stride : 2 * stride + padded],
            work=self._device[work_start : work_start + len(work)],
            sampled=self._device[sampled_start : sampled_start + len(batch.sampled)],
        )
        if batch.adapters is None:
            return inputs
        return inputs._replace(
            adapters=self._device[3 * stride : 3 * stride + padded],
            sampled_adapters=self._device[sampled_end:end],
            slots_in_use=frozenset(np.unique(batch.adapters).tolist()),
        )
