"""A process's unfinished requests: give them a driver's tokens, end them, and tell their callers.

The pool's engine has one table, and so has each front end in another process.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from samplepool.cluster.limits import MAX_HELD_VALUES
from samplepool.cluster.messages import Progress, RowStart
from samplepool.cluster.model.served import Provenance
from samplepool.cluster.outputs import RequestError
from samplepool.cluster.requests.details import count_values
from samplepool.cluster.requests.remote import RemoteRequest
from samplepool.cluster.requests.state import Choice, RequestState, new_call
from samplepool.cluster.tally import TokenTally
from samplepool.workers.messages import RoutedExperts

logger = logging.getLogger("samplepool")

OnEnd = Callable[[RequestState, list[Choice]], None]


class StepNews(NamedTuple):
    """What a step has brought some rows, and the weights that it ran with."""

    epoch: int
    progress: Iterable[Progress]
    routed_experts: Mapping[int, RoutedExperts]
    provenances: Mapping[str | None, Provenance]
    is_current: bool  # Whether the pool still serves those weights.


def name_call(requests: Sequence[RequestState]) -> None:
    """Those that belong to no longer call take their turns together."""
    call = new_call()
    for request in requests:
        request.call = request.call or call


class RequestTable:
    """Its owner holds a lock around every method but `abandon`.

    `on_end` gets the choices of a request that have just finished, before its caller hears of them.
    """

    def __init__(self, on_end: OnEnd) -> None:
        self._on_end = on_end
        self._requests: dict[str, dict[RequestState, None]] = {}  # By their id, in order.
        self._abandoned: deque[RequestState] = deque()
        self._tally = TokenTally()

    def add(self, request: RequestState) -> None:
        self._requests.setdefault(request.request_id, {})[request] = None

    def named(self, request_id: str) -> list[RequestState]:
        return list(self._requests.get(request_id, ()))

    def unfinished(self) -> list[RequestState]:
        return [request for same_id in self._requests.values() for request in same_id]

    def forget(self, request: RequestState) -> None:
        del self._requests[request.request_id][request]
        if not self._requests[request.request_id]:
            del self._requests[request.request_id]

    def take_tally(self) -> TokenTally:
        tally = self._tally
        self._tally = TokenTally()
        return tally

    def abandon(self, requests: Iterable[RequestState]) -> bool:
        """Returns whether any is unfinished, and so waits for `end_abandoned`.

        It only takes a note, because the garbage collector may close a forgotten stream on any
        thread, even on one that is in the middle of a report.
        """
        unfinished = [request for request in requests if request.unfinished]
        self._abandoned.extend(unfinished)
        return bool(unfinished)

    def end_abandoned(self) -> None:
        while self._abandoned:
            request = self._abandoned.popleft()
            if request in self._requests.get(request.request_id, ()):
                self.end(request, "abort")

    def note_starts(
        self, choices: Mapping[int, Choice], started: Mapping[int, RowStart], replica: int
    ) -> None:
        """Only a request's first start counts: later ones would find its own blocks cached."""
        for row, start in started.items():
            choice = choices.get(row)
            if choice is None:
                continue
            request = choice.request
            choice.note_start(replica)
            if request.queue_time is None:
                request.queue_time = choice.sent_at - request.arrived + start.waited
                request.num_cached_tokens = start.cached_tokens
                if not isinstance(request, RemoteRequest):  # Its front end counts it.
                    self._tally.queue_times.append(request.queue_time)

    def accept(self, choices: Mapping[int, Choice], news: StepNews) -> None:
        """`choices` are by row."""
        changed = self._accept_progress(choices, news)
        for row, experts in news.routed_experts.items():
            choice = choices.get(row)
            if choice and choice.epoch == news.epoch:
                choice.accept_experts(experts)
        for choice, progress in changed:
            self._deliver_progress(choice, progress)
        # Admission counts on outputs ending early and masks being narrow, which they may not.
        grown = [choice for choice, progress in changed if progress.details]
        grown += [choices[row] for row in news.routed_experts if row in choices]
        for request in {choice.request for choice in grown}:
            if request.unfinished and request.held_values > MAX_HELD_VALUES:
                message = f"its outputs hold over {MAX_HELD_VALUES} logprobs and the like"
                self.fail(request, RequestError("too_large", message, retryable=False))

    def fail(self, request: RequestState, error: RequestError) -> None:
        logger.warning("Request %r failed: %r", request.request_id, error.message)
        self.end(request, "error", error)

    def end(self, request: RequestState, reason: str, error: RequestError | None = None) -> None:
        """Cut short every choice that is still going."""
        unfinished = [choice for choice in request.choices if not choice.finish_reason]
        for choice in unfinished:
            choice.finish(reason)
        request.error = error or request.error
        self.deliver(request, unfinished)

    def deliver(self, request: RequestState, changed: list[Choice]) -> None:
        """Let go of what has finished, and tell the caller."""
        ended = [choice for choice in changed if choice.finish_reason]
        if ended:
            request.unfinished -= len(ended)
            if not request.unfinished:
                request.finished_at = time.perf_counter()
                self.forget(request)
                if usage := request.usage():
                    self._tally.usages.append(usage)
            self._on_end(request, ended)
        request.deliver(changed)

    def _accept_progress(
        self, choices: Mapping[int, Choice], news: StepNews
    ) -> list[tuple[Choice, Progress]]:
        """Give each choice its tokens, and count them. Returns those that need more than that."""
        now = time.perf_counter()
        changed = []
        for progress in news.progress:
            choice = choices.get(progress.row)
            if choice is None or choice.epoch != news.epoch:
                continue
            request = choice.request
            weights = news.provenances[request.params.lora]
            if choice.made_by is not weights:
                choice.note_weights(weights, news.is_current)
            count = choice.accept(news.epoch, progress)
            if count:
                self._count_tokens(choice, count, now)
            if progress.details and not request.streaming:
                request.held_values += sum(map(count_values, progress.details))
            is_heard = request.streaming or progress.details
            if choice.finish_reason or progress.error or (count and is_heard):
                changed.append((choice, progress))
        return changed

    def _count_tokens(self, choice: Choice, count: int, now: float) -> None:
        request = choice.request
        tally = self._tally
        tally.generated += count
        if choice.first_token_at:
            tally.token_gaps[now - choice.last_token_at] += 1
            if choice.finish_reason and not request.given:
                elapsed = now - choice.first_token_at
                tally.times_per_token.append(elapsed / (len(choice.token_ids) - 1))
        else:
            choice.first_token_at = now
            if request.first_token_at is None:
                request.first_token_at = now
                tally.times_to_first_token.append(now - request.arrived)
                tally.prompt_tokens += len(request.prompt_token_ids)
        choice.last_token_at = now

    def _deliver_progress(self, choice: Choice, progress: Progress) -> None:
        request = choice.request
        # A request that only scores its prompt has no first token to count the prompt at.
        if choice.finish_reason and choice is request.choices[0] and not choice.token_ids:
            self._tally.prompt_tokens += len(request.prompt_token_ids)
        if (failure := progress.error) and not choice.finish_reason:
            logger.warning("Request %r failed: %r", request.request_id, str(failure))
            choice.fail(RequestError(failure.code, str(failure), retryable=False))
        self.deliver(request, [choice])
