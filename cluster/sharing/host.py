"""Offers a named pool to other processes on its Ray cluster. connected_client.py is their end."""

import contextlib
import dataclasses
import logging
import pickle
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from samplepool.cluster.client import PoolClient
from samplepool.cluster.errors import PoolError
from samplepool.cluster.model.prompts import AnyPrompt
from samplepool.cluster.requests.state import Delivery, RequestState
from samplepool.cluster.runtime.calls import Actor
from samplepool.cluster.runtime.session import while_connected
from samplepool.cluster.sharing.admissions import PackedRequest, unpack
from samplepool.cluster.sharing.broker import (
    NAMESPACE,
    OWNER,
    Broker,
    Message,
    new_broker_name,
    published_pools,
)
from samplepool.cluster.sharing.connection import Connection
from samplepool.sampling.errors import InvalidParameterError

logger = logging.getLogger("samplepool")

_CALLS_AT_ONCE = 32
_RESTART_SECONDS = 1
# These never block, and their order matters: an `abandon` may follow a `submit`, for one.
_ANSWERED_IN_ORDER = ("submit", "count_refusal", "observe_job")

PortableRequest = dict[str, Any]


def portable(request: RequestState) -> PortableRequest:
    """The arguments that make the request again in another process, less its tokenizer."""
    names = [field.name for field in dataclasses.fields(request) if field.init]
    return {name: getattr(request, name) for name in names} | {"tokenizer": None}


class PoolHost:
    """Publishes `pool` under `name`, and makes on it the calls that connected clients send."""

    def __init__(self, name: str, pool: PoolClient) -> None:
        self._name = name
        self._pool = pool
        # The unfinished requests, by their client and the number that it gave them.
        self._running: dict[str, dict[int, RequestState]] = defaultdict(dict)
        self._threads = ThreadPoolExecutor(_CALLS_AT_ONCE, "samplepool-host")
        self._lock = threading.Lock()
        self._closing = threading.Event()
        if name != "default" and name in published_pools().values():
            logger.warning("Another pool has the name %r, so Pool.connect can reach neither", name)
        self._start_broker()

    def close(self) -> None:
        with self._lock:
            self._closing.set()
        self._threads.shutdown(wait=False, cancel_futures=True)
        while_connected(ray.kill, self._broker)
        self._connection.close()

    def _start_broker(self) -> None:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        broker_class: Any = ray.remote(Broker)
        self._broker = broker_class.options(
            name=new_broker_name(self._name),
            namespace=NAMESPACE,
            num_cpus=0,
            enable_task_events=False,
            scheduling_strategy=here,
        ).remote()
        on_end = partial(self._replace_broker, self._broker)
        self._connection = Connection(self._broker, OWNER, on_message=self._handle, on_end=on_end)
        self._connection.start()

    def _replace_broker(self, lost: Actor) -> None:
        """Its clients have been told that the pool is out of reach, and may connect again."""
        self._closing.wait(_RESTART_SECONDS)
        with self._lock:
            if lost is not self._broker or self._closing.is_set() or not ray.is_initialized():
                return
            logger.warning("The actor that connects clients to this pool is lost; restarting it")
            for client in list(self._running):
                self._abandon_all_of(client)
            ray.kill(lost)
            self._start_broker()

    def _handle(self, message: Message) -> None:
        if message.subject == "leave":
            self._abandon_all_of(message.sender)
        elif message.subject == "abandon":
            running = self._running[message.sender]
            self._pool.abandon(filter(None, map(running.get, message.body)))
        elif message.subject in _ANSWERED_IN_ORDER:
            self._answer(message)
        else:
            with contextlib.suppress(RuntimeError):  # The pool is closing.
                self._threads.submit(self._answer, message)

    def _abandon_all_of(self, client: str) -> None:
        self._pool.abandon(list(self._running.pop(client, {}).values()))

    def _answer(self, call: Message) -> None:
        try:
            answer = self._method(call)(*pickle.loads(call.body))
        except Exception as error:
            answer = _for_client(error)
        self._connection.send(call.sender, "answer", call.number, answer)

    def _method(self, call: Message) -> Callable[..., object]:
        pool = self._pool
        methods: dict[str, Callable[..., object]] = {
            "info": lambda: pool.info,
            # As bytes, so that the client loads transformers on the thread that asked.
            "tokenizer": lambda: pickle.dumps(pool.tokenizer),
            "identity": pool.identity,
            "sampling_params": lambda fields: pool.sampling_params(**fields),
            "admit": self._admit,
            "admit_each": self._admit_each,
            "submit": partial(self._submit, call.sender),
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
        }
        return methods[call.subject]

    def _admit(
        self, prompt: AnyPrompt, params: object, request_id: str | None, age: float
    ) -> PortableRequest:
        """`age` is in seconds, since the client's clock may be another machine's."""
        return portable(self._pool.admit(prompt, params, request_id, time.perf_counter() - age))

    def _admit_each(self, batch: list[PackedRequest]) -> list[PortableRequest | Exception]:
        outcomes: list[PortableRequest | Exception] = []
        try:
            for request in unpack(batch):
                outcomes.append(portable(self._pool.admit(*request)))
        except Exception as error:
            outcomes.append(_for_client(error))
        return outcomes

    def _submit(self, client: str, numbered: dict[int, PortableRequest], wait: bool) -> None:
        running = self._running[client]

        def forward(number: int, delivery: Delivery) -> None:
            self._connection.send(client, "output", number, delivery)
            if isinstance(delivery, PoolError) or delivery.finished:
                running.pop(number, None)

        requests = {}
        for number, fields in numbered.items():
            fields["tokenizer"] = self._pool.tokenizer
            requests[number] = RequestState(**fields)
            requests[number].listener = partial(forward, number)
        self._pool.submit(list(requests.values()), wait)
        for number, request in requests.items():
            if request.unfinished:
                running[number] = request


def _for_client(error: Exception) -> Exception:
    if isinstance(error, InvalidParameterError | PoolError):
        return error
    return PoolError(f"the pool could not answer: {error!r}")
