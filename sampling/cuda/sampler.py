"""The sampler that runs Triton kernels. docs/sampling.md describes its passes."""

import threading
from functools import partial
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray

from samplepool.sampling.batch import SamplingBatch
from samplepool.sampling.cuda import reading
from samplepool.sampling.cuda.layout import Tuning, power_of_two
from samplepool.sampling.cuda.records import plain_lines, report_lines
from samplepool.sampling.cuda.runner import Kernels, list_size
from samplepool.sampling.cuda.step import Step
from samplepool.sampling.cuda.transfers import current_device, download, upload
from samplepool.sampling.cuda.workspace import LOGPROBS, Capacity, Workspace
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.primitives import ANY_ID, Collective, Unsplit
from samplepool.sampling.results import MAX_MASK_TOKENS, Logits, Logprobs, SampleResult, Tensor
from samplepool.sampling.sampler import Sampler
from samplepool.sampling.snapshot import Snapshot
from samplepool.sampling.split import SplitSampler, even_cuts

INTERPRETER_TUNING = Tuning(rows=256, stride=2**17, programs=1)
_READABLE = (torch.float32, torch.bfloat16, torch.float16)
_SCORED_TOGETHER = 64  # Rows, unless there is memory for more already.


class CudaSampler(Sampler):
    """Samples from the ids in `span`, by default all, on the GPU that is current when it is made.

    `shards` hold the other slices, and exchange tensors. Turn `graphs` off if a CUDA graph cannot
    capture their `all_gather`. Logits are read in place if each row is aligned to 16 bytes.
    """

    def __init__(
        self,
        span: range | None = None,
        shards: Collective | None = None,
        graphs: bool = True,
        tuning: Tuning | None = None,
    ) -> None:
        self._span, self._shards, self._graphs = span, shards or Unsplit(), graphs
        self._device = current_device()
        self._tuning = tuning or (INTERPRETER_TUNING if self._device.type == "cpu" else Tuning())
        self._kernels: Kernels | None = None
        self._lock = threading.Lock()  # The kernels' memory serves one call at a time.

    @classmethod
    def in_slices(cls, count: int) -> Sampler:
        """Shards on threads, which share the device."""
        return SplitSampler(partial(cls, graphs=False), even_cuts(count))

    def warm_up(
        self, vocab_size: int, max_slots: int, max_rows: int, dtype: torch.dtype = torch.float32
    ) -> None:
        """Allocate, compile and capture all that steps within these limits need, on all shards."""
        with self._lock, self._on_device():
            self._reserve(vocab_size, max_rows, max_slots).warm_up(dtype)

    def stage(self, logits: Tensor, batch: SamplingBatch | Snapshot) -> Step:
        """The first third of `sample`, for a caller with other work to queue before it waits."""
        checked, step = self._checked(logits, batch)
        if not len(step):
            raise InvalidParameterError("batch", "should have a row to stage")
        with self._lock, self._on_device():
            return self._stage(cast(torch.Tensor, checked), step)

    def _as_array(self, logits: Tensor) -> torch.Tensor:
        if not isinstance(logits, torch.Tensor):
            return torch.tensor(np.ascontiguousarray(logits, np.float32), device=self._device)
        if logits.device != self._device:
            problem = f"are on {logits.device}, and this sampler runs on {self._device}"
            raise InvalidParameterError("logits", f"{problem}; move them, or use their own sampler")
        return logits.detach() if logits.dtype in _READABLE else logits.detach().float()

    def _width(self, step: Snapshot) -> int:
        return step.batch.vocab_size if self._span is None else len(self._span)

    def _id_limit(self, logits: Tensor) -> int:
        return super()._id_limit(logits) if self._span is None else ANY_ID

    def _sample(self, logits: Tensor, step: Snapshot) -> SampleResult:
        if not len(step):
            return SampleResult(np.zeros(0, np.int64), {})
        with self._lock, self._on_device():
            staged = self._stage(logits, step)
            staged.launch()
            return staged.result()

    def _probabilities(self, logits: Tensor, step: Snapshot) -> Logits:
        if not len(step):
            return np.zeros(logits.shape, np.float32)
        with self._lock, self._on_device():
            return download(self._stage(logits, step, cutoffs=True).probabilities())[0].copy()

    def _score(
        self, logits: Tensor, token_ids: NDArray[np.int32], counts: NDArray[np.int32]
    ) -> list[Logprobs | None]:
        if self._span is not None and logits.shape[1] != len(self._span):
            problem = f"should have {len(self._span)} columns, got {logits.shape[1]}"
            raise InvalidParameterError("logits", problem)
        found: list[Logprobs | None] = []
        with self._lock, self._on_device():
            listed = list_size(int(counts.max(initial=0)))
            kernels = self._reserve(logits.shape[1], min(len(logits), _SCORED_TOGETHER), 0, listed)
            for start in range(0, len(logits), kernels.space.capacity.rows):
                rows = slice(start, start + kernels.space.capacity.rows)
                found += _scores(kernels, _aligned(logits[rows]), token_ids[rows], counts[rows])
        return found

    def _stage(self, logits: torch.Tensor, step: Snapshot, cutoffs: bool = False) -> Step:
        kernels = self._reserve(logits.shape[1], len(step), int(step.slots.max()) + 1)
        return Step(kernels, _aligned(logits), step, cutoffs)

    def _on_device(self) -> torch.cuda.device:
        return torch.cuda.device(-1 if self._device.type == "cpu" else self._device.index)

    @torch.inference_mode(False)  # Memory from inside it could not be written outside.
    def _reserve(self, width: int, rows: int, slots: int, listed: int = 0) -> Kernels:
        span = range(width) if self._span is None else self._span
        wanted = Capacity(power_of_two(rows), slots, max(listed, MAX_MASK_TOKENS))
        if self._kernels and self._kernels.space.span == span:
            held = self._kernels.space.capacity
            if all(map(int.__le__, wanted, held)):
                return self._kernels
            more_slots = max(slots, 2 * held.slots) if slots > held.slots else 0
            wanted = Capacity(*map(max, wanted._replace(slots=more_slots), held))
        self._kernels = None  # Its memory is free for the new one.
        space = Workspace(span, wanted, self._shards.size, self._device)
        self._kernels = Kernels(space, self._shards, self._tuning, self._graphs)
        return self._kernels


def _scores(
    kernels: Kernels, logits: torch.Tensor, token_ids: NDArray[np.int32], counts: NDArray[np.int32]
) -> list[Logprobs | None]:
    lines, listed = report_lines(plain_lines(logits), counts), list_size(int(counts.max()))
    kernels.space.send(LOGPROBS, lines)
    upload(token_ids[:, None].repeat(2, 1), kernels.space.outcomes[: len(lines)])
    kernels.report(logits.dtype, len(lines), LOGPROBS, listed)
    [report] = download(kernels.reports(len(lines), LOGPROBS, listed))
    return reading.logprobs(report, lines["temperature"])


def _aligned(logits: torch.Tensor) -> torch.Tensor:
    """The same logits, or a copy, in rows that kernels can read 16 bytes at a time."""
    (rows, width), vector = logits.shape, 16 // logits.element_size()
    even_rows = rows == 1 or logits.stride(0) % vector == 0
    if logits.stride(1) == 1 and logits.data_ptr() % 16 == 0 and even_rows:
        return logits
    return logits.new_empty(rows, -(-width // vector) * vector)[:, :width].copy_(logits)
