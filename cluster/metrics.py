"""A pool's Prometheus metrics, under vLLM's names where it has them."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, start_http_server

from samplepool.cluster.messages import Load
from samplepool.sampling.errors import InvalidParameterError

# From 1 ms to 40 minutes.
_BUCKETS = [step * 10**power / 1000 for power in range(6) for step in (1, 1.5, 2.5, 4, 6)]
_BUCKETS += [1000, 1500, 2400]


class Metrics:
    """Each pool has a registry of its own, so that pools in one process do not collide."""

    def __init__(self, model_name: str, pool: str) -> None:
        self.registry = CollectorRegistry()
        self.port: int | None = None
        self._labels = {"model_name": model_name, "pool": pool}
        replica = {"replica": "0", "device": "cpu"}

        self.prompt_tokens = self._one(Counter, "prompt_tokens", "Prompt tokens processed.")
        self.generation_tokens = self._one(Counter, "generation_tokens", "Tokens generated.")
        self.healthy = self._one(Gauge, "healthy_replicas", "Replicas that can serve.")
        self.ttft = self._one(Histogram, "time_to_first_token_seconds", "Arrival to first token.")
        self.inter_token = self._one(Histogram, "inter_token_latency_seconds", "Token to token.")
        self.per_token = self._one(
            Histogram, "request_time_per_output_token_seconds", "A choice's mean time a token."
        )
        self.queue_time = self._one(Histogram, "request_queue_time_seconds", "Arrival to prefill.")
        self.latency = self._one(Histogram, "e2e_request_latency_seconds", "Arrival to the end.")
        self._waiting = self._one(Gauge, "num_requests_waiting", "Choices that are queued.")
        self._running = self._one(Gauge, "num_requests_running", "Choices in the batch.", replica)
        self._cache = self._one(Gauge, "kv_cache_usage_perc", "KV blocks held, 0 to 1.", replica)
        self._totals = {
            "preemptions": self._one(Counter, "num_preemptions", "Choices preempted.", replica),
            "prefix_queries": self._one(Counter, "prefix_cache_queries", "Tokens sought.", replica),
            "prefix_hits": self._one(Counter, "prefix_cache_hits", "Tokens found.", replica),
            "drafted": self._one(Counter, "spec_decode_num_draft_tokens", "Drafts run.", replica),
            "accepted": self._one(Counter, "spec_decode_num_accepted_tokens", "Kept.", replica),
        }
        self._last_load = Load()
        self._success = self._many(Counter, "request_success", "Choices ended.", "finished_reason")
        self._failed = self._many(Counter, "request_failures", "Requests that failed.", "reason")
        self._step = self._many(Histogram, "step_time_seconds", "A step's time.", "phase")
        for reason in ("stop", "length", "abort"):
            self._success.labels(*self._labels.values(), reason)

    def serve(self, host: str, port: int, cleanup: ExitStack) -> None:
        try:
            server, _ = start_http_server(port, host, self.registry)
        except OSError as error:
            problem = f"cannot listen on {host}:{port}: {error.strerror}"
            raise InvalidParameterError("metrics_port", problem) from None
        cleanup.callback(server.server_close)
        cleanup.callback(server.shutdown)
        self.port = server.server_port

    def count_success(self, finish_reason: str) -> None:
        self._success.labels(*self._labels.values(), finish_reason).inc()

    def count_failure(self, code: str) -> None:
        self._failed.labels(*self._labels.values(), code).inc()

    def observe_step(self, seconds: Mapping[str, float]) -> None:
        for phase, duration in seconds.items():
            self._step.labels(*self._labels.values(), phase).observe(duration)

    def observe_load(self, load: Load, backlog: int) -> None:
        self._running.set(load.running)
        self._waiting.set(load.waiting + backlog)
        self._cache.set(load.blocks_in_use / load.blocks)
        for name, counter in self._totals.items():
            counter.inc(getattr(load, name) - getattr(self._last_load, name))
        self._last_load = load

    def _one(
        self, kind: Any, name: str, meaning: str, more: Mapping[str, str] | None = None
    ) -> Any:
        more = more or {}
        return self._many(kind, name, meaning, *more).labels(**self._labels, **more)

    def _many(self, kind: Any, name: str, meaning: str, *labels: str) -> Any:
        options = {"buckets": _BUCKETS} if kind is Histogram else {}
        names = [*self._labels, *labels]
        return kind(f"samplepool:{name}", meaning, names, registry=self.registry, **options)
