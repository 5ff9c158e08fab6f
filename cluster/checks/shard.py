"""Try a device's model kernels on a small random Llama, in this process and with no Ray."""

import os
import tempfile
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from samplepool.cluster.driver.loop import Driver
from samplepool.cluster.driver.scheduler import Limits, Scheduler
from samplepool.cluster.messages import Admit
from samplepool.cluster.testing.tiny_model import write_llama
from samplepool.sampling.batch import SamplingRequest
from samplepool.sampling.conformance.suite import Verdict
from samplepool.sampling.params import SamplingParams
from samplepool.workers.messages import ShardSpec, Step, StepResult
from samplepool.workers.registry import load_shard
from samplepool.workers.step.runner import Runner

_HIDDEN = 512  # Heads of 128, for which real models take the devices' fastest kernels.
_NEW_TOKENS, _ROWS = 4, 8
_LONGEST_SCORED = 1000  # A prompt with logprobs runs in small chunks, so the longest has none.
_TOLERANCE = 0.08  # On the mean error of a logprob. bfloat16 leaves under half of this.


class _Sizes(NamedTuple):
    prompts: tuple[int, ...]
    model_len: int
    step_tokens: int


_FULL = _Sizes((3, 37, 150, 700, 1500), 2048, 4096)  # They reach every tile, and split attention.
_INTERPRETED = _Sizes((3, 37, 150), 256, 64)


class _Trace(NamedTuple):
    prompt_logprobs: list[float]
    drawn: list[tuple[int, float]]  # Each token and its logprob.


class _Shard:
    """See `driver.Shards`."""

    def __init__(self, spec: ShardSpec) -> None:
        runner = load_shard(spec)
        assert isinstance(runner, Runner)
        self.compilations, self.warnings = 0, runner.info.warnings
        self._runner, self._results = runner, deque[StepResult]()
        sizes = spec.max_num_seqs, spec.max_num_batched_tokens
        blocks = runner.info.block_size, runner.info.num_blocks
        self._driver = Driver(Scheduler(Limits(*sizes, *blocks, False, spec.max_logits)), self, 1)
        self._rows = 0

    def submit(self, step: Step) -> None:
        self._results.append(self._runner.step(step))

    def collect(self) -> StepResult:
        self.compilations += self._results[0].compilations
        return self._results.popleft()

    def check(self) -> None:
        """It cannot die by itself."""

    def run(self, requests: Sequence[SamplingRequest]) -> list[_Trace]:
        rows = range(self._rows, self._rows + len(requests))
        self._rows = rows.stop
        traces = defaultdict[int, _Trace](lambda: _Trace([], []))
        report = self._driver.step(list(map(_admission, rows, requests)))
        while True:
            for news in report.progress:
                if news.error:
                    raise ArithmeticError(str(news.error))
                logprobs = [x.logprobs.logprob for x in news.details if x.logprobs]
                traces[news.row].drawn.extend(zip(news.token_ids, logprobs, strict=True))
                traces[news.row].prompt_logprobs.extend(x.logprob for x in news.prompt_logprobs)
            if not report.busy:
                return [traces[row] for row in rows]
            report = self._driver.step([])


def _admission(row: int, request: SamplingRequest) -> Admit:
    scored = None if request.params.prompt_logprobs is None else 1
    return Admit(row, request, _NEW_TOKENS, frozenset(), scored)


def shard_spec(device: str, backend: str, devices: int = 1) -> ShardSpec:
    sizes = _sizes(device)
    limits = sizes.model_len, _ROWS, sizes.step_tokens, 2 * sizes.model_len
    return ShardSpec("", None, "", 1, 1, *limits, device=device, backend=backend, devices=devices)


def check_shard(spec: ShardSpec) -> list[Verdict]:
    try:
        return _compare(spec)
    except Exception as error:  # On new hardware anything may fail.
        return [Verdict("runs", repr(error))]


def _compare(spec: ShardSpec) -> list[Verdict]:
    with tempfile.TemporaryDirectory() as temporary:
        folder = str(write_llama(Path(temporary), 0, _HIDDEN, layers=2))
        ours = _Shard(replace(spec, folder=folder))
        theirs = _Shard(replace(shard_spec("cpu", "torch"), folder=folder))
    requests = _requests(_sizes(spec.device).prompts)
    together, alone = ours.run(requests), [ours.run([request])[0] for request in requests]
    unequal = next(iter(ours.warnings), alone != together and "the bits differ")
    [resumed] = ours.run([_before_last_token(requests[-1], alone[-1])])
    found, expected = (
        np.concatenate([trace.prompt_logprobs for trace in traces])
        for traces in (together, theirs.run(requests))
    )
    error = float(np.abs(found - expected).mean())
    problems = {
        "agrees with the CPU": not error <= _TOLERANCE and f"logprobs are off by {error:.3g}",
        "the same alone and in a batch": unequal,
        "the same after a restart": resumed.drawn != alone[-1].drawn[-1:] and "the bits differ",
        "compiles nothing after warm-up": ours.compilations and f"compiled {ours.compilations}",
    }
    return [Verdict(case, problem or None) for case, problem in problems.items()]


def _sizes(device: str) -> _Sizes:
    return _INTERPRETED if device == "cuda" and os.environ.get("TRITON_INTERPRET") == "1" else _FULL


def _requests(lengths: Sequence[int]) -> list[SamplingRequest]:
    rng, requests = np.random.default_rng(0), []
    for length in lengths:
        scored = 0 if length <= _LONGEST_SCORED else None
        params = SamplingParams(seed=length, top_p=0.9, logprobs=0, prompt_logprobs=scored)
        requests.append(SamplingRequest(params, rng.integers(256, size=length).tolist()))
    return requests


def _before_last_token(request: SamplingRequest, trace: _Trace) -> SamplingRequest:
    """What was decoded is now prefilled, as it is after recovery."""
    return replace(request, output_token_ids=[token for token, _ in trace.drawn[:-1]])
