"""The pool: a model on Ray, and the calls that sample from it."""

import asyncio
import atexit
import itertools
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, aclosing
from functools import partial
from typing import Any, Self

from samplepool.cluster import waiting
from samplepool.cluster.config import PoolConfig
from samplepool.cluster.metrics import Metrics
from samplepool.cluster.model.description import Model
from samplepool.cluster.model.tokenizer import Conversation
from samplepool.cluster.outputs import PoolStatus, RequestOutput
from samplepool.cluster.replicas.hardware import settle
from samplepool.cluster.replicas.manager import Fleet
from samplepool.cluster.replicas.placement import Bookings, Placer
from samplepool.cluster.replicas.ray_replica import Replica
from samplepool.cluster.requests.admission import Admission, Chat, Prompt
from samplepool.cluster.requests.state import Record
from samplepool.cluster.routing.dispatcher import Policy
from samplepool.cluster.routing.engine import Engine
from samplepool.cluster.routing.groups import Group, Offers, blaming
from samplepool.cluster.runtime.session import SESSION
from samplepool.cluster.sharing.connected_client import Link, find
from samplepool.cluster.sharing.host import Host
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.params import SamplingParams

Prompts = Prompt | Iterable[Prompt]
Params = SamplingParams | Iterable[SamplingParams | None] | None
Ids = Iterable[str] | None

_MISSING: Any = object()


class Pool:
    """Runs `model`, a hub name or a folder. docs/python.md lists the options.

    Every method may be called from any thread. Calls that overlap share a batch.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        if not isinstance(model, str | os.PathLike):
            raise InvalidParameterError("model", "should be a hub name or a folder")
        config, self.model = PoolConfig(**options), os.fspath(model)
        with ExitStack() as cleanup:
            metrics = Metrics(self.model, config.name)
            self._metrics = metrics  # A pool from `connect` has none.
            if config.metrics_port is not None:
                metrics.serve(config.metrics_host, config.metrics_port, cleanup)
            SESSION.acquire(config.address)
            cleanup.callback(SESSION.release)
            description = Model(self.model, config)
            self._vocab_size = description.vocab_size
            own_ray = SESSION.connect(config.address)
            groups = _groups(description, own_ray)
            engine = Engine(metrics, _policy(config, groups))
            fleet = Fleet(self.model, config, engine, metrics, groups)
            cleanup.callback(fleet.close)
            fleet.start(description.max_model_len)
            offers = Offers(groups, description.fingerprint)
            admission = Admission(description, fleet.max_model_len, offers, config.seed)
            cleanup.callback(admission.close)
            if not own_ray or "name" in config.model_fields_set:
                cleanup.callback(Host(config.name, admission, fleet).close)
            max_num_seqs = max(group.config.max_num_seqs for group in groups)
            self._open(admission, engine, fleet, max_num_seqs, cleanup)

    @classmethod
    def connect(cls, name: str = "default", *, address: str | None = None) -> Self:
        """Use a pool that another process on the same Ray cluster runs. `close` leaves it be."""
        pool = cls.__new__(cls)
        with ExitStack() as cleanup:
            cleanup.enter_context(SESSION.joined(address))
            link = Link(find(name))
            cleanup.callback(link.close)
            pool.model = link.status().model
            pool._open(link, link, link, PoolConfig.model_fields["max_num_seqs"].default, cleanup)
        return pool

    def _open(
        self,
        admission: Admission | Link,
        engine: waiting.Engine,
        fleet: Fleet | Link,
        max_num_seqs: int,
        cleanup: ExitStack,
    ) -> None:
        self._admission, self._engine, self._fleet = admission, engine, fleet
        self._max_num_seqs = max_num_seqs
        self._release = weakref.finalize(self, _close_from_any_thread, cleanup.pop_all())
        atexit.register(self._release)  # Registered after Ray's own, so that it runs before it.

    def generate(
        self, prompts: Prompts, params: Params = None, *, request_ids: Ids = None
    ) -> list[RequestOutput]:
        """A result for each prompt, in order. All are validated before any starts."""
        return waiting.together(self._engine, list(self._records(prompts, params, request_ids)))

    def generate_iter(
        self, prompts: Prompts, params: Params = None, *, request_ids: Ids = None
    ) -> Generator[RequestOutput]:
        """Like `generate`, but lazy: it reads a bounded way ahead in any iterable."""
        # Results leave in order, so this many must be under way to keep the batches full.
        read_ahead = 8 * self._max_num_seqs * max(len(self.status().replicas), 1)
        records = self._records(prompts, params, request_ids)
        yield from waiting.in_order(self._engine, records, read_ahead)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        request_ids: Ids = None,
    ) -> list[RequestOutput]:
        """A result for one conversation, or for each of several."""
        records = self._records(_chats(messages, chat_template_kwargs), params, request_ids)
        return waiting.together(self._engine, list(records))

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, *, request_id: str | None = None
    ) -> Generator[RequestOutput]:
        """Chunks with the new text and tokens. Closing the generator aborts the request."""
        return self._stream(self._admission.record(prompt, params, request_id))

    async def generate_async(
        self, prompts: Prompts, params: Params = None, *, request_ids: Ids = None
    ) -> list[RequestOutput]:
        return await self._await(self._records(prompts, params, request_ids))

    async def chat_async(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        request_ids: Ids = None,
    ) -> list[RequestOutput]:
        chats = _chats(messages, chat_template_kwargs)
        return await self._await(self._records(chats, params, request_ids))

    async def stream_async(
        self, prompt: Prompt, params: SamplingParams | None = None, *, request_id: str | None = None
    ) -> AsyncGenerator[RequestOutput]:
        record = await asyncio.to_thread(self._admission.record, prompt, params, request_id)
        async with aclosing(waiting.streamed_async(self._engine, record)) as chunks:
            async for chunk in chunks:
                yield chunk

    def sampling_params(self, /, **fields: Any) -> SamplingParams:
        """These fields, over the defaults in the model's generation_config.json."""
        return self._admission.params(**fields)

    def abort(self, request_id: str) -> bool:
        """End a request with what it has so far. Returns whether it was still running."""
        return self._engine.abort(request_id)

    def status(self) -> PoolStatus:
        return self._fleet.status()

    def scale(self, replicas: int, *, wait: bool = True, group: str | None = None) -> None:
        """Have this many replicas in `group`. One that goes finishes its requests first.

        Requests that have not begun fail with `no_replica` if they are tied to a kind that is gone.
        With `wait`, a new one that fails to start raises PoolError, and goes on trying.
        """
        self._fleet.scale(replicas, wait, group)

    def close(self) -> None:
        """Fail what is unfinished, and release the actors, their CPUs and a Ray that we started."""
        atexit.unregister(self._release)
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _records(
        self, prompts: Prompts | Iterable[Chat], params: Params, request_ids: Ids
    ) -> Iterator[Record]:
        if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
            prompts = [prompts]
        ids = [request_ids] if isinstance(request_ids, str) else request_ids
        requests = _beside(_beside(prompts, params, "params"), ids, "request_ids")
        for index, ((prompt, own_params), request_id) in enumerate(requests):
            try:
                yield self._admission.record(prompt, own_params, request_id)
            except InvalidParameterError as error:
                if isinstance(prompts, Sized) and len(prompts) == 1:
                    raise
                problem = f"{error.problem} (in the request at index {index})"
                raise InvalidParameterError(error.field, problem) from None

    def _stream(self, record: Record) -> Generator[RequestOutput]:
        # A generator of our own holds the pool, which would otherwise be collected and close.
        yield from waiting.streamed(self._engine, record)

    async def _await(self, records: Iterator[Record]) -> list[RequestOutput]:
        return await waiting.together_async(self._engine, await asyncio.to_thread(list, records))


def _groups(model: Model, own_ray: bool) -> list[Group]:
    configs = {}
    for name, config in model.groups.items():
        with blaming(name, len(model.groups)):
            configs[name] = settle(config, own_ray)
    bookings = Bookings(list(configs.values()))
    groups = []
    for name, config in configs.items():
        placer = Placer(config, own_ray, bookings)
        make = partial(Replica, model, config, placer, timed=len(configs) > 1)
        groups.append(Group(name, config, make))
    return groups


def _policy(config: PoolConfig, groups: Sequence[Group]) -> Policy:
    in_flight = max(group.config.steps_in_flight for group in groups)
    drafts = config.speculative_config.num_speculative_tokens if config.speculative_config else 0
    return Policy(
        max_queued=config.max_queued_requests,
        max_retries=config.max_request_retries,
        unreported=(in_flight + 1) * (1 + drafts),
    )


def _close_from_any_thread(cleanup: ExitStack) -> None:
    """The garbage collector may run on one of the threads that closing waits for."""
    if threading.current_thread().name.startswith("samplepool"):
        threading.Thread(target=cleanup.close).start()
    else:
        cleanup.close()


def _beside(items: Iterable[Any], values: object, name: str) -> Iterator[tuple[Any, Any]]:
    """Each item with its own value, or with the one value that serves them all."""
    if isinstance(values, SamplingParams | Mapping | str) or not isinstance(values, Iterable):
        yield from zip(items, itertools.repeat(values))
        return
    for item, value in itertools.zip_longest(items, values, fillvalue=_MISSING):
        if item is _MISSING or value is _MISSING:
            raise InvalidParameterError(name, "should hold exactly one for each prompt")
        yield item, value


def _chats(messages: Any, variables: Mapping[str, Any] | None) -> list[Chat]:
    several = isinstance(messages, list | tuple) and all(
        isinstance(item, list | tuple) for item in messages
    )
    return [Chat(one, variables or {}) for one in (messages if several else [messages])]
