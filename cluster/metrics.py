"""A pool's Prometheus metrics, under vLLM's names where it has them."""

import bisect
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import accumulate, product
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, start_http_server
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from samplepool.cluster.messages import Load
from samplepool.cluster.recent import RecentActivity
from samplepool.cluster.tally import TokenTally
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.results import Failure

# From 1 ms to 40 minutes.
_BUCKETS = [step * 10**power / 1000 for power in range(6) for step in (1, 1.5, 2.5, 4, 6)]
_BUCKETS += [1000, 1500, 2400]
# Prometheus interpolates within a bucket. From 10 ms to 100 s, these rise by at most a sixth.
_FINE_STEPS = (115, 130, 170, 190, 210, 230, 280, 320, 360, 450, 500, 550, 680, 760, 870)
_FINE_BUCKETS = sorted(
    {*_BUCKETS, *(step * 10**power / 10_000 for power in range(4) for step in _FINE_STEPS)}
)
_PHASES = ("schedule", "draft", "forward", "sample", "exchange")
_REFUSALS = (
    "queue_full",
    "invalid_request",
    "unauthorized",
    "too_large",
    "draining",
    "tenant_limit",
)
_FAILURES = (
    "worker_died",
    "pool_closed",
    "no_replica",
    "no_weights",
    "too_large",
    "unreachable",
    Failure.code,
    *(kind.code for kind in Failure.__subclasses__()),
)
# The fields of `Load` that only grow.
_TOTALS = ("preemptions", "prefix_queries", "prefix_hits", "drafted", "accepted", "compilations")
_BY_REPLICA = {
    "running": (Gauge, "num_requests_running", "Choices in the batch."),
    "cache": (Gauge, "kv_cache_usage_perc", "KV blocks held, 0 to 1."),
    "preemptions": (Counter, "num_preemptions", "Choices preempted."),
    "prefix_queries": (Counter, "prefix_cache_queries", "Tokens sought."),
    "prefix_hits": (Counter, "prefix_cache_hits", "Tokens found."),
    "drafted": (Counter, "spec_decode_num_draft_tokens", "Drafts run."),
    "accepted": (Counter, "spec_decode_num_accepted_tokens", "Drafts kept."),
    "compilations": (Counter, "compilations_after_warmup", "Kernels compiled while serving."),
    "restarts": (Counter, "replica_restarts", "Times that the replica was lost."),
}


class Metrics:
    """Each pool has a registry of its own, so that pools in one process do not collide."""

    def __init__(self, model_name: str, pool: str) -> None:
        self.registry = CollectorRegistry()
        self.port: int | None = None
        self.recent = RecentActivity()
        self._labels = {"model_name": model_name, "pool": pool}

        self.prompt_tokens = self._series(Counter, "prompt_tokens", "Prompt tokens processed.")
        self.generation_tokens = self._series(Counter, "generation_tokens", "Tokens generated.")
        self.healthy = self._series(Gauge, "healthy_replicas", "Replicas that can serve.")
        self.wanted = self._series(Gauge, "wanted_replicas", "Replicas that should be running.")
        self.most = self._series(Gauge, "max_replicas", "The most that autoscaling may have, or 0.")
        self.front_ends = self._series(Gauge, "connected_front_ends", "Those in other processes.")
        self.lost_front_ends = self._series(
            Counter, "lost_front_ends", "Those that died or fell silent."
        )
        self.ttft = self._series(
            Histogram, "time_to_first_token_seconds", "Arrival to first token."
        )
        self.inter_token = BulkHistogram(
            "inter_token_latency_seconds", "Token to token.", self._labels
        )
        self.registry.register(self.inter_token)
        self.per_token = self._series(
            Histogram, "request_time_per_output_token_seconds", "A choice's mean time a token."
        )
        self.queue_time = self._series(
            Histogram, "request_queue_time_seconds", "Arrival to prefill."
        )
        self.latency = self._series(Histogram, "e2e_request_latency_seconds", "Arrival to the end.")
        self.waiting = self._series(Gauge, "num_requests_waiting", "Choices that are queued.")
        self.oldest_age = self._series(
            Gauge, "oldest_waiting_request_age_seconds", "Of those that have yet to start."
        )
        self.migrations = self._series(Counter, "migrated_requests", "Choices that lost a replica.")
        self.rebalanced = self._series(
            Counter, "rebalanced_requests", "Waiting choices that moved to an idle replica."
        )
        self._by_replica = {
            key: self._family(kind, name, meaning, "replica", "device")
            for key, (kind, name, meaning) in _BY_REPLICA.items()
        }
        self._refused = self._family(Counter, "request_refusals", "Requests turned away.", "reason")
        self._success = self._family(
            Counter, "request_success", "Choices ended.", "finished_reason"
        )
        self._failed = self._family(Counter, "request_failures", "Requests that failed.", "reason")
        self._scalings = self._family(
            Counter, "autoscaling_events", "Changes that autoscaling made.", "direction"
        )
        self._by_tenant = [
            self._family(
                Counter, f"tenant_{name}", "Of a tenant's requests that have ended.", "tenant"
            )
            for name in ("requests", "prompt_tokens", "cached_tokens", "generation_tokens")
        ]
        self._job = self._family(Gauge, "job_requests", "A job's progress.", "state")
        self._step = self._family(Histogram, "step_time_seconds", "A step's time.", "phase")
        # A series that first appears at 1 shows Prometheus no increase.
        for counter, reasons in {
            self._success: ("stop", "length", "repetition", "abort"),
            self._refused: _REFUSALS,
            self._failed: _FAILURES,
            self._scalings: ("up", "down"),
        }.items():
            for reason in reasons:
                self._labelled(counter, reason)
        self.weights = WeightMetrics(self._family, self._labelled)
        self._phases = {phase: self._labelled(self._step, phase) for phase in _PHASES}

    def serve(self, host: str, port: int, cleanup: ExitStack) -> None:
        try:
            server, _ = start_http_server(port, host, self.registry)
        except OSError as error:
            problem = f"cannot listen on {host}:{port}: {error.strerror}"
            raise InvalidParameterError("metrics_port", problem) from None
        cleanup.callback(server.server_close)
        cleanup.callback(server.shutdown)
        self.port = server.server_port

    def render(self, accept: str) -> tuple[bytes, str]:
        """The page and its content type, in the format that an HTTP Accept header asks for."""
        encode, content_type = choose_encoder(accept)
        return encode(self.registry), content_type

    def add(self, tally: TokenTally) -> None:
        """One thread at a time may call it."""
        for tenant, *tokens in tally.usages:
            for family, count in zip(self._by_tenant, (1, *tokens), strict=True):
                self._labelled(family, tenant).inc(count)
        for seconds in tally.queue_times:
            self.queue_time.observe(seconds)
        if not (tally.generated or tally.prompt_tokens):
            return
        self.recent.add(tally.generated, tally.times_to_first_token)
        self.generation_tokens.inc(tally.generated)
        self.prompt_tokens.inc(tally.prompt_tokens)
        self.inter_token.observe_all(tally.token_gaps)
        for seconds in tally.times_to_first_token:
            self.ttft.observe(seconds)
        for seconds in tally.times_per_token:
            self.per_token.observe(seconds)

    def show_tenant(self, name: str) -> None:
        """Before it has any usage, so that Prometheus sees the first as an increase."""
        for family in self._by_tenant:
            self._labelled(family, name)

    def count_success(self, finish_reason: str) -> None:
        self._labelled(self._success, finish_reason).inc()

    def count_failure(self, code: str) -> None:
        self._labelled(self._failed, code).inc()

    def count_refusal(self, reason: str) -> None:
        self._labelled(self._refused, reason).inc()

    def count_scaling(self, direction: str) -> None:
        self._labelled(self._scalings, direction).inc()

    def observe_job(self, expected: int, done: int, failed: int) -> None:
        """`done` includes `failed` and what earlier runs did."""
        for state, count in {"expected": expected, "done": done, "failed": failed}.items():
            self._labelled(self._job, state).set(count)

    def observe_step(self, seconds: Mapping[str, float]) -> None:
        for phase, duration in seconds.items():
            self._phases[phase].observe(duration)

    def of_replica(self, number: int, device: str) -> "ReplicaMetrics":
        series = {
            key: self._labelled(family, str(number), device)
            for key, family in self._by_replica.items()
        }
        return ReplicaMetrics(self, series)

    def _labelled(self, family: Any, *values: str) -> Any:
        return family.labels(*self._labels.values(), *values)

    def _series(self, kind: Any, name: str, meaning: str) -> Any:
        """A metric that has only the pool's own labels."""
        return self._family(kind, name, meaning).labels(**self._labels)

    def _family(self, kind: Any, name: str, meaning: str, *labels: str) -> Any:
        """A metric with further `labels`. `_labelled` picks one of its series."""
        buckets = _FINE_BUCKETS if name == "time_to_first_token_seconds" else _BUCKETS
        options = {"buckets": buckets} if kind is Histogram else {}
        names = [*self._labels, *labels]
        return kind(f"samplepool:{name}", meaning, names, registry=self.registry, **options)


class ReplicaMetrics:
    """A driver counts from 0 in each life, and these counters go on across its lives."""

    def __init__(self, pool: Metrics, series: Mapping[str, Any]) -> None:
        self.restarts = series["restarts"]
        self._pool = pool
        self._series = series
        self._last = Load()

    def observe(self, seconds: Mapping[str, float], load: Load) -> None:
        self._pool.observe_step(seconds)
        self._series["running"].set(load.running)
        self._series["cache"].set(load.cache_usage)
        for name in _TOTALS:
            if rise := getattr(load, name) - getattr(self._last, name):
                self._series[name].inc(rise)
        self._last = load

    def reset(self) -> None:
        """Its driver has gone, and the next one counts from 0."""
        self._last = Load()
        self.observe({}, self._last)


class WeightMetrics:
    """It takes `Metrics._family` and `Metrics._labelled`."""

    def __init__(self, family: Callable[..., Any], labelled: Callable[..., Any]) -> None:
        self._labelled = labelled
        self._info = family(Gauge, "weight_info", "1, for the version that is served.", "version")
        self._updates = family(Counter, "weight_updates", "Updates that ended.", "kind", "result")
        self._seconds = family(Histogram, "weight_update_seconds", "An update's time.", "phase")
        self._adapters = labelled(family(Gauge, "loaded_loras", "Adapters that are loaded."))
        self.sleep_level = labelled(family(Gauge, "sleep_level", "0 while the pool is awake."))
        for labels in product(("weights", "adapter"), ("done", "failed")):
            labelled(self._updates, *labels)
        for phase in ("read", "stage", "drain", "switch"):
            labelled(self._seconds, phase)
        self.show(None, 0)

    def show(self, version: str | None, adapters: int) -> None:
        self._info.clear()
        self._labelled(self._info, version or "").set(1)
        self._adapters.set(adapters)

    @contextmanager
    def counting(self, kind: str) -> Iterator[None]:
        result = "failed"
        try:
            yield
            result = "done"
        finally:
            self._labelled(self._updates, kind, result).inc()

    def timing(self, phase: str) -> AbstractContextManager[object]:
        timer: AbstractContextManager[object] = self._labelled(self._seconds, phase).time()
        return timer


class BulkHistogram(Collector):
    """Takes a value with its count. The library's own takes microseconds for every single token."""

    def __init__(self, name: str, meaning: str, labels: Mapping[str, str]) -> None:
        self._name = f"samplepool:{name}"
        self._meaning = meaning
        self._labels = labels
        self._counts = [0] * (len(_BUCKETS) + 1)
        self._sum = 0.0
        self._created = time.time()

    def observe_all(self, counts: Mapping[float, int]) -> None:
        for value, count in counts.items():
            self._counts[bisect.bisect_left(_BUCKETS, value)] += count
            self._sum += value * count

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(self._name, self._meaning, labels=list(self._labels))
        bounds = map(floatToGoString, [*_BUCKETS, math.inf])
        buckets = list(zip(bounds, accumulate(self._counts), strict=True))
        family.add_metric(list(self._labels.values()), buckets, self._sum)
        family.add_sample(f"{self._name}_created", dict(self._labels), self._created)
        yield family
