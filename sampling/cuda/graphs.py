"""Replay kernel launches as CUDA graphs, since launching from Python takes longer than a kernel."""

from collections.abc import Callable, Hashable

import torch


class LaunchGraphs:
    """A CUDA graph for each key, captured the first time that the key is run."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._pool = torch.cuda.graph_pool_handle()  # Shared, as no graph leaves a result in it.
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def __len__(self) -> int:
        return len(self._graphs)

    def run(self, key: Hashable, launch: Callable[[], None]) -> None:
        """`launch` has to do the same for the same `key`, on the same memory."""
        if torch.cuda.is_current_stream_capturing():  # The caller is capturing its own graph.
            launch()
        elif key in self._graphs:
            self._graphs[key].replay()
        else:
            launch()  # It loads kernels and connects shards, which cannot happen in a capture.
            self._graphs[key] = self._captured(launch)

    def _captured(self, launch: Callable[[], None]) -> torch.cuda.CUDAGraph:
        # torch.cuda.graph would also wait for the device and empty the allocator's cache.
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            # Other threads, NCCL's watchdog among them, go on calling CUDA.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                launch()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        return graph
