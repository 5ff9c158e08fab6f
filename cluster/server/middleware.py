"""What every HTTP request passes through on its way to a route in app.py."""

import asyncio
import logging
import re
import time
import uuid
from functools import partial
from urllib.parse import quote

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from samplepool.cluster.errors import PoolError
from samplepool.cluster.server.bodies import encode
from samplepool.cluster.server.chunks import DONE
from samplepool.cluster.server.context import RequestContext, context_of
from samplepool.cluster.server.errors import ApiError, from_exception
from samplepool.cluster.server.isolation.keys import ApiKeys
from samplepool.cluster.server.service import Service
from samplepool.cluster.server.tracing import RequestTracer
from samplepool.sampling.errors import InvalidParameterError

logger = logging.getLogger("samplepool.server")

PROBES = ("/health", "/ready", "/metrics")
_REQUEST_ID = re.compile("[ -~]{1,200}")
_BUFFERED_BYTES = 2**16
_CLIENT_CLOSED = 499  # nginx's status for a client that left first. It appears only in the log.


def _error_response(error: ApiError) -> Response:
    return Response(encode(error.body()), error.status, error.headers, "application/json")


def _error_chunk(error: ApiError) -> bytes:
    return b"data: %b\n\n%b" % (encode(error.body()), DONE)


class RequestMiddleware:
    """Gives a request its id, checks its key, reads its body, answers its errors and logs it.

    The probes need no key, are answered while the server loads or drains, and are not logged.
    """

    def __init__(
        self,
        app: ASGIApp,
        service: Service,
        keys: ApiKeys,
        tracer: RequestTracer | None,
        echo_id: bool,
    ) -> None:
        self._app = app
        self._service = service
        self._keys = keys
        self._tracer = tracer
        self._echo_id = echo_id

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        context = _new_context(request)
        context.attach_to(scope)
        tracked_send = partial(self._send, context, send)
        is_probe = scope["path"].removeprefix(scope.get("root_path", "")) in PROBES
        if not is_probe:
            # It is counted before the check for draining, so that a drain misses no request.
            self._service.in_flight += 1
        try:
            if is_probe:
                await self._app(scope, receive, tracked_send)
            else:
                self._check_request(request, context)
                context.body = await self._service.uploads.read(request, context)
                await self._while_connected(scope, receive, tracked_send)
        except ClientDisconnect:
            context.status = _CLIENT_CLOSED
        except Exception as error:
            await self._answer_error(error, scope, receive, tracked_send)
        finally:
            if not is_probe:
                self._service.uploads.release(context)
                self._service.end_request()
                _log(request, context)
                if self._tracer:
                    self._tracer.record(context, request.headers)

    async def _send(self, context: RequestContext, send: Send, message: Message) -> None:
        """Pass a message on, and note in the context how far the response has come."""
        if message["type"] == "http.response.start":
            context.status = message["status"]
            # It is copied, since all streams share one list of headers.
            message["headers"] = list(message["headers"])
            if self._echo_id:
                message["headers"].append((b"x-request-id", context.request_id.encode()))
        elif not message.get("more_body"):
            context.complete = True
            if len(message["body"]) > _BUFFERED_BYTES:
                # uvicorn waits for a slow client only before a write. An empty last write keeps
                # the request in flight, and so holds up a drain, until the client has the body.
                await send({**message, "more_body": True})
                message = {**message, "body": b""}
        await send(message)

    def _check_request(self, request: Request, context: RequestContext) -> None:
        scheme, _, key = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
        context.access = self._keys.access_of(key.strip() if scheme.lower() == b"bearer" else b"")
        if context.access is None:
            raise ApiError(
                401,
                "invalid_api_key",
                "the API key is missing or wrong; send it as Authorization: Bearer KEY",
                refusal="unauthorized",
                headers={"WWW-Authenticate": "Bearer"},
            )
        self._service.check_open()
        if request.headers.get("x-request-id") and not context.given_id:
            problem = "should be at most 200 characters of printable ASCII"
            raise InvalidParameterError("X-Request-Id", problem)

    async def _while_connected(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Cancel the work when the client leaves, whether it is queued, running or streaming."""

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            if not context_of(scope).complete:
                deadline.reschedule(0)

        try:
            async with asyncio.timeout(None) as deadline:
                watcher = asyncio.create_task(watch())
                try:
                    await self._app(scope, receive, send)
                finally:
                    watcher.cancel()
        except TimeoutError:
            if deadline.expired():
                raise ClientDisconnect from None
            raise

    async def _answer_error(
        self, cause: Exception, scope: Scope, receive: Receive, send: Send
    ) -> None:
        context = context_of(scope)
        if isinstance(cause, ApiError | InvalidParameterError | PoolError):
            error = from_exception(cause)
        else:
            logger.error("Request %r hit a bug", context.request_id, exc_info=cause)
            error = ApiError(500, "internal_error", "the server hit a bug; its log has the details")
        context.error_code = error.code
        context.log_note = ascii(error.message[:300])
        if error.refusal:
            self._service.count_refusal(error.refusal)
        if not context.status:
            await _error_response(error)(scope, receive, send)
        elif not context.complete:  # A stream has sent its status already.
            events = (context.error_events or _error_chunk)(error)
            await send({"type": "http.response.body", "body": events})


def _new_context(request: Request) -> RequestContext:
    header = request.headers.get("x-request-id", "")
    given_id = header if _REQUEST_ID.fullmatch(header) else None
    return RequestContext(
        arrived=time.perf_counter(),
        request_id=given_id or f"req-{uuid.uuid4().hex}",
        given_id=given_id,
    )


def _log(request: Request, context: RequestContext) -> None:
    """What the client wrote is quoted, so that it cannot forge a line or steer a terminal."""
    milliseconds = (time.perf_counter() - context.arrived) * 1000
    tenant = context.access and context.access.tenant
    notes = [
        context.timing and context.timing.describe(),
        tenant and f"tenant {tenant.name!r}",
        context.log_note,
    ]
    logger.info(
        "%s %a %d id=%r %.0f ms%s",
        # Behind a proxy, uvicorn takes the host from X-Forwarded-For, whatever that holds.
        quote(request.client.host[:64], safe=":") if request.client else "-",
        f"{request.method} {request.scope['path']}"[:200],
        context.status,
        context.request_id,
        milliseconds,
        "".join(f", {note}" for note in notes if note),
    )
