"""Hand vLLM's loader the tensors of an update."""

from collections.abc import Iterator, Set
from typing import TYPE_CHECKING

from samplepool.workers.weights.source import WeightSource

if TYPE_CHECKING:
    import torch

    from samplepool.workers.vllm.internals import VllmWorker


class VllmWeights:
    """See `backend.UpdatableWeights`.

    vLLM joins several tensors into one, so a change to any of them loads them all. Its loader
    sets global state that steps read, so nothing can be staged beside them.
    """

    def __init__(self, worker: "VllmWorker") -> None:
        self._worker = worker
        self._is_released = False

    def stage(self, source: WeightSource, names: Set[str]) -> None:
        pass

    def discard(self) -> None:
        pass

    def update(self, source: WeightSource, names: Set[str]) -> None:
        if names or self._is_released:
            self._worker.reload(torch_tensors(source))
            self._is_released = False

    def release(self, keep_on_host: bool) -> None:
        """Only a CPU shard sleeps, and a copy on its host would give nothing back."""
        if not self._is_released:
            self._is_released = True
            self._worker.drop_model()


def torch_tensors(source: WeightSource) -> Iterator[tuple[str, "torch.Tensor"]]:
    """Each is read when it is wanted. In this order, those of a layer come together."""
    import torch

    for name in sorted(source.names):
        values = source.read_whole(name)
        if values.dtype.name == "bfloat16":  # torch does not know NumPy's.
            yield name, torch.from_numpy(values.view("int16")).view(torch.bfloat16)
        else:
            yield name, torch.from_numpy(values)
