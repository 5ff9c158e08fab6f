"""How the shards of a stage exchange tensors: over NCCL, or Gloo under the interpreter."""

import os

import torch
import torch.distributed as dist

from samplepool.workers.cuda.target import Target
from samplepool.workers.transport.process_group import node_gpus, start_process_group
from samplepool.workers.transport.sockets import SocketCollective

_VISIBLE = "CUDA_VISIBLE_DEVICES"


class TorchCollective:
    """A `primitives.Collective` over torch.distributed. All shards construct it together.

    Tensors are sent as bytes, since NCCL lacks some of their dtypes.
    """

    def __init__(self, target: Target, collective: SocketCollective) -> None:
        self.rank = collective.rank
        self.size = collective.size
        start_process_group("nccl" if target.device.type == "cuda" else "gloo", collective)

    def all_gather(self, array: torch.Tensor) -> torch.Tensor:
        gathered = array.new_empty(self.size, *array.shape)
        if array.numel():
            dist.all_gather_into_tensor(_bytes(gathered), _bytes(array))
        return gathered

    def broadcast(self, array: torch.Tensor) -> torch.Tensor:
        shared = array.clone(memory_format=torch.contiguous_format)
        if array.numel():
            dist.broadcast(_bytes(shared), 0)
        return shared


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
