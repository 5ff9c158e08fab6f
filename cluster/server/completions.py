"""Run a call on the pool, and send its answer whole or as a stream."""

from collections.abc import Sequence
from functools import partial

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from samplepool.cluster.outputs import RequestOutput
from samplepool.cluster.server.answers import whole_answer
from samplepool.cluster.server.bodies import encode
from samplepool.cluster.server.calls import Call
from samplepool.cluster.server.chunks import Chunks
from samplepool.cluster.server.errors import from_failure
from samplepool.cluster.server.middleware import Exchange
from samplepool.cluster.server.result_queue import Inbox, Numbered
from samplepool.cluster.server.service import Service

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would collect the chunks.
]


class Completion(Response):
    def __init__(self, service: Service, exchange: Exchange, call: Call) -> None:
        super().__init__()
        self._service, self._exchange, self._call = service, exchange, call
        self._tokenizer, self._per_token = service.pool.tokenizer, call.per_token
        self._inbox = Inbox(service.pool, call.records, self._per_token)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        records, name = self._call.records, self._exchange.request_id
        for number, record in enumerate(records):  # For what the pool logs.
            record.request_id = f"{name}-{number}" if len(records) > 1 else name
        try:
            with self._inbox.running(self._service.courier):
                if self._call.stream:
                    await self._stream(send)
                else:
                    await (await self._whole())(scope, receive, send)
        finally:
            self._exchange.note = f"{self._call.prompt_tokens} + {self._tokens_drawn()} tokens"

    def _tokens_drawn(self) -> int:
        """A connected pool does not fill in our requests, so there only what came counts."""
        choices = [choice for record in self._call.records for choice in record.choices]
        return max(sum(len(choice.token_ids) for choice in choices), self._inbox.tokens_received)

    async def _whole(self) -> Response:
        results: dict[int, RequestOutput] = {}
        while self._inbox.unfinished:
            results.update(news := await self._inbox.take())
            _raise_failure(news)

        def write(is_large: bool) -> bytes:
            ordered = [results[number] for number in sorted(results)]
            names = self._exchange.request_id, self._service.model_name
            body = whole_answer(*names, self._call, ordered, self._tokenizer)
            return encode(body, is_large)

        values = self._call.about_prompts + self._size(list(results.items()))
        return Response(await self._service.write(values, write), media_type="application/json")

    async def _stream(self, send: Send) -> None:
        call, inbox, service = self._call, self._inbox, self._service
        chunks = Chunks(self._exchange.request_id, service.model_name, call, self._tokenizer)
        about_prompts = call.about_prompts
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        while inbox.unfinished:
            news = await inbox.take()
            values = self._size(news) + (0 if chunks.all_begun else about_prompts)
            events = await service.write(values, partial(chunks.events, news))
            goes_on = inbox.unfinished or any(result.error for _, result in news)
            body = events if goes_on else events + chunks.ending()
            inbox.wait_for_reader()
            await send({"type": "http.response.body", "body": body, "more_body": bool(goes_on)})
            _raise_failure(news)

    def _size(self, results: Sequence[Numbered]) -> int:
        outputs = [output for _, result in results for output in result.outputs]
        tokens = sum(len(output.token_ids) for output in outputs)
        return len(outputs) + tokens * (self._per_token + self._call.request.return_token_ids)


def _raise_failure(results: Sequence[Numbered]) -> None:
    for _, result in results:
        if result.error:
            raise from_failure(result.error)
