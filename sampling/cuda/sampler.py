"""The sampler that runs Triton kernels. docs/sampling.md describes its passes."""

import threading
from functools import partial
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray

from samplepool._integers import round_up
from samplepool.sampling.batch import SamplingBatch
from samplepool.sampling.cuda import reading
from samplepool.sampling.cuda.layout import Tuning, power_of_two
from samplepool.sampling.cuda.records import plain_records, report_records
from samplepool.sampling.cuda.runner import KernelRunner, list_size
from samplepool.sampling.cuda.step import StagedSample
from samplepool.sampling.cuda.transfers import current_device, download, upload
from samplepool.sampling.cuda.workspace import LOGPROBS, Workspace, WorkspaceSize
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.primitives import ANY_ID, Collective, Unsplit
from samplepool.sampling.results import MAX_MASK_TOKENS, Logits, Logprobs, SampleResult, Tensor
from samplepool.sampling.sampler import Sampler
from samplepool.sampling.snapshot import Snapshot
from samplepool.sampling.split import SplitSampler, even_cuts

INTERPRETER_TUNING = Tuning(rows=256, stride=2**17, programs=1)
_READABLE = (torch.float32, torch.bfloat16, torch.float16)
_SCORED_TOGETHER = 64  # `score` takes this many rows at a time, or more if the workspace has room.


class CudaSampler(Sampler):
    """The sampler for the GPU that is current when it is made.

    It reads float32, bfloat16 and float16 logits in place if each row is aligned to 16 bytes.

    Args:
        span: The ids that its logits are of, by default the whole vocabulary.
        shards: The collective, over tensors, of the samplers that hold the other slices.
        graphs: Whether to replay CUDA graphs. Turn it off if one cannot capture `shards`.
        tuning: How work is divided among programs, which changes no result.

    Raises:
        InvalidParameterError: If there is no GPU, or logits are on another device.
    """

    def __init__(
        self,
        span: range | None = None,
        shards: Collective | None = None,
        graphs: bool = True,
        tuning: Tuning | None = None,
    ) -> None:
        self._span = span
        self._shards = shards or Unsplit()
        self._graphs = graphs
        self._device = current_device()
        self._tuning = tuning or (INTERPRETER_TUNING if self._device.type == "cpu" else Tuning())
        self._runner: KernelRunner | None = None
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

    def stage(self, logits: Tensor, batch: SamplingBatch | Snapshot) -> StagedSample:
        """Upload a step, for a caller that has other work to queue before it waits.

        `sample` is `stage`, and then the result's `launch` and `result`.
        """
        checked, snapshot = self._checked(logits, batch)
        if not len(snapshot):
            raise InvalidParameterError("batch", "should have a row to stage")
        with self._lock, self._on_device():
            return self._stage(cast(torch.Tensor, checked), snapshot)

    def _as_array(self, logits: Tensor) -> torch.Tensor:
        if not isinstance(logits, torch.Tensor):
            return torch.tensor(np.ascontiguousarray(logits, np.float32), device=self._device)
        if logits.device != self._device:
            problem = f"are on {logits.device}, and this sampler runs on {self._device}"
            raise InvalidParameterError("logits", f"{problem}; move them, or use their own sampler")
        return logits.detach() if logits.dtype in _READABLE else logits.detach().float()

    def _width(self, snapshot: Snapshot) -> int:
        return snapshot.batch.vocab_size if self._span is None else len(self._span)

    def _id_limit(self, logits: Tensor) -> int:
        return super()._id_limit(logits) if self._span is None else ANY_ID

    def _sample(self, logits: Tensor, snapshot: Snapshot) -> SampleResult:
        if not len(snapshot):
            return SampleResult(np.zeros(0, np.int64), {})
        with self._lock, self._on_device():
            staged = self._stage(logits, snapshot)
            staged.launch()
            return staged.result()

    def _probabilities(self, logits: Tensor, snapshot: Snapshot) -> Logits:
        if not len(snapshot):
            return np.zeros(logits.shape, np.float32)
        with self._lock, self._on_device():
            return download(self._stage(logits, snapshot, cutoffs=True).probabilities())[0].copy()

    def _score(
        self, logits: Tensor, token_ids: NDArray[np.int32], counts: NDArray[np.int32]
    ) -> list[Logprobs | None]:
        if self._span is not None and logits.shape[1] != len(self._span):
            problem = f"should have {len(self._span)} columns, got {logits.shape[1]}"
            raise InvalidParameterError("logits", problem)
        found: list[Logprobs | None] = []
        with self._lock, self._on_device():
            listed = list_size(int(counts.max(initial=0)))
            runner = self._reserve(logits.shape[1], min(len(logits), _SCORED_TOGETHER), 0, listed)
            at_once = runner.workspace.capacity.rows
            for start in range(0, len(logits), at_once):
                rows = slice(start, start + at_once)
                found += _scores(runner, _aligned(logits[rows]), token_ids[rows], counts[rows])
        return found

    def _stage(
        self, logits: torch.Tensor, snapshot: Snapshot, cutoffs: bool = False
    ) -> StagedSample:
        runner = self._reserve(logits.shape[1], len(snapshot), int(snapshot.slots.max()) + 1)
        return StagedSample(runner, _aligned(logits), snapshot, cutoffs)

    def _on_device(self) -> torch.cuda.device:
        return torch.cuda.device(-1 if self._device.type == "cpu" else self._device.index)

    @torch.inference_mode(False)  # Tensors made in inference mode cannot be written outside it.
    def _reserve(self, width: int, rows: int, slots: int, listed: int = 0) -> KernelRunner:
        """Make sure that the workspace is large enough. Growing it drops all captured graphs."""
        span = range(width) if self._span is None else self._span
        wanted = WorkspaceSize(power_of_two(rows), slots, max(listed, MAX_MASK_TOKENS))
        if self._runner and self._runner.workspace.span == span:
            held = self._runner.workspace.capacity
            if wanted.rows <= held.rows and slots <= held.slots and wanted.listed <= held.listed:
                return self._runner
            wanted = WorkspaceSize(
                rows=max(wanted.rows, held.rows),
                slots=max(slots, 2 * held.slots) if slots > held.slots else held.slots,
                listed=max(wanted.listed, held.listed),
            )
        self._runner = None  # Free the old workspace's memory before the new one is made.
        workspace = Workspace(span, wanted, self._shards.size, self._device)
        self._runner = KernelRunner(workspace, self._shards, self._tuning, self._graphs)
        return self._runner


def _scores(
    runner: KernelRunner,
    logits: torch.Tensor,
    token_ids: NDArray[np.int32],
    counts: NDArray[np.int32],
) -> list[Logprobs | None]:
    records = report_records(plain_records(logits), counts)
    listed = list_size(int(counts.max()))
    runner.workspace.send(LOGPROBS, records)
    upload(token_ids[:, None].repeat(2, 1), runner.workspace.outcomes[: len(records)])
    runner.report(logits.dtype, len(records), LOGPROBS, listed)
    [report] = download(runner.reports(len(records), LOGPROBS, listed))
    return reading.logprobs(report, records["temperature"])


def _aligned(logits: torch.Tensor) -> torch.Tensor:
    """The same logits, or a copy, in rows that kernels can read 16 bytes at a time."""
    rows, width = logits.shape
    vector = 16 // logits.element_size()
    even_rows = rows == 1 or logits.stride(0) % vector == 0
    if logits.stride(1) == 1 and logits.data_ptr() % 16 == 0 and even_rows:
        return logits
    return logits.new_empty(rows, round_up(width, vector))[:, :width].copy_(logits)
