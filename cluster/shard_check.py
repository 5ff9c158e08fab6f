"""Try a device's model kernels on a small random Llama, in this process and with no Ray."""

import tempfile
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from samplepool.cluster.driver import Driver
from samplepool.cluster.messages import Admit
from samplepool.cluster.scheduler import Limits, Scheduler
from samplepool.cluster.tiny_model import write_llama
from samplepool.sampling.batch import SamplingRequest
from samplepool.sampling.conformance.suite import Verdict
from samplepool.sampling.params import SamplingParams
from samplepool.workers.messages import ShardSpec, Step, StepResult
from samplepool.workers.runner import Runner
from samplepool.workers.shard import load_shard

_HIDDEN = 512  # Heads of 128, for which real models take the devices' fastest kernels.
_PROMPT_LENGTHS, _NEW_TOKENS = (3, 37, 150), 4
_MODEL_LEN, _ROWS, _STEP_TOKENS = 256, 4, 64
# On the mean error of a logprob. bfloat16 leaves a third of this, and a wrong kernel ten times it.
_TOLERANCE = 0.08


class _Trace(NamedTuple):
    prompt_logprobs: list[float]
    drawn: list[tuple[int, float]]  # Each token and its logprob.


class _Shard:
    """See `driver.Shards`."""

    def __init__(self, spec: ShardSpec) -> None:
        runner = load_shard(spec)
        assert isinstance(runner, Runner)
        self.compilations = 0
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
        pairs = zip(rows, requests, strict=True)
        report = self._driver.step([Admit(*pair, _NEW_TOKENS, frozenset(), 1) for pair in pairs])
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


def shard_spec(device: str, backend: str, devices: int = 1) -> ShardSpec:
    limits = _MODEL_LEN, _ROWS, _STEP_TOKENS, _ROWS * _MODEL_LEN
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
    requests = _requests()
    together, alone = ours.run(requests), [ours.run([request])[0] for request in requests]
    found, expected = (
        np.concatenate([trace.prompt_logprobs for trace in traces])
        for traces in (together, theirs.run(requests))
    )
    error = float(np.abs(found - expected).mean())
    problems = {
        "agrees with the CPU": not error <= _TOLERANCE and f"logprobs are off by {error:.3g}",
        "the same alone and in a batch": alone != together and "the bits differ",
        "compiles nothing after warm-up": ours.compilations and f"compiled {ours.compilations}",
    }
    return [Verdict(case, problem or None) for case, problem in problems.items()]


def _requests() -> list[SamplingRequest]:
    rng = np.random.default_rng(0)
    return [
        SamplingRequest(
            SamplingParams(seed=length, top_p=0.9, logprobs=0, prompt_logprobs=0),
            rng.integers(256, size=length).tolist(),
        )
        for length in _PROMPT_LENGTHS
    ]
