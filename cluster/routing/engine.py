"""The pool's front end, where callers' threads meet the replicas' threads under one lock.

Callers submit requests. Each replica's thread comes for commands, and brings back reports.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence

from samplepool.cluster.errors import PoolBusyError, PoolError
from samplepool.cluster.limits import MAX_HELD_VALUES
from samplepool.cluster.messages import Command, Progress, Report
from samplepool.cluster.metrics import Metrics
from samplepool.cluster.model.served import InFlight, Served
from samplepool.cluster.outputs import RequestError
from samplepool.cluster.requests.details import count_values
from samplepool.cluster.requests.state import Choice, RequestState
from samplepool.cluster.routing.channel import ReplicaChannel
from samplepool.cluster.routing.dispatcher import Affects, Dispatcher, DispatchPolicy, LostWork
from samplepool.cluster.routing.groups import Group
from samplepool.cluster.routing.reports import ReportReader
from samplepool.cluster.routing.wanted_state import WantedState
from samplepool.sampling.errors import InvalidParameterError

logger = logging.getLogger("samplepool")

CLOSED = RequestError("pool_closed", "the pool is closed", retryable=False)
_IDLE_SECONDS = 1.0  # How often an idle replica is checked on.


class Engine:
    def __init__(self, metrics: Metrics, policy: DispatchPolicy, weights_digest: str) -> None:
        self.failure: RequestError | None = None  # Once it is set, the engine takes no more work.
        self._metrics = metrics
        self._lock = threading.Condition()
        self._dispatcher = Dispatcher(policy)
        self._wanted = WantedState(weights_digest)
        self._requests: dict[str, list[RequestState]] = {}  # The unfinished ones, by their id.
        self._abandoned: deque[RequestState] = deque()
        self._lost_kinds = frozenset[str]()
        self._reports = ReportReader(metrics, self._wanted)
        metrics.waiting.set_function(lambda: self.waiting)
        metrics.oldest_age.set_function(self._oldest_age)

    # For callers. `client.PoolClient` describes these.

    @property
    def waiting(self) -> int:
        """How many choices are not running, in the pool's queue and in the drivers'."""
        with self._lock:
            self._end_abandoned()
            in_drivers = sum(channel.load.waiting for channel in self._dispatcher.channels)
            return self._dispatcher.queued + in_drivers

    @property
    def paused(self) -> bool:
        return self._wanted.control.paused

    @property
    def sleep_level(self) -> int:
        return self._wanted.control.sleep_level

    @property
    def served(self) -> Served:
        return self._wanted.served

    def submit(self, requests: Sequence[RequestState], wait: bool = True) -> None:
        with self._lock:
            self.raise_if_failed()
            self._end_abandoned()
            try:
                self._dispatcher.enqueue(requests, wait)
            except PoolBusyError:
                self._metrics.count_refusal("queue_full")
                raise
            for request in requests:
                self._requests.setdefault(request.request_id, []).append(request)
            self._bind_to_weights(requests)
            self._fail_those_without_replica([one for one in requests if one.unfinished])
            self._lock.notify_all()

    def abort(self, request_id: str) -> bool:
        with self._lock:
            requests = list(self._requests.get(request_id, ()))
            for request in requests:
                self._end(request, "abort")
            return bool(requests)

    def abandon(self, requests: Iterable[RequestState]) -> None:
        # It only takes a note, because the garbage collector may close a forgotten stream on any
        # thread, even on a replica's own in the middle of a report.
        self._abandoned.extend([request for request in requests if request.unfinished])

    def set_paused(self, paused: bool, in_flight: InFlight = "continue") -> None:
        """Like `switch`, only one thread at a time may call it with "finish"."""
        with self._lock:
            self._settle(self._running(lambda _: True), lambda _: True, in_flight)
            self._wanted.set_paused(paused)
            self._send_control()

    def set_sleep_level(self, level: int) -> None:
        with self._lock:
            self.raise_if_failed()
            self._wanted.set_sleep_level(level)
            self._dispatcher.forget_prefixes()
            self._send_control()

    def switch(self, served: Served, adapter: str | None, in_flight: InFlight) -> None:
        """Serve other weights. If only one `adapter` changes, other requests are not disturbed."""

        def affects(request: RequestState) -> bool:
            return adapter in (None, request.params.lora)

        with self._lock:
            self._await_acknowledgements()  # The last call may have been interrupted.
            running = self._running(affects)
            if adapter and adapter not in served.adapters:  # Those that wait could never run later.
                running = list(filter(affects, self._unfinished()))
            with self._metrics.weights.timing("drain"):
                self._settle(running, affects, in_flight)
            if served.weights.digest != self.served.weights.digest:
                self._dispatcher.forget_prefixes()
            self._wanted.serve(served)
            self._bind_to_weights(self._unfinished())
            with self._metrics.weights.timing("switch"):
                self._send_control()

    def reset_prefix_cache(self) -> None:
        with self._lock:
            self.raise_if_failed()
            self._wanted.reset_prefix_cache()
            self._dispatcher.forget_prefixes()
            self._send_control()

    def raise_if_failed(self) -> None:
        if self.failure:
            raise PoolError(self.failure.message)

    # For the replicas' manager and supervisors.

    def open_channel(
        self, replica: int, group: Group, cache_tokens: int, timings: Iterable[tuple[int, float]]
    ) -> ReplicaChannel:
        """A replica is ready. `timings` has the tokens and seconds of its trial steps."""
        with self._lock:
            for tokens, seconds in timings:
                group.step_times.observe(tokens, seconds)
            return self._dispatcher.open_channel(replica, group, cache_tokens, self._wanted.control)

    def wait_until_awake(self, stop: threading.Event) -> None:
        """A replica must not take a device's memory while the pool has lent it to a trainer."""
        with self._lock:
            while self.sleep_level and not (self.failure or stop.is_set()):
                self._lock.wait(_IDLE_SECONDS)

    def next_commands(self, channel: ReplicaChannel, busy: bool) -> list[Command] | None:
        """What the replica's driver has to hear next, or None if it has no more to do, ever.

        Unless the driver is `busy`, this waits for a command, or until it is time to check on it.
        """
        with self._lock:
            deadline = time.monotonic() + _IDLE_SECONDS
            while not (self.failure or self._has_drained(channel)):
                self._end_abandoned()
                if not self._wanted.control.is_idle and self._dispatcher.assign():
                    self._lock.notify_all()
                if busy or channel.commands or not self._lock.wait(deadline - time.monotonic()):
                    commands = channel.commands
                    channel.commands = []
                    return commands
            return None

    def accept_report(self, channel: ReplicaChannel, report: Report) -> None:
        with self._lock:
            channel.load = report.load
            if report.tokens and report.seconds:
                channel.group.step_times.observe(report.tokens, sum(report.seconds.values()))
            # The counters come first, so that whoever has a result finds it counted.
            for choice, progress in self._reports.accept(channel, report):
                self._deliver_progress(choice, progress)
            self._fail_those_too_large(channel, report)
            self._dispatcher.clear_survived_crashes()
            if report.acknowledged > channel.acknowledged:
                channel.acknowledged = report.acknowledged
                self._lock.notify_all()

    def drain(self, channel: ReplicaChannel) -> None:
        with self._lock:
            channel.draining = True
            self._lock.notify_all()

    def close_channel(self, channel: ReplicaChannel) -> LostWork:
        """Its choices go on elsewhere. If any were left, follow this with `settle_loss`."""
        with self._lock:
            lost = self._dispatcher.close_channel(channel)
            self._metrics.migrations.inc(len(lost.interrupted))
            self._lock.notify_all()
            return lost

    def settle_loss(self, lost: LostWork, cause: str, node_lost: bool) -> None:
        """Fail the requests that are out of retries, unless the loss of a node was the cause."""
        with self._lock:
            if node_lost:
                self._dispatcher.discount_crash(lost)
                self._lock.notify_all()
                return
            message = f"its workers keep dying, and it has no retries left: {cause}"
            for choice in lost.out_of_retries:
                if not choice.finish_reason:
                    error = RequestError("worker_died", message, retryable=False)
                    self._fail(choice.request, error)

    def set_lost_kinds(self, kinds: frozenset[str]) -> None:
        """These have no replica, running or on its way. Requests that need one of them fail."""
        with self._lock:
            if kinds != self._lost_kinds:
                self._lost_kinds = kinds
                self._fail_those_without_replica(self._unfinished())

    def shut_down(self, failure: RequestError) -> None:
        with self._lock:
            if self.failure:
                return
            self.failure = failure
            for request in self._unfinished():
                self._end(request, "error", failure)
            self._lock.notify_all()

    # The rest run with the lock held.

    def _send_control(self) -> None:
        """Tell every replica the wanted state, and wait until each has it or is gone.

        A replica that starts meanwhile is given that state before its first step.
        """
        for channel in self._dispatcher.channels:
            channel.commands.append(self._wanted.control)
        self._lock.notify_all()
        self._await_acknowledgements()

    def _await_acknowledgements(self) -> None:
        number = self._wanted.control.number
        while any(channel.acknowledged < number for channel in self._dispatcher.channels):
            self.raise_if_failed()
            self._lock.wait()
        self.raise_if_failed()

    def _running(self, affects: Affects) -> list[RequestState]:
        self._end_abandoned()
        return [request for request in self._unfinished() if request.has_begun and affects(request)]

    def _settle(self, running: list[RequestState], affects: Affects, in_flight: InFlight) -> None:
        """End the running requests, or wait for their ends while others like them are held back."""
        self.raise_if_failed()
        if in_flight == "abort":
            for request in running:
                self._end(request, "abort")
        if in_flight != "finish" or not running:
            return
        try:
            self._dispatcher.hold(running, affects)
            for request in running:
                while request.unfinished:
                    self._refuse_to_wait_while_idle()  # Another caller may pause at any time.
                    self._lock.wait(_IDLE_SECONDS)
                    self._end_abandoned()
        finally:
            self._dispatcher.release()
            self._lock.notify_all()
        self.raise_if_failed()

    def _refuse_to_wait_while_idle(self) -> None:
        if self._wanted.control.is_idle:
            state, remedy = ("paused", "resume") if self.paused else ("asleep", "wake it")
            problem = f"is {state}, so its running requests cannot finish first"
            raise InvalidParameterError("pool", f"{problem}; abort them, or {remedy}")

    def _bind_to_weights(self, requests: Iterable[RequestState]) -> None:
        """Give them the current weights. Those that they asked for may have gone."""
        provenances = self.served.provenances
        for request in requests:
            weights = provenances.get(request.params.lora)
            if weights is None:
                message = f"the adapter {request.params.lora!r} has been unloaded"
            elif request.required_digest not in (None, weights.digest):
                message = "the weights that its device_kind names have been replaced"
            else:
                if not request.digests:
                    request.weights = weights
                continue
            self._fail(request, RequestError("no_weights", message, retryable=False))

    def _has_drained(self, channel: ReplicaChannel) -> bool:
        if channel.assigned or not channel.draining:
            return False
        return not self._dispatcher.is_still_needed(channel)

    def _unfinished(self) -> list[RequestState]:
        return [request for same_id in self._requests.values() for request in same_id]

    def _oldest_age(self) -> float:
        with self._lock:
            self._end_abandoned()
            now = time.perf_counter()
            unstarted = [request for request in self._unfinished() if request.queue_time is None]
            return now - min((request.arrived for request in unstarted), default=now)

    def _deliver_progress(self, choice: Choice, progress: Progress) -> None:
        request = choice.request
        # A request that only scores its prompt has no first token to count the prompt at.
        if choice.finish_reason and choice is request.choices[0] and not choice.token_ids:
            self._metrics.prompt_tokens.inc(len(request.prompt_token_ids))
        if (failure := progress.error) and not choice.finish_reason:
            logger.warning("Request %r failed: %r", request.request_id, str(failure))
            if not request.error:
                self._metrics.count_failure(failure.code)
            choice.fail(RequestError(failure.code, str(failure), retryable=False))
        self._deliver(request, [choice])

    def _fail_those_too_large(self, channel: ReplicaChannel, report: Report) -> None:
        """Admission counts on outputs ending early and masks being narrow, which they may not."""
        for progress in report.progress:
            choice = channel.assigned.get(progress.row) if progress.details else None
            if choice and not choice.request.streaming:
                choice.request.held_values += sum(map(count_values, progress.details))
                self._fail_if_too_large(choice.request)
        for row in report.routed_experts:  # Even a stream holds these until its end.
            if choice := channel.assigned.get(row):
                self._fail_if_too_large(choice.request)

    def _fail_if_too_large(self, request: RequestState) -> None:
        if request.held_values > MAX_HELD_VALUES:
            message = f"its outputs hold over {MAX_HELD_VALUES} logprobs and the like"
            self._fail(request, RequestError("too_large", message, retryable=False))

    def _fail_those_without_replica(self, requests: Sequence[RequestState]) -> None:
        if not self._lost_kinds:
            return
        for request in requests:
            if request.kinds and request.kinds <= self._lost_kinds:
                kinds = " or ".join(sorted(request.kinds))
                message = f"the pool has no replica left that is {kinds}"
                self._fail(request, RequestError("no_replica", message, retryable=True))

    def _end_abandoned(self) -> None:
        while self._abandoned:
            request = self._abandoned.popleft()
            if request in self._requests.get(request.request_id, ()):
                self._end(request, "abort")

    def _fail(self, request: RequestState, error: RequestError) -> None:
        logger.warning("Request %r failed: %r", request.request_id, error.message)
        self._end(request, "error", error)

    def _end(self, request: RequestState, reason: str, error: RequestError | None = None) -> None:
        """Cut short every choice that is still going."""
        unfinished = [choice for choice in request.choices if not choice.finish_reason]
        for choice in unfinished:
            choice.finish(reason)
        if error:
            request.error = error
            self._metrics.count_failure(error.code)
        self._deliver(request, unfinished)

    def _deliver(self, request: RequestState, changed: list[Choice]) -> None:
        """Let go of what has finished. A stream's listener hears at once, others at the end."""
        for choice in changed:
            if choice.finish_reason:
                request.unfinished -= 1
                self._dispatcher.remove(choice)
                if choice.finish_reason != "error":
                    self._metrics.count_success(choice.finish_reason)
        if not request.unfinished:
            request.finished_at = time.perf_counter()
            self._metrics.latency.observe(request.finished_at - request.arrived)
            self._requests[request.request_id].remove(request)
            if not self._requests[request.request_id]:
                del self._requests[request.request_id]
            if self._dispatcher.is_holding:  # Someone waits for the running requests to end.
                self._lock.notify_all()
        if request.streaming:
            request.listener(request.take_output(changed))
        elif not request.unfinished:
            request.listener(request.take_output(request.choices))
