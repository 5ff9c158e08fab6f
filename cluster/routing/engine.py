"""Where callers' threads meet the replicas' threads, under one lock.

Callers submit requests. Each replica's thread comes for commands, and brings back reports.
"""

import threading
import time
from collections.abc import Iterable, Mapping, Sequence

from samplepool.cluster.errors import PoolBusyError, PoolError
from samplepool.cluster.messages import Command, Report
from samplepool.cluster.metrics import Metrics
from samplepool.cluster.model.served import InFlight, Served
from samplepool.cluster.outputs import RequestError
from samplepool.cluster.requests.remote import RemoteChoice, RemoteRequest, Resumption
from samplepool.cluster.requests.state import Choice, RequestState
from samplepool.cluster.routing.channel import ReplicaChannel
from samplepool.cluster.routing.demand import Demand
from samplepool.cluster.routing.dispatcher import Affects, Dispatcher, DispatchPolicy, LostWork
from samplepool.cluster.routing.groups import Group
from samplepool.cluster.routing.request_table import RequestTable, StepNews, name_call
from samplepool.cluster.routing.tenant_calls import TenantCalls
from samplepool.cluster.routing.wanted_state import WantedState
from samplepool.cluster.tally import TokenTally
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.transport.links import LinkAddress

CLOSED = RequestError("pool_closed", "the pool is closed", retryable=False)
_IDLE_SECONDS = 1.0  # How often an idle replica is checked on.


class Engine:
    def __init__(self, metrics: Metrics, policy: DispatchPolicy, weights_digest: str) -> None:
        self.failure: RequestError | None = None  # Once it is set, the engine takes no more work.
        self._metrics = metrics
        self._lock = threading.Condition()
        self._dispatcher = Dispatcher(policy)
        self._wanted = WantedState(weights_digest)
        self._requests = RequestTable(on_end=self._let_go)
        self._tenants = TenantCalls()
        self._lost_kinds = frozenset[str]()
        metrics.waiting.set_function(lambda: self.waiting)
        metrics.oldest_age.set_function(self._oldest_age)

    # For callers. `client.PoolClient` describes these.

    @property
    def waiting(self) -> int:
        """How many choices are not running, in the pool's queue and in the drivers'."""
        with self._lock:
            self._requests.end_abandoned()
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
        name_call(requests)
        with self._lock:
            self.raise_if_failed()
            self._requests.end_abandoned()
            if requests and requests[0].tenant:
                self._metrics.show_tenant(requests[0].tenant.name)
            if not wait and (refusal := self._tenants.refusal(requests)):
                self._metrics.count_refusal("tenant_limit")
                raise refusal
            try:
                self._dispatcher.enqueue(requests, wait)
            except PoolBusyError:
                self._metrics.count_refusal("queue_full")
                raise
            for request in requests:
                self._requests.add(request)
                self._tenants.add(request)
            self._bind_to_weights(requests)
            self._fail_those_without_replica([one for one in requests if one.unfinished])
            self._lock.notify_all()

    def abort(self, request_id: str) -> bool:
        with self._lock:
            requests = self._requests.named(request_id)
            for request in requests:
                self._requests.end(request, "abort")
            return bool(requests)

    def abandon(self, requests: Iterable[RequestState]) -> None:
        self._requests.abandon(requests)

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
                running = list(filter(affects, self._requests.unfinished()))
            with self._metrics.weights.timing("drain"):
                self._settle(running, affects, in_flight)
            if served.weights.digest != self.served.weights.digest:
                self._dispatcher.forget_prefixes()
            self._wanted.serve(served)
            for channel in self._dispatcher.channels:
                channel.commands.append(self._wanted.stamp(channel.replica, channel.group.kind))
            self._bind_to_weights(self._requests.unfinished())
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

    # For front ends in other processes, which get the tokens and so know when a choice ends.

    def accept_ends(
        self, request: RemoteRequest, reasons: Mapping[int, str], error: RequestError | None
    ) -> None:
        """`reasons` are by the index of each choice that has finished."""
        with self._lock:
            if not request.unfinished:  # The pool has ended it meanwhile.
                return
            ended: list[Choice] = [request.by_index[index] for index in reasons]
            for choice in ended:
                choice.finish(reasons[choice.index])
            request.error = error
            self._requests.deliver(request, ended)

    def accept_history(self, choice: RemoteChoice, resumption: Resumption) -> None:
        with self._lock:
            choice.resume_from(resumption)
            self._dispatcher.resume(choice)
            self._lock.notify_all()

    def accept_tally(self, tally: TokenTally) -> None:
        with self._lock:
            self._metrics.add(tally)

    # For the replicas' manager and supervisors.

    def open_channel(
        self, replica: int, group: Group, cache_tokens: int, timings: Iterable[tuple[int, float]]
    ) -> ReplicaChannel:
        """A replica is ready. `timings` has the tokens and seconds of its trial steps."""
        with self._lock:
            for tokens, seconds in timings:
                group.step_times.observe(tokens, seconds)
            control = self._wanted.control
            channel = self._dispatcher.open_channel(replica, group, cache_tokens, control)
            channel.commands.append(self._wanted.stamp(replica, group.kind))
            return channel

    def demand(self) -> Demand:
        with self._lock:
            now = time.perf_counter()
            arrivals = [one.arrived for one in self._requests.unfinished() if one.unstarted]
            loads = [channel.load for channel in self._dispatcher.channels]
            return Demand(
                running=sum(load.running for load in loads),
                waiting=self.waiting,
                longest_wait=now - min(arrivals, default=now),
                caches=sum(load.cache_usage for load in loads),
            )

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
                self._requests.end_abandoned()
                if not self._wanted.control.is_idle and self._dispatcher.assign():
                    self._lock.notify_all()
                if busy or channel.commands or not self._lock.wait(deadline - time.monotonic()):
                    commands = channel.commands
                    channel.commands = []
                    return commands
            return None

    def accept_report(self, channel: ReplicaChannel, report: Report) -> None:
        with self._lock:
            if report.tokens and report.seconds:
                channel.group.step_times.observe(report.tokens, sum(report.seconds.values()))
            self._requests.note_starts(channel.assigned, report.started, channel.replica)
            provenances = self._wanted.provenances_under(report.ran_under)
            news = StepNews(
                epoch=report.epoch,
                progress=report.progress,
                routed_experts=report.routed_experts,
                provenances=provenances,
                is_current=provenances is self.served.provenances,
            )
            channel.load = report.load
            self._requests.accept(channel.assigned, news)
            self._metrics.add(self._requests.take_tally())
            for owner in report.unreachable:
                self._fail_those_of(owner, channel)
            self._dispatcher.accept_report(channel, report)
            if report.given_back:
                self._metrics.rebalanced.inc(len(report.given_back))
                self._lock.notify_all()
            if report.acknowledged > channel.acknowledged:
                channel.acknowledged = report.acknowledged
                self._lock.notify_all()

    def drain(self, channel: ReplicaChannel, is_urgent: bool = False) -> None:
        """It gets no new requests. If it `is_urgent`, those that it has move elsewhere."""
        with self._lock:
            channel.draining = True
            if is_urgent:
                self._metrics.migrations.inc(channel.rows)
                self._dispatcher.evacuate(channel)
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
                    self._requests.fail(choice.request, error)

    def set_lost_kinds(self, kinds: frozenset[str]) -> None:
        """These have no replica, running or on its way. Requests that need one of them fail."""
        with self._lock:
            if kinds != self._lost_kinds:
                self._lost_kinds = kinds
                self._fail_those_without_replica(self._requests.unfinished())

    def shut_down(self, failure: RequestError) -> None:
        with self._lock:
            if self.failure:
                return
            self.failure = failure
            for request in self._requests.unfinished():
                self._requests.end(request, "error", failure)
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
        self._requests.end_abandoned()
        return [
            request
            for request in self._requests.unfinished()
            if request.has_begun and affects(request)
        ]

    def _settle(self, running: list[RequestState], affects: Affects, in_flight: InFlight) -> None:
        """End the running requests, or wait for their ends while others like them are held back."""
        self.raise_if_failed()
        if in_flight == "abort":
            for request in running:
                self._requests.end(request, "abort")
        if in_flight != "finish" or not running:
            return
        try:
            self._dispatcher.hold(running, affects)
            for request in running:
                while request.unfinished:
                    self._refuse_to_wait_while_idle()  # Another caller may pause at any time.
                    self._lock.wait(_IDLE_SECONDS)
                    self._requests.end_abandoned()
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
            self._requests.fail(request, RequestError("no_weights", message, retryable=False))

    def _has_drained(self, channel: ReplicaChannel) -> bool:
        if channel.assigned or not channel.draining:
            return False
        return not self._dispatcher.is_still_needed(channel)

    def _oldest_age(self) -> float:
        with self._lock:
            self._requests.end_abandoned()
            now = time.perf_counter()
            unstarted = [
                request for request in self._requests.unfinished() if request.queue_time is None
            ]
            return now - min((request.arrived for request in unstarted), default=now)

    def _fail_those_of(self, owner: LinkAddress, channel: ReplicaChannel) -> None:
        where = f"its front end at {owner.host}:{owner.port}"
        message = f"replica {channel.replica} could not send its tokens to {where}"
        for request in {choice.request for choice in channel.assigned.values()}:
            if isinstance(request, RemoteRequest) and request.owner.address == owner:
                self._requests.fail(request, RequestError("unreachable", message, retryable=True))

    def _fail_those_without_replica(self, requests: Sequence[RequestState]) -> None:
        if not self._lost_kinds:
            return
        for request in requests:
            if request.kinds and request.kinds <= self._lost_kinds:
                kinds = " or ".join(sorted(request.kinds))
                message = f"the pool has no replica left that is {kinds}"
                self._requests.fail(request, RequestError("no_replica", message, retryable=True))

    def _let_go(self, request: RequestState, ended: list[Choice]) -> None:
        # The counters come first, so that whoever has a result finds it counted.
        self._metrics.add(self._requests.take_tally())
        for choice in ended:
            self._dispatcher.remove(choice)
            if choice.finish_reason and choice.finish_reason != "error":
                self._metrics.count_success(choice.finish_reason)
        if request.finished_at is None:
            return
        self._tenants.remove(request)
        self._metrics.latency.observe(request.finished_at - request.arrived)
        if request.error:
            self._metrics.count_failure(request.error.code)
        if self._dispatcher.is_holding:  # Someone waits for the running requests to end.
            self._lock.notify_all()
