"""Run a call on the pool, and send its answer whole or as a stream."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from samplepool.cluster.limits import SMALL_ANSWER_VALUES, TRANSFER_SECONDS
from samplepool.cluster.outputs import RequestOutput
from samplepool.cluster.server.answers import whole_answer
from samplepool.cluster.server.bodies import encode
from samplepool.cluster.server.calls import CompletionCall
from samplepool.cluster.server.chunks import ChunkEncoder
from samplepool.cluster.server.context import Access, RequestContext
from samplepool.cluster.server.errors import from_failure
from samplepool.cluster.server.result_queue import NumberedResult, ResultQueue
from samplepool.cluster.server.service import Service
from samplepool.cluster.server.timing import RequestTiming
from samplepool.sampling.errors import InvalidParameterError

_PIECE_BYTES = 1 << 20
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would collect the chunks.
]


class StreamEncoder(Protocol):
    @property
    def all_begun(self) -> bool:
        """Whether it has written all that a stream's start says about the prompts."""

    def events(self, results: Sequence[NumberedResult], is_large: bool) -> bytes: ...

    def ending(self) -> bytes: ...


class CompletionResponse(Response):
    """Sending it submits the call's requests. If the sending is cancelled, they are aborted."""

    def __init__(self, service: Service, context: RequestContext, call: CompletionCall) -> None:
        super().__init__()
        self._service = service
        self._context = context
        self._call = call
        self._model = call.params.lora or service.model_name
        self._tokenizer = service.pool.tokenizer
        self._queue = ResultQueue(service.pool, call.states, call.values_per_token)
        self._values_per_token = call.values_per_token
        if call.request.return_token_ids:
            self._values_per_token += 1

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        access = self._context.access or Access()
        usual = self._service.default_priority
        if self._call.params.priority < usual and not access.is_admin:  # It would pass others.
            raise InvalidParameterError("priority", f"may be below {usual} only with an admin key")
        self._name_requests(scope, access)
        expected_values = self._call.expected_values
        if expected_values > SMALL_ANSWER_VALUES:
            send = partial(_send_in_pieces, send)
        try:
            async with self._service.answer_budget.reserve(expected_values, access.tenant):
                with self._queue.running(self._service.batcher):
                    if self._call.stream:
                        await self._stream(send)
                    else:
                        response = await self._whole_response()
                        await response(scope, receive, send)
        finally:
            self._context.timing = RequestTiming.of(self._model, self._call.states)

    def _name_requests(self, scope: Scope, access: Access) -> None:
        """The pool then logs them under the id that the client sees, and knows whose they are."""
        host, _ = scope.get("client") or ("", 0)
        states = self._call.states
        request_id = self._context.request_id
        for number, state in enumerate(states):
            state.request_id = f"{request_id}-{number}" if len(states) > 1 else request_id
            state.caller = f"{host[:64]} {self._call.user}"
            state.tenant = access.tenant

    async def _whole_response(self) -> Response:
        results: dict[int, RequestOutput] = {}
        while self._queue.unfinished:
            new_results = await self._queue.take()
            results.update(new_results)
            _raise_failure(new_results)

        def encode_answer(is_large: bool) -> bytes:
            body = self._whole_body([results[number] for number in sorted(results)])
            return encode(body, is_large)

        values = self._call.prompt_values + self._count_values(list(results.items()))
        content = await self._service.run_encoder(values, encode_answer)
        return Response(content, media_type="application/json")

    def _whole_body(self, results: Sequence[RequestOutput]) -> dict[str, Any]:
        return whole_answer(
            request_id=self._context.request_id,
            model=self._model,
            call=self._call,
            results=results,
            tokenizer=self._tokenizer,
        )

    def _start_stream(self) -> StreamEncoder:
        return ChunkEncoder(self._context.request_id, self._model, self._call, self._tokenizer)

    async def _stream(self, send: Send) -> None:
        queue = self._queue
        service = self._service
        encoder = self._start_stream()
        prompt_values = self._call.prompt_values
        await queue.wait_until_queued()
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        while queue.unfinished:
            results = await queue.take()
            values = self._count_values(results)
            if not encoder.all_begun:
                values += prompt_values
            body = await service.run_encoder(values, partial(encoder.events, results))
            # After a failure, the middleware ends the stream with an event for the error.
            more_body = queue.unfinished > 0 or any(result.error for _, result in results)
            if not more_body:
                body += encoder.ending()
            queue.start_counting_unread()
            await send({"type": "http.response.body", "body": body, "more_body": more_body})
            _raise_failure(results)

    def _count_values(self, results: Sequence[NumberedResult]) -> int:
        """About how many JSON values these results become."""
        outputs = [output for _, result in results for output in result.outputs]
        tokens = sum(len(output.token_ids) for output in outputs)
        return len(outputs) + tokens * self._values_per_token


async def _send_in_pieces(send: Send, message: Message) -> None:
    """A client that stops reading must not keep a large answer's room, or its bytes, for good."""
    body = message.get("body", b"")
    try:
        for start in range(0, len(body) or 1, _PIECE_BYTES):
            end = start + _PIECE_BYTES
            piece = message
            if len(body) > _PIECE_BYTES:
                more_body = end < len(body) or message.get("more_body", False)
                piece = {**message, "body": body[start:end], "more_body": more_body}
            async with asyncio.timeout(TRANSFER_SECONDS):
                await send(piece)
    except TimeoutError:
        raise ClientDisconnect from None


def _raise_failure(results: Sequence[NumberedResult]) -> None:
    for _, result in results:
        if result.error:
            raise from_failure(result.error)
