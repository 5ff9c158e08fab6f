"""Serves a named pool to other processes on its Ray cluster. link.py is their end."""

import contextlib
import dataclasses
import logging
import pickle
import threading
import uuid
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from samplepool.cluster.errors import PoolError
from samplepool.cluster.outputs import RequestOutput
from samplepool.cluster.replicas.manager import Fleet
from samplepool.cluster.requests.admission import Admission
from samplepool.cluster.requests.state import Record
from samplepool.cluster.runtime.calls import Actor
from samplepool.cluster.runtime.session import while_connected
from samplepool.cluster.sharing.broker import (
    NAMESPACE,
    OWNER,
    PROTOCOL,
    Letter,
    Mailbox,
    Post,
    published,
)
from samplepool.sampling.errors import InvalidParameterError

logger = logging.getLogger("samplepool")

_CALLS_AT_ONCE = 32


def portable(record: Record) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(record) if field.init)
    return {name: getattr(record, name) for name in names} | {"tokenizer": None}


class Host:
    def __init__(self, name: str, admission: Admission, fleet: Fleet) -> None:
        self._admission, self._fleet, self._engine = admission, fleet, fleet.engine
        self._running: dict[str, dict[int, Record]] = defaultdict(dict)  # by client and number
        self._calls = ThreadPoolExecutor(_CALLS_AT_ONCE, "samplepool-host")
        self._name, self._lock, self._closing = name, threading.Lock(), threading.Event()
        if name != "default" and name in published().values():
            logger.warning("Another pool has the name %r, so Pool.connect can reach neither", name)
        self._publish()

    def close(self) -> None:
        with self._lock:
            self._closing.set()
        self._calls.shutdown(wait=False, cancel_futures=True)
        while_connected(ray.kill, self._mailbox)
        self._post.close()

    def _publish(self) -> None:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        remote: Any = ray.remote(Mailbox)
        self._mailbox = mailbox = remote.options(
            name=f"{uuid.uuid4().hex}/{self._name}",
            namespace=NAMESPACE,
            num_cpus=0,
            enable_task_events=False,
            scheduling_strategy=here,
        ).remote()
        self._post = Post(mailbox, OWNER, self._read, partial(self._replace, mailbox))
        self._post.start()

    def _replace(self, lost: Actor) -> None:
        """Its clients have been told that the pool is out of reach, and may connect again."""
        self._closing.wait(1)
        with self._lock:
            if lost is self._mailbox and not self._closing.is_set() and ray.is_initialized():
                logger.warning(
                    "The actor that connects clients to this pool is lost; restarting it"
                )
                running, self._running = self._running, defaultdict(dict)
                for records in list(running.values()):
                    self._engine.abandon(list(records.values()))
                ray.kill(lost)
                self._publish()

    def _read(self, letter: Letter) -> None:
        if letter.subject == "leave":
            self._engine.abandon(list(self._running.pop(letter.sender, {}).values()))
        elif letter.subject == "abandon":
            self._engine.abandon(filter(None, map(self._running[letter.sender].get, letter.body)))
        elif letter.subject == "submit":  # In order, since an `abandon` may follow.
            self._answer(letter)
        else:
            with contextlib.suppress(RuntimeError):  # The pool is closing.
                self._calls.submit(self._answer, letter)

    def _answer(self, letter: Letter) -> None:
        actions: dict[str, Any] = {
            "greet": lambda: PROTOCOL,
            "record": lambda *asked: portable(self._admission.record(*asked)),
            "params": lambda fields: self._admission.params(**fields),
            "submit": partial(self._submit, letter.sender),
            "abort": self._engine.abort,
            "status": self._fleet.status,
            "scale": self._fleet.scale,
        }
        try:
            answer = actions[letter.subject](*pickle.loads(letter.body))
        except Exception as error:
            known = isinstance(error, InvalidParameterError | PoolError)
            answer = error if known else PoolError(f"the pool could not answer: {error!r}")
        self._post.send(letter.sender, "answer", letter.number, answer)

    def _submit(self, client: str, numbered: dict[int, dict[str, Any]], wait: bool) -> None:
        records, running = {}, self._running[client]

        def forward(number: int, output: RequestOutput | PoolError) -> None:
            self._post.send(client, "output", number, output)
            if isinstance(output, PoolError) or output.finished:
                running.pop(number, None)

        for number, fields in numbered.items():
            fields["tokenizer"] = self._admission.tokenizer
            records[number] = Record(**fields)
            records[number].listener = partial(forward, number)
        self._engine.submit(list(records.values()), wait)
        running.update({number: x for number, x in records.items() if x.unfinished})
