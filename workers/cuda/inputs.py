"""Bring a step's integers to the GPU in few copies, at addresses that a CUDA graph can keep."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from samplepool._integers import round_up
from samplepool.sampling.cuda.transfers import DeviceEvent
from samplepool.workers.backend import FlatBatch
from samplepool.workers.cuda.schedule import AttentionSchedule, Ints
from samplepool.workers.cuda.target import Target
from samplepool.workers.messages import ShardSpec

_ALIGNMENT = 4  # Triton compiles another kernel for an address that is not a multiple of 16 bytes.


class Paging(NamedTuple):
    """Where the layers of one `AttentionSchedule` write and read the cache in a step."""

    destinations: torch.Tensor  # Each token's block. Padding goes to block 0, which nobody reads.
    work: torch.Tensor  # See `AttentionSchedule.work`.


class CudaInputs(NamedTuple):
    """A step's integers on the GPU. Those for each token are padded to the size of its graph."""

    token_ids: torch.Tensor
    positions: torch.Tensor
    paging: dict[AttentionSchedule, Paging]
    sampled: torch.Tensor
    # Each token's slot, and each sampled token's. None in a step with no adapter.
    adapters: torch.Tensor | None = None
    sampled_adapters: torch.Tensor | None = None
    slots_in_use: frozenset[int] = frozenset()  # With 0, if a token has no adapter.

    @property
    def is_real(self) -> torch.Tensor:
        """For each token, a number that is 0 only for padding."""
        return next(iter(self.paging.values())).destinations

    def for_head(self) -> "CudaInputs":
        """The head's tokens are the sampled ones."""
        return self if self.adapters is None else self._replace(adapters=self.sampled_adapters)


class Uploader:
    """Packs a step's `CudaInputs` into pinned buffers, and copies those to the GPU.

    A list of work varies in length, so a graph can read nothing that lies after it. Each schedule
    therefore has a buffer, and the first one also takes everything else.
    """

    def __init__(
        self, target: Target, spec: ShardSpec, schedules: Sequence[AttentionSchedule]
    ) -> None:
        tokens = spec.max_num_batched_tokens
        others = [tokens, tokens, spec.max_logits]
        if spec.max_loras:
            others += [tokens, spec.max_logits]
        self._buffers = {}
        for schedule in schedules:
            sizes = [tokens, schedule.longest_list(tokens, spec.max_num_seqs), *others]
            self._buffers[schedule] = _PinnedBuffer(target, sizes)
            others = []
        self._device = target.device
        self._copied = DeviceEvent(target.device)

    def upload(self, batch: FlatBatch, padded: int) -> CudaInputs:
        """Start the copies.

        The addresses that a graph reads depend only on `padded`, and on whether there are adapters.
        """
        by_token = {"token_ids": batch.token_ids, "positions": batch.positions}
        by_sampled = {"sampled": batch.sampled}
        slots_in_use: frozenset[int] = frozenset()
        if batch.adapters is not None:
            by_token["adapters"] = batch.adapters
            by_sampled["sampled_adapters"] = batch.adapters[batch.sampled]
            slots_in_use = frozenset(np.unique(batch.adapters).tolist())
        lists = {schedule: schedule.work(batch) for schedule in self._buffers}

        if not self._copied.is_done():  # The GPU has yet to read the last step's.
            self._copied.wait()
        fields: dict[str, torch.Tensor] = {}
        paging = {}
        for schedule, buffer in self._buffers.items():
            fixed = {"destinations": schedule.destinations(batch), **by_token}
            fields |= buffer.upload(fixed, padded, {"work": lists[schedule], **by_sampled})
            paging[schedule] = Paging(fields.pop("destinations"), fields.pop("work"))
            by_token = by_sampled = {}
        self._copied = DeviceEvent(self._device)
        return CudaInputs(paging=paging, slots_in_use=slots_in_use, **fields)


class _PinnedBuffer:
    """Room for arrays of up to these `sizes`, on the host and on the GPU."""

    def __init__(self, target: Target, sizes: Sequence[int]) -> None:
        size = sum(round_up(size, _ALIGNMENT) for size in sizes)
        self._host = torch.zeros(size, dtype=torch.int32, pin_memory=target.device.type == "cuda")
        self._device = target.zeros(size, dtype=torch.int32)

    def upload(
        self, by_token: dict[str, Ints], padded: int, others: dict[str, Ints]
    ) -> dict[str, torch.Tensor]:
        """Start one copy of all the arrays, in order. Those `by_token` are padded with zeros."""
        arrays = by_token | others
        sizes = [padded] * len(by_token) + [*map(len, others.values())]
        *starts, end = accumulate((round_up(size, _ALIGNMENT) for size in sizes), initial=0)
        staged = self._host.numpy()
        staged[: starts[len(by_token)]] = 0
        uploaded = {}
        for (name, array), start, size in zip(arrays.items(), starts, sizes, strict=True):
            staged[start : start + len(array)] = array
            uploaded[name] = self._device[start : start + size]
        self._device[:end].copy_(self._host[:end], non_blocking=True)
        return uploaded
