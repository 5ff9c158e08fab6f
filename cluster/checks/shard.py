"""Try a device's model kernels on a small random model, in this process and with no Ray."""

import itertools
import tempfile
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from samplepool.cluster.checks.findings import Finding
from samplepool.cluster.checks.models import write_model
from samplepool.cluster.driver.limits import SchedulerLimits
from samplepool.cluster.driver.loop import Driver
from samplepool.cluster.driver.scheduler import Scheduler
from samplepool.cluster.messages import Admit, Progress
from samplepool.sampling.batch import SamplingRequest
from samplepool.sampling.params import SamplingParams
from samplepool.workers.messages import Control, ShardSpec, Step, StepResult
from samplepool.workers.registry import REFERENCE, find_backend, load_shard
from samplepool.workers.step.runner import Runner

_NEW_TOKENS = 4
_MAX_ROWS = 8
_LONGEST_SCORED = 1000  # A prompt with logprobs runs in small chunks, so the longest has none.
_TOLERANCE = 0.08  # On the mean error of a logprob. bfloat16 leaves under half of this.

_EMULATED_SUMS = "the interpreter adds in one fixed order, and the real device may not"
_EMULATED_COMPILER = "the interpreter compiles nothing"


class _Sizes(NamedTuple):
    prompts: tuple[int, ...]
    model_len: int
    step_tokens: int


# They reach every size of matrix tile, and a context so long that attention is split.
_FULL = _Sizes(prompts=(3, 37, 150, 700, 1500), model_len=2048, step_tokens=4096)
_EMULATED = _Sizes(prompts=(3, 37, 150), model_len=256, step_tokens=64)


@dataclass
class _Output:
    prompt_logprobs: list[float] = field(default_factory=list)
    drawn: list[tuple[int, float]] = field(default_factory=list)  # Each token and its logprob.

    def add(self, progress: Progress) -> None:
        if progress.error:
            raise ArithmeticError(str(progress.error))
        logprobs = [details.logprobs.logprob for details in progress.details if details.logprobs]
        self.drawn.extend(zip(progress.token_ids, logprobs, strict=True))
        self.prompt_logprobs.extend(scored.logprob for scored in progress.prompt_logprobs)


class _LocalShard:
    """One shard under the real driver. See `driver.loop.Shards` for the driver's four calls."""

    def __init__(self, spec: ShardSpec) -> None:
        runner = load_shard(spec)
        assert isinstance(runner, Runner)
        self.compilations = 0
        self.warnings = runner.info.warnings
        self._runner = runner
        self._results = deque[StepResult]()
        self._row_numbers = itertools.count()
        limits = SchedulerLimits.of_shards(spec, [runner.info])
        self._driver = Driver(Scheduler(limits), self, max_steps_in_flight=1)

    def run(self, requests: Sequence[SamplingRequest]) -> list[_Output]:
        """Run them in one batch, to their ends."""
        commands = [_admit(next(self._row_numbers), request) for request in requests]
        outputs = {command.row: _Output() for command in commands}
        while True:
            report = self._driver.step(commands)
            commands = []
            for progress in report.progress:
                outputs[progress.row].add(progress)
            if not report.busy:
                return list(outputs.values())

    def submit(self, step: Step) -> None:
        self._results.append(self._runner.step(step))

    def collect(self) -> StepResult:
        self.compilations += self._results[0].compilations
        return self._results.popleft()

    def control(self, control: Control) -> None:
        self._runner.control(control)

    def check(self) -> None:
        """It cannot die by itself."""


def shard_spec(device: str, backend: str, devices: int = 1) -> ShardSpec:
    """The shard to check. `check_shard` supplies its model."""
    sizes = _sizes(device, backend)
    return ShardSpec(
        model="",
        folder="",
        device=device,
        backend=backend,
        devices=devices,
        max_model_len=sizes.model_len,
        max_num_seqs=_MAX_ROWS,
        max_num_batched_tokens=sizes.step_tokens,
        kv_cache_tokens=2 * sizes.model_len,
    )


def check_shard(spec: ShardSpec, family: str = "llama") -> list[Finding]:
    """`family` is one of `models.FAMILIES`."""
    try:
        return _run_cases(spec, family)
    except Exception as error:  # On new hardware anything may fail.
        return [Finding("runs", problem=repr(error))]


def _run_cases(spec: ShardSpec, family: str) -> list[Finding]:
    with tempfile.TemporaryDirectory() as folder:
        write_model(family, Path(folder))
        checked = _LocalShard(replace(spec, folder=folder))
        reference = _LocalShard(replace(shard_spec("cpu", REFERENCE.name), folder=folder))
    requests = _requests(_sizes(spec.device, spec.backend).prompts)
    together = checked.run(requests)
    alone = [checked.run([request])[0] for request in requests]
    [resumed] = checked.run([_before_last_token(requests[-1], alone[-1])])

    # A shard warns at its start if it has seen its bits depend on the batch.
    batch_problem = checked.warnings[0] if checked.warnings else _bits_problem(alone, together)
    restart_problem = _bits_problem(resumed.drawn, alone[-1].drawn[-1:])
    compile_problem = f"compiled {checked.compilations}" if checked.compilations else None
    is_emulated = find_backend(spec.backend, spec.device).emulates_device()

    def on_real_device(case: str, problem: str | None, reason: str) -> Finding:
        """Under an interpreter a failure still shows a bug, but a pass shows nothing."""
        return Finding(case, problem, skipped=reason if is_emulated and not problem else None)

    return [
        Finding("agrees with the CPU", _accuracy_problem(together, reference.run(requests))),
        on_real_device("the same alone and in a batch", batch_problem, _EMULATED_SUMS),
        on_real_device("the same after a restart", restart_problem, _EMULATED_SUMS),
        on_real_device("compiles nothing after warm-up", compile_problem, _EMULATED_COMPILER),
    ]


def _bits_problem(found: object, expected: object) -> str | None:
    return None if found == expected else "the bits differ"


def _accuracy_problem(found: list[_Output], expected: list[_Output]) -> str | None:
    """It goes by the prompts' logprobs, since two devices may well draw different tokens."""
    ours = np.concatenate([output.prompt_logprobs for output in found])
    theirs = np.concatenate([output.prompt_logprobs for output in expected])
    error = float(np.abs(ours - theirs).mean())
    return None if error <= _TOLERANCE else f"logprobs are off by {error:.3g}"


def _sizes(device: str, backend: str) -> _Sizes:
    return _EMULATED if find_backend(backend, device).emulates_device() else _FULL


def _requests(lengths: Sequence[int]) -> list[SamplingRequest]:
    rng = np.random.default_rng(0)
    requests = []
    for length in lengths:
        prompt_logprobs = 0 if length <= _LONGEST_SCORED else None
        params = SamplingParams(seed=length, top_p=0.9, logprobs=0, prompt_logprobs=prompt_logprobs)
        requests.append(SamplingRequest(params, rng.integers(256, size=length).tolist()))
    return requests


def _admit(row: int, request: SamplingRequest) -> Admit:
    return Admit(
        row=row,
        request=request,
        max_tokens=_NEW_TOKENS,
        end_token_ids=frozenset(),
        score_from=None if request.params.prompt_logprobs is None else 1,
    )


def _before_last_token(request: SamplingRequest, output: _Output) -> SamplingRequest:
    """What was decoded is now prefilled, as it is after recovery."""
    return replace(request, output_token_ids=[token for token, _ in output.drawn[:-1]])
