"""Run a stage's layers as one CUDA graph, since launching them takes longer than a small step."""

from collections.abc import Callable, Hashable
from typing import Any

import torch

# Attention reads its work from a list, so a graph serves decoding, drafts and short prompts alike.
_BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 512)


def buckets_up_to(tokens: int) -> tuple[int, ...]:
    return tuple(sorted({min(size, tokens) for size in _BUCKETS}))


class CudaGraphs:
    """A graph for each kind of step. They share memory, so a result lasts until any is replayed."""

    def __init__(self) -> None:
        self._captured: dict[Hashable, tuple[torch.cuda.CUDAGraph, torch.Tensor]] = {}
        self._pool: Any = None

    def __contains__(self, key: Hashable) -> bool:
        return key in self._captured

    def capture(self, key: Hashable, run: Callable[[], torch.Tensor]) -> None:
        """Capture the largest first, so that the others fit in its memory."""
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog calls CUDA from its own thread, which the default mode forbids.
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            result = run()
        graph.replay()  # The first replay uploads the graph.
        self._captured[key] = (graph, result)
        self._pool = graph.pool()

    def replay(self, key: Hashable) -> torch.Tensor:
        graph, result = self._captured[key]
        graph.replay()
        return result
