"""How the shards of a stage exchange tensors: over NCCL, or Gloo under the interpreter."""

import os
from typing import Any

import torch
import torch.distributed as dist

from samplepool.sampling.cuda.transfers import capturing
from samplepool.sampling.primitives import Collective
from samplepool.workers.cuda.target import Target
from samplepool.workers.progress import progress
from samplepool.workers.transport.process_group import node_gpus, start_process_group
from samplepool.workers.transport.sockets import SocketCollective

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_NCCL_DEFAULTS = {
    "NCCL_GRAPH_MIXING_SUPPORT": "0",  # It would put events around every call in a graph.
    "NCCL_NVLS_ENABLE": "0",  # It takes memory in order to speed up sums, and we only gather.
    "NCCL_RUNTIME_CONNECT": "0",  # Connect at the start, before free memory is measured.
}
_CHECKED_WORDS = (16, 2**20)  # NCCL has other protocols for small and for large messages.


class TorchCollective:
    """A `primitives.Collective` over torch.distributed. All shards construct it together.

    Tensors are sent as bytes, since NCCL lacks some of their dtypes. Raises RuntimeError if the
    links between the GPUs garble them.
    """

    def __init__(self, target: Target, collective: SocketCollective) -> None:
        self.rank = collective.rank
        self.size = collective.size
        self._device = target.device
        for name, value in _NCCL_DEFAULTS.items():
            os.environ.setdefault(name, value)
        progress("checking the links between the GPUs; if that hangs, try NCCL_P2P_DISABLE=1")
        start_process_group("nccl" if target.device.type == "cuda" else "gloo", collective)
        self._graphed_group = dist.new_group()
        self._check_links(None)
        self._check_links(self._graphed_group)

    def all_gather(self, array: torch.Tensor) -> torch.Tensor:
        return self._all_gather(array, self._group())

    def broadcast(self, array: torch.Tensor) -> torch.Tensor:
        shared = array.clone(memory_format=torch.contiguous_format)
        if array.numel():
            dist.broadcast(_bytes(shared), 0, self._group())
        return shared

    def _group(self) -> Any:
        """Graphs have a communicator to themselves, so that NCCL need not allow for mixing."""
        return self._graphed_group if capturing(self._device) else None

    def _all_gather(self, array: torch.Tensor, group: Any) -> torch.Tensor:
        gathered = array.new_empty(self.size, *array.shape)
        if array.numel():
            dist.all_gather_into_tensor(_bytes(gathered), _bytes(array), group)
        return gathered

    def _check_links(self, group: Any) -> None:
        """With a wrong IOMMU or ACS setting, transfers between GPUs hang or lose their data."""
        for words in _CHECKED_WORDS:
            sent = torch.arange(self.size * words, dtype=torch.int32, device=self._device)
            sent = sent.view(self.size, words)
            wrong = (self._all_gather(sent[self.rank], group) != sent).any(1).nonzero()
            if len(wrong):
                raise RuntimeError(
                    f"shard {self.rank} got garbled data from shard {int(wrong[0])}; check the "
                    "links between the GPUs with nccl-tests, or set NCCL_P2P_DISABLE=1"
                )


class ColumnGather:
    """Joins the shards' columns of a matrix. All the shards construct it and call it together."""

    def __init__(self, peers: Collective, columns: int, device: torch.device) -> None:
        self._peers = peers
        self._widths = peers.all_gather(torch.tensor([columns], device=device)).flatten().tolist()

    def __call__(self, part: torch.Tensor) -> torch.Tensor:
        widths = self._widths
        if missing := max(widths) - part.shape[1]:
            part = torch.nn.functional.pad(part, (0, missing))
        parts: torch.Tensor = self._peers.all_gather(part)
        if min(widths) == max(widths):  # With one token, this copies nothing.
            return parts.transpose(0, 1).contiguous().view(len(part), sum(widths))
        return torch.cat([theirs[:, :size] for theirs, size in zip(parts, widths, strict=True)], 1)


def reveal_neighbours(collective: SocketCollective) -> None:
    """Make the GPUs of this node's other shards visible. Call this before CUDA starts.

    Ray shows a shard only its own GPU, and NCCL then may not reach the others over NVLink. The
    shard's own stays first, and so is the default on every thread.
    """
    own = os.environ.get(_VISIBLE)
    if nearby := node_gpus(collective):
        os.environ[_VISIBLE] = ",".join(sorted(nearby, key=lambda gpu: gpu != own))


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    # A single value counts as contiguous whatever its stride, which a view as bytes refuses.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
