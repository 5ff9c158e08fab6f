"""A runner that prepares a step on the host while the GPU runs the step before.

A step's forward pass needs the last step's tokens only as numbers to look up, and the GPU has
those. So it is launched at once. Its draw needs the rows' histories, for penalties, grammars and
plugins, and is launched during the forward pass, when the last step's tokens have come back.

    GPU    ...forward 1     | draw 1 | forward 2                          | draw 2 | forward 3...
    host   launch forward 2          | report 1, launch draw 2, launch forward 3
"""

from collections.abc import Iterator
from concurrent.futures import wait
from dataclasses import dataclass, field

import numpy as np
import torch

from samplepool.sampling.cuda.sampler import CudaSampler
from samplepool.sampling.cuda.step import StagedSample
from samplepool.sampling.cuda.transfers import DeviceEvent, current_device, uploaded
from samplepool.sampling.results import Failure, Logprobs, Tensor
from samplepool.sampling.snapshot import Snapshot
from samplepool.workers.messages import Step, StepResult
from samplepool.workers.step.layout import SampledRow, StepLayout
from samplepool.workers.step.routed_experts import TokenSpan, share_out
from samplepool.workers.step.runner import Runner
from samplepool.workers.transport.rpc import Calls

_POLL_SECONDS = 20e-6
_MASK_POLL_SECONDS = 200e-6


@dataclass(kw_only=True)
class _LaunchedStep:
    step: Step
    layout: StepLayout
    logits: torch.Tensor | None  # None in a step with no tokens, and once the draw has them.
    expert_spans: dict[int, TokenSpan]
    experts: torch.Tensor | None  # If a row has asked. They reach the host before `done`.
    started: DeviceEvent
    forward_done: DeviceEvent
    done: DeviceEvent
    draw: StagedSample | None = None
    scores: dict[int, list[Logprobs]] = field(default_factory=dict)
    errors: dict[int, Failure] = field(default_factory=dict)
    is_idle: bool


class CudaRunner(Runner):
    """See `Runner`. The phases' seconds are by the GPU's clock.

    Shards differ in whether a step has ended when the next one comes, but must run batches of one
    size. So in either case a row that drew nothing runs a token in the next step, to no effect.
    """

    _sampler: CudaSampler
    _last: _LaunchedStep | None = None  # The step whose rows may have a `draw_index`.

    def step(self, step: Step, hidden: Tensor | None = None) -> StepResult:
        launched = self._launch_forward(step, hidden)
        self._launch_draw(launched)
        result = self._finish(launched)
        self._give_up_last_draw()  # Earlier stages of a pipeline run no token for a failed row.
        return result

    def replies(self, calls: Calls) -> Iterator[StepResult]:
        running = None
        while True:
            while running and not calls.arrives_within(_POLL_SECONDS):
                if running.done.is_done():
                    yield self._finish(running)
                    running = None
            launched = self._launch_forward(*calls.take())
            if running:
                yield self._finish(running)
            self._launch_draw(launched)
            running = launched
            if launched.step.drafts:  # Only the host can tell how many tokens these rows gain.
                yield self._finish(running)
                running = None

    def _launch_forward(self, step: Step, hidden: Tensor | None = None) -> _LaunchedStep:
        self._begin(step)
        layout, flat = self._apply_changes(step)
        if self._last and self._last.draw and (flat.token_ids < 0).any():
            flat = flat._replace(drawn=self._last.draw.token_ids)
        device = current_device()
        started = DeviceEvent(device)
        logits = self._backend.execute(flat, hidden) if len(flat.token_ids) else None
        experts = None
        if expert_spans := self._expert_spans(step, flat):
            experts = self._backend.routed_experts(len(flat.token_ids))
            experts = experts.to("cpu", non_blocking=True, copy=True)
        forward_done = DeviceEvent(device)
        return _LaunchedStep(
            step=step,
            layout=layout,
            logits=logits,
            expert_spans=expert_spans,
            experts=experts,
            started=started,
            forward_done=forward_done,
            done=forward_done,
            is_idle=logits is None,
        )

    def _launch_draw(self, launched: _LaunchedStep) -> None:
        """The step before it has to be finished."""
        void_rows = self._give_up_last_draw()
        self._last = launched
        if launched.logits is None:
            return
        layout = launched.layout
        logits, to_score = launched.logits.tensor_split(
            [len(launched.logits) - len(layout.scored_tokens)]
        )
        launched.logits = None
        if void_rows:
            layout.sampled_rows, logits = _without(void_rows, layout.sampled_rows, logits)
        snapshot = self._snapshot(launched.step, layout.sampled_rows)
        self._await_masks(snapshot, launched.forward_done)
        launched.scores = self._score(to_score, layout.scored_tokens, launched.errors)
        if not len(snapshot):
            launched.done = DeviceEvent(logits.device)
            return

        launched.draw = self._sampler.stage(logits, snapshot)
        launched.draw.launch()
        launched.done = launched.draw.start_download()
        index = 0
        for sampled in layout.sampled_rows:
            sampled.state.draw_index = index
            index += 1 + len(sampled.drafts)

    def _await_masks(self, snapshot: Snapshot, forward_done: DeviceEvent) -> None:
        """The grammars have all of the forward pass for their masks, and then a short while."""
        if masks := self._start_masks(snapshot):
            while not (masks.done() or forward_done.is_done()):
                wait([masks], _MASK_POLL_SECONDS)
            self._masks.end_forward()
            masks.result()

    def _finish(self, launched: _LaunchedStep) -> StepResult:
        if launched.is_idle:
            return self._idle_result(launched.step)
        drawn = None
        if launched.draw:
            drawn = launched.draw.result()
        else:
            launched.done.wait()
        seconds = {
            "exchange": 0.0,  # Gathers are kernels among the others.
            "forward": launched.forward_done.seconds_since(launched.started),
            "sample": launched.done.seconds_since(launched.forward_done),
        }
        spans = launched.expert_spans
        return self._result(
            launched.step,
            launched.layout.sampled_rows,
            drawn=drawn,
            scores=launched.scores,
            errors=launched.errors,
            routed_experts=share_out(launched.experts, spans) if spans else {},
            seconds=seconds,
        )

    def _give_up_last_draw(self) -> set[int]:
        """Returns the rows that have run a token which the last step did not draw after all."""
        if not (self._last and self._last.errors):
            return set()
        return {
            sampled.row
            for sampled in self._last.layout.sampled_rows
            if sampled.state.draw_index is not None and sampled.state.give_up_draw()
        }


def _without(
    rows: set[int], sampled_rows: list[SampledRow], logits: torch.Tensor
) -> tuple[list[SampledRow], torch.Tensor]:
    """The other rows, and their logits."""
    owners = [sampled.row for sampled in sampled_rows for _ in range(1 + len(sampled.drafts))]
    kept = np.flatnonzero([owner not in rows for owner in owners])
    others = [sampled for sampled in sampled_rows if sampled.row not in rows]
    return others, logits[uploaded(kept, torch.int64, logits.device)]
