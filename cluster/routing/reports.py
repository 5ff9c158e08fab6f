"""Take a driver's report in: give its tokens to their choices, and time and count them."""

import time
from collections import Counter

from samplepool.cluster.messages import Progress, Report
from samplepool.cluster.metrics import Metrics
from samplepool.cluster.requests.state import Choice
from samplepool.cluster.routing.channel import ReplicaChannel
from samplepool.cluster.routing.wanted_state import WantedState


class ReportReader:
    """The engine calls it with its lock held."""

    def __init__(self, metrics: Metrics, wanted: WantedState) -> None:
        self._metrics = metrics
        self._wanted = wanted
        # How often each gap between two tokens was seen. Most rows of a step have the same one.
        self._token_gaps = Counter[float]()

    def accept(self, channel: ReplicaChannel, report: Report) -> list[tuple[Choice, Progress]]:
        """Give each choice its tokens, and count them. Returns what callers have to be told."""
        self._observe_starts(channel, report)
        now = time.perf_counter()
        total = 0
        to_deliver = []
        provenances = self._wanted.provenances_under(report.ran_under)
        for progress in report.progress:
            choice = channel.assigned.get(progress.row)
            if choice is None or choice.epoch != report.epoch:
                continue
            weights = provenances[choice.request.params.lora]
            if choice.made_by is not weights:
                choice.note_weights(weights, provenances is self._wanted.served.provenances)
            count = choice.accept(report.epoch, progress)
            if count:
                total += count
                self._observe_token_times(choice, count, now)
            if choice.finish_reason or progress.error or (count and choice.request.streaming):
                to_deliver.append((choice, progress))
        for row, experts in report.routed_experts.items():
            choice = channel.assigned.get(row)
            if choice and choice.epoch == report.epoch:
                choice.accept_experts(experts)
        self._metrics.generation_tokens.inc(total)
        self._metrics.inter_token.observe_all(self._token_gaps)
        self._token_gaps.clear()
        return to_deliver

    def _observe_starts(self, channel: ReplicaChannel, report: Report) -> None:
        """Only a request's first start counts. A later one would find its own blocks cached."""
        for row, start in report.started.items():
            choice = channel.assigned.get(row)
            if choice and choice.request.queue_time is None:
                request = choice.request
                request.queue_time = choice.sent_at - request.arrived + start.waited
                request.num_cached_tokens = start.cached_tokens
                self._metrics.queue_time.observe(request.queue_time)

    def _observe_token_times(self, choice: Choice, count: int, now: float) -> None:
        request = choice.request
        if choice.first_token_at:
            self._token_gaps[now - choice.last_token_at] += 1
            if choice.finish_reason and not request.given:
                elapsed = now - choice.first_token_at
                self._metrics.per_token.observe(elapsed / (len(choice.token_ids) - 1))
        else:
            choice.first_token_at = now
            if request.first_token_at is None:
                request.first_token_at = now
                self._metrics.ttft.observe(now - request.arrived)
                self._metrics.prompt_tokens.inc(len(request.prompt_token_ids))
        choice.last_token_at = now
