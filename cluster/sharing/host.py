"""Offers a pool to front ends in other processes. connected_client.py is their end."""

import contextlib
import functools
import hashlib
import pickle
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from samplepool.cluster.client import PoolClient
from samplepool.cluster.errors import PoolError
from samplepool.cluster.metrics import Metrics
from samplepool.cluster.requests.admission import Admission
from samplepool.cluster.routing.engine import Engine
from samplepool.cluster.sharing.protocol import ABSENT_SECONDS, Call, CallAnswer, Welcome
from samplepool.cluster.sharing.remote_front_end import RemoteFrontEnd
from samplepool.workers.transport.links import Link, LinkListener

_CALLS_AT_ONCE = 64
# These never block, and a later call has to find them done.
_ANSWERED_IN_ORDER = ("count_refusal", "observe_job", "next_arrival", "sync", "leave")


class PoolHost:
    """Listens at `address`, on `host`, and makes on `pool` the calls that front ends send."""

    def __init__(
        self,
        *,
        pool: PoolClient,
        engine: Engine,
        admission: Admission,
        metrics: Metrics,
        max_queued: int,
        host: str,
    ) -> None:
        self.front_ends: set[RemoteFrontEnd] = set()
        self.last_lost_at = -float("inf")  # When one went without leaving, by time.monotonic().
        self._pool = pool
        self._engine = engine
        self._admission = admission
        self._metrics = metrics
        metrics.front_ends.set_function(lambda: len(self.front_ends))
        self._max_queued = max_queued
        self._identity = _identity(pool, admission)
        self._threads = ThreadPoolExecutor(_CALLS_AT_ONCE, "samplepool-host")
        self._listener = LinkListener(host, self._serve, ABSENT_SECONDS)
        self.address = self._listener.address

    def close(self) -> None:
        self._listener.close()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _serve(self, link: Link) -> None:
        link.send(Welcome(self._pool.info, self._max_queued, self._identity, self._pool.status()))
        front_end = RemoteFrontEnd(link, link.receive().address, self._engine)
        self.front_ends.add(front_end)
        try:
            while True:
                message = link.receive()
                if not isinstance(message, Call):
                    front_end.handle(message)
                elif message.method in _ANSWERED_IN_ORDER:
                    self._answer(front_end, message)
                else:
                    with contextlib.suppress(RuntimeError):  # The pool is closing.
                        self._threads.submit(self._answer, front_end, message)
        finally:
            if not front_end.has_left:
                self.last_lost_at = time.monotonic()
                self._metrics.lost_front_ends.inc()
            front_end.leave()
            self.front_ends.discard(front_end)

    def _answer(self, front_end: RemoteFrontEnd, call: Call) -> None:
        try:
            method = self._method(front_end, call.method)
            outcome = pickle.dumps(method(*pickle.loads(call.arguments)))
        except Exception as error:
            is_ours = type(error).__module__.startswith("samplepool.")
            unexpected = PoolError(f"the pool could not answer: {error!r}")
            outcome = pickle.dumps(error if is_ours else unexpected)
        front_end.send(CallAnswer(call.number, outcome))

    def _method(self, front_end: RemoteFrontEnd, name: str) -> Callable[..., object]:
        pool = self._pool
        methods: dict[str, Callable[..., object]] = {
            "sync": lambda: None,
            "leave": front_end.leave,
            "admission_rules": self._give_rules,
            "next_arrival": self._admission.next_arrival,
            "identity": pool.identity,
            "abort": pool.abort,
            "status": pool.status,
            "scale": pool.scale,
            "set_paused": pool.set_paused,
            "update_weights": lambda offer, *rest: pool.update_weights(offer.incoming(), *rest),
            "set_weight_version": pool.set_weight_version,
            "load_lora": lambda name, offer, version: pool.load_lora(
                name, offer.incoming(), None, version
            ),
            "unload_lora": pool.unload_lora,
            "sleep": pool.sleep,
            "wake_up": pool.wake_up,
            "reset_prefix_cache": pool.reset_prefix_cache,
            "render_metrics": pool.render_metrics,
            "count_refusal": pool.count_refusal,
            "observe_job": pool.observe_job,
            "call_resident": pool.call_resident,
        }
        return methods[name]

    def _give_rules(self) -> bytes:
        self.last_lost_at = -float("inf")  # This front end takes the place of any that was lost.
        return self._admission_rules

    @functools.cached_property
    def _admission_rules(self) -> bytes:
        """With a tokenizer they take megabytes, so they are pickled once."""
        return pickle.dumps(self._admission.rules)


def _identity(pool: PoolClient, admission: Admission) -> str:
    """It leaves out updates and adapters, which each request answers for by itself."""
    fingerprints = sorted(admission.rules.fingerprints.by_kind.values())
    model = replace(pool.identity(), fingerprints=fingerprints, adapters={})
    return hashlib.sha256(repr((model, pool.info.max_model_len)).encode()).hexdigest()
