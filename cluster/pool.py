"""The public `Pool`: the calls that users make, over a `PoolClient`."""

import asyncio
import atexit
import itertools
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import aclosing
from typing import Any, Self

from samplepool.cluster import limits, waiting
from samplepool.cluster.answers.tools import AnswerOptions
from samplepool.cluster.client import PoolClient
from samplepool.cluster.config import PoolConfig
from samplepool.cluster.detached import start_detached
from samplepool.cluster.errors import PoolError
from samplepool.cluster.local_client import LocalClient
from samplepool.cluster.model.chat import Conversation
from samplepool.cluster.model.prompts import AnyPrompt, Chat, Prompt, with_output
from samplepool.cluster.model.served import InFlight
from samplepool.cluster.outputs import PoolStatus, RequestOutput, Verification
from samplepool.cluster.requests.admission import check_result_size
from samplepool.cluster.requests.state import RequestState
from samplepool.cluster.sharing.connected_client import ConnectedClient
from samplepool.cluster.verification import ANY_VERSION, verify
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.params import SamplingParams

Prompts = Prompt | Iterable[Prompt]
Params = SamplingParams | Iterable[SamplingParams | None] | None
Ids = Iterable[str] | None
ToolChoice = str | Mapping[str, Any] | None

_BATCHES_AHEAD = 8  # Results leave in order, so this many must be under way to keep batches full.
_MISSING: Any = object()


class Pool:
    """A language model on Ray, which gives the same tokens for the same seeded request.

    `model` is a hub name or a folder, and docs/python.md lists the `options`. The constructor
    returns when the replicas are ready. It raises InvalidParameterError for a model or an option
    that cannot work, and PoolError if Ray does not start or has no room.

    Any thread may call any method, and calls that overlap share a batch. A call raises
    InvalidParameterError for a bad request, before it starts any work, and PoolError once the pool
    is closed or has failed. A request that fails while it runs has that in its result's `error`.
    """

    def __init__(
        self, model: str | os.PathLike[str] | ConnectedClient | LocalClient, **options: Any
    ) -> None:
        self._client: PoolClient
        if isinstance(model, ConnectedClient | LocalClient):  # From `connect` or `start_pool`.
            self._client = model
        elif isinstance(model, str | os.PathLike):
            self._client = _start(os.fspath(model), PoolConfig(**options))
        else:
            raise InvalidParameterError("model", "should be a hub name or a folder")
        self.model = self._client.info.model
        self._finalizer = weakref.finalize(self, _close_from_any_thread, self._client)
        atexit.register(self._finalizer)  # Registered after Ray's own, so that it runs before it.

    @classmethod
    def connect(cls, name: str = "default", *, address: str | None = None) -> Self:
        """Use the pool `name` that another process runs on the Ray cluster at `address`.

        `close` then only disconnects. Raises InvalidParameterError unless exactly one pool has that
        name, and PoolError if the cluster or the pool does not answer.
        """
        return cls(ConnectedClient.by_name(name, address))

    def generate(
        self, prompts: Prompts, params: Params = None, *, request_ids: Ids = None
    ) -> list[RequestOutput]:
        """A result for each prompt, in order. All are checked before any starts.

        A prompt is text or `{"prompt_token_ids": [...]}`. With `"output_token_ids"` too, it goes on
        from that output as if it had never stopped; `"choice"` then picks one of the `n`. `params`
        is one for all prompts, or one for each.
        """
        requests = list(self._admit_each(prompts, params, request_ids))
        return waiting.run_all(self._client, requests)

    def generate_iter(
        self, prompts: Prompts, params: Params = None, *, request_ids: Ids = None
    ) -> Generator[RequestOutput]:
        """Like `generate`, but lazy: it reads a bounded way ahead in any iterable."""
        replicas = max(len(self._client.last_status().replicas), 1)
        window = _BATCHES_AHEAD * self._client.info.max_num_seqs * replicas
        requests = self._admit_each(prompts, params, request_ids)
        max_values = limits.MAX_VALUES_PER_REPLICA * replicas
        yield from waiting.run_lazily(self._client, requests, window, max_values)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        tools: Sequence[Any] | None = None,
        tool_choice: ToolChoice = None,
        parallel_tool_calls: bool = True,
        separate_reasoning: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        request_ids: Ids = None,
    ) -> list[RequestOutput]:
        """A result for one conversation, or for each of several, through the chat template.

        `tools` are Python functions, or have OpenAI's shape, as `tool_choice` does. An output then
        has `tool_calls`, and its `message` goes into the next turn. docs/tools.md has the rules.
        """
        options = AnswerOptions(
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            separate_reasoning=separate_reasoning,
        )
        chats = _chats(messages, chat_template_kwargs, options)
        requests = list(self._admit_each(chats, params, request_ids, is_chat=True))
        return waiting.run_all(self._client, requests)

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, *, request_id: str | None = None
    ) -> Generator[RequestOutput]:
        """Chunks with the new text and tokens. Closing the generator aborts the request.

        If the queue is full, reading the first chunk raises PoolBusyError.
        """
        return self._stream(self._admit_stream(prompt, params, request_id))

    def stream_chat(
        self,
        messages: Conversation,
        params: SamplingParams | None = None,
        *,
        tools: Sequence[Any] | None = None,
        tool_choice: ToolChoice = None,
        parallel_tool_calls: bool = True,
        separate_reasoning: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        request_id: str | None = None,
    ) -> Generator[RequestOutput]:
        """`stream` for one conversation. Chunks also have the new reasoning and tool calls."""
        options = AnswerOptions(
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            separate_reasoning=separate_reasoning,
        )
        chat = Chat(messages, chat_template_kwargs or {}, options=options)
        return self._stream(self._admit_stream(chat, params, request_id))

    async def generate_async(
        self, prompts: Prompts, params: Params = None, *, request_ids: Ids = None
    ) -> list[RequestOutput]:
        """`generate` for asyncio. Cancelling it aborts its requests."""
        return await self._run_async(self._admit_each(prompts, params, request_ids))

    async def chat_async(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        tools: Sequence[Any] | None = None,
        tool_choice: ToolChoice = None,
        parallel_tool_calls: bool = True,
        separate_reasoning: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        request_ids: Ids = None,
    ) -> list[RequestOutput]:
        """`chat` for asyncio. Cancelling it aborts its requests."""
        options = AnswerOptions(
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            separate_reasoning=separate_reasoning,
        )
        chats = _chats(messages, chat_template_kwargs, options)
        return await self._run_async(self._admit_each(chats, params, request_ids, is_chat=True))

    async def stream_async(
        self, prompt: Prompt, params: SamplingParams | None = None, *, request_id: str | None = None
    ) -> AsyncGenerator[RequestOutput]:
        """`stream` for asyncio."""
        request = await asyncio.to_thread(self._admit_stream, prompt, params, request_id)
        async with aclosing(waiting.stream_async(self._client, request)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def stream_chat_async(
        self,
        messages: Conversation,
        params: SamplingParams | None = None,
        *,
        tools: Sequence[Any] | None = None,
        tool_choice: ToolChoice = None,
        parallel_tool_calls: bool = True,
        separate_reasoning: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        request_id: str | None = None,
    ) -> AsyncGenerator[RequestOutput]:
        """`stream_chat` for asyncio."""
        options = AnswerOptions(
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            separate_reasoning=separate_reasoning,
        )
        chat = Chat(messages, chat_template_kwargs or {}, options=options)
        request = await asyncio.to_thread(self._admit_stream, chat, params, request_id)
        async with aclosing(waiting.stream_async(self._client, request)) as chunks:
            async for chunk in chunks:
                yield chunk

    def score(self, prompts: Prompts, params: Params = None) -> list[RequestOutput]:
        """The logprobs of each prompt's `output_token_ids`, with the bits that sampling reports.

        Nothing is drawn, and no stop or limit of `params` cuts the output short.
        """
        scored = [with_output(prompt, "score") for prompt in _as_several(prompts)]
        if None in scored:
            problem = f'should have "output_token_ids", and that at {scored.index(None)} has none'
            raise InvalidParameterError("prompts", problem)
        return waiting.run_all(self._client, list(self._admit_each(scored, params, None)))

    def verify(
        self, results: RequestOutput | Iterable[RequestOutput], *, version: str | None = ANY_VERSION
    ) -> list[Verification]:
        """For each result, whether this pool would have drawn its tokens. It costs a prefill.

        With `version`, it checks only the tokens that `weight_versions` puts down to that one.
        """
        results = results if isinstance(results, Iterable) else [results]
        return verify(self._client, results, version)

    def update_weights(
        self,
        source: Any,
        *,
        version: str | None = None,
        in_flight: InFlight = "finish",
        complete: bool = False,
    ) -> str:
        """Serve other weights. It returns their version once every healthy replica has them.

        Args:
            source: A folder, hub name or URL; a torch module; or a mapping or iterable of (name,
                tensor). Tensors that it leaves out keep their values.
            version: What results call these weights. By default it is their digest.
            in_flight: Running requests "finish" on the old weights, "abort", or "continue" on the
                new ones.
            complete: Refuse a source that leaves a tensor out.

        Raises:
            InvalidParameterError: For a source that fails or does not fit. Nothing has changed.
            PoolError: If a shard cannot read the weights. Nothing has changed then either.
        """
        return self._client.update_weights(source, version, in_flight, complete)

    def load_lora(
        self, name: str, source: Any, *, config: Any = None, version: str | None = None
    ) -> str:
        """Load an adapter for requests to name as their `lora`, and return its version.

        `source` is a folder, hub name or URL; a PEFT model; or tensors with their `config`. An
        adapter of that name is replaced once its running requests have finished. It raises as
        `update_weights` does.
        """
        return self._client.load_lora(name, source, config, version)

    def unload_lora(self, name: str) -> None:
        """Remove an adapter, once the requests that were sent for it have finished."""
        self._client.unload_lora(name)

    def sleep(self, level: int = 1) -> None:
        """Give back the devices' memory. Requests wait for `wake_up`, and keep their tokens.

        At level 1 an accelerator's weights wait in its host's memory. At 2 they are read again.
        """
        self._client.sleep(level)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """End a sleep. With `tags`, it ends once "weights" and "kv_cache" have both been named."""
        self._client.wake_up(tags)

    def sampling_params(self, /, **fields: Any) -> SamplingParams:
        """These fields, over the defaults in the model's generation_config.json."""
        return self._client.sampling_params(**fields)

    def abort(self, request_id: str) -> bool:
        """End a request with what it has so far. Returns whether it was still running."""
        return self._client.abort(request_id)

    def status(self) -> PoolStatus:
        """The replicas and their load, and why the pool cannot serve if it cannot."""
        return self._client.status()

    def scale(self, replicas: int, *, wait: bool = True, group: str | None = None) -> None:
        """Have this many replicas in `group`. One that goes finishes its requests first.

        Requests that have not begun fail with `no_replica` if they are tied to a kind that is gone.
        With `wait`, a new replica that fails to start raises PoolError, and goes on trying.
        """
        self._client.scale(replicas, wait, group)

    def pause(self, *, in_flight: InFlight = "continue") -> None:
        """Stop sampling. When this returns, no shard runs a step until `resume`.

        New requests wait in the queue. Running ones keep their place and their KV blocks, unless
        `in_flight` has them "finish" first or "abort".
        """
        self._client.set_paused(True, in_flight)

    def resume(self) -> None:
        """Go on after `pause`. Every request gets the tokens that it would have had without it."""
        self._client.set_paused(False)

    def reset_prefix_cache(self) -> bool:
        """Forget every cached prefix, on every replica. Running requests are not disturbed.

        It always succeeds, and returns True as vLLM's does then.
        """
        self._client.reset_prefix_cache()
        return True

    async def pause_async(self, *, in_flight: InFlight = "continue") -> None:
        """`pause` for asyncio."""
        await asyncio.to_thread(self.pause, in_flight=in_flight)

    async def resume_async(self) -> None:
        """`resume` for asyncio."""
        await asyncio.to_thread(self.resume)

    async def reset_prefix_cache_async(self) -> bool:
        """`reset_prefix_cache` for asyncio."""
        return await asyncio.to_thread(self.reset_prefix_cache)

    async def update_weights_async(self, source: Any, **options: Any) -> str:
        """`update_weights` for asyncio. Cancelling it does not stop the update."""
        return await asyncio.to_thread(self.update_weights, source, **options)

    def close(self) -> None:
        """Fail what is unfinished, and release the actors, their CPUs and a Ray that we started.

        A detached pool goes on, and so does one that `connect` gave.
        """
        atexit.unregister(self._finalizer)
        self._finalizer()

    def shutdown(self) -> None:
        """`close`, and end a detached pool too, for all its clients.

        Raises InvalidParameterError for a pool of another process that is not detached.
        """
        if not self._finalizer.alive:
            raise PoolError("this client is closed; connect again to shut the pool down")
        self._client.shut_down()
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _admit_each(
        self,
        prompts: Prompts | Iterable[AnyPrompt | None],
        params: Params,
        request_ids: Ids,
        is_chat: bool = False,
    ) -> Iterator[RequestState]:
        prompts = _as_several(prompts)
        if isinstance(request_ids, str):
            request_ids = [request_ids]
        with_params = _paired(prompts, params, "params")
        with_ids = _paired(with_params, request_ids, "request_ids")
        is_alone = isinstance(prompts, Sized) and len(prompts) == 1
        for index, ((prompt, own_params), request_id) in enumerate(with_ids):
            try:
                request = self._client.admit(prompt, own_params, request_id)
                check_result_size(request, is_chat, is_streamed=False)
            except InvalidParameterError as error:
                if is_alone:
                    raise
                problem = f"{error.problem} (in the request at index {index})"
                raise type(error)(error.field, problem) from None
            yield request

    def _admit_stream(
        self, prompt: Prompt | Chat, params: SamplingParams | None, request_id: str | None
    ) -> RequestState:
        request = self._client.admit(prompt, params, request_id)
        check_result_size(request, is_chat=isinstance(prompt, Chat), is_streamed=True)
        return request

    def _stream(self, request: RequestState) -> Generator[RequestOutput]:
        # A generator of our own holds the pool, which would otherwise be collected and close.
        yield from waiting.stream(self._client, request)

    async def _run_async(self, requests: Iterator[RequestState]) -> list[RequestOutput]:
        admitted = await asyncio.to_thread(list, requests)  # Tokenizing would block the loop.
        return await waiting.run_all_async(self._client, admitted)


def start_pool(model: str, options: Mapping[str, Any], served_name: str | None = None) -> Pool:
    """A pool whose metrics call the model by the name that a server's clients use."""
    return Pool(_start(model, PoolConfig(**options), served_name))


def _start(
    model: str, config: PoolConfig, served_name: str | None = None
) -> ConnectedClient | LocalClient:
    start = start_detached if config.lifetime else LocalClient
    return start(model, config, served_name)


def client_of(pool: Pool) -> PoolClient:
    """For the server, jobs and benchmarks. It works for as long as the caller holds `pool`."""
    return pool._client


def _close_from_any_thread(client: PoolClient) -> None:
    # The garbage collector may run this on one of the threads that closing waits for.
    if threading.current_thread().name.startswith("samplepool"):
        threading.Thread(target=client.close).start()
    else:
        client.close()


def _as_several(prompts: Any) -> Iterable[Any]:
    is_one = isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable)
    return [prompts] if is_one else prompts


def _paired(items: Iterable[Any], values: object, name: str) -> Iterator[tuple[Any, Any]]:
    """Each item with its own value, or with the one value that serves them all."""
    if isinstance(values, SamplingParams | Mapping | str) or not isinstance(values, Iterable):
        yield from zip(items, itertools.repeat(values))
        return
    for item, value in itertools.zip_longest(items, values, fillvalue=_MISSING):
        if item is _MISSING or value is _MISSING:
            raise InvalidParameterError(name, "should hold exactly one for each prompt")
        yield item, value


def _chats(
    messages: Any, variables: Mapping[str, Any] | None, options: AnswerOptions
) -> list[Chat]:
    is_several = isinstance(messages, list | tuple) and all(
        isinstance(item, list | tuple) for item in messages
    )
    conversations = messages if is_several else [messages]
    return [Chat(conversation, variables or {}, options=options) for conversation in conversations]
