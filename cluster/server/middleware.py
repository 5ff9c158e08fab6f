"""What every request passes through: its id, the key, the body, a watch on the client, the log."""

import asyncio
import hmac
import logging
import re
import time
import uuid
from dataclasses import dataclass
from urllib.parse import quote

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from samplepool.cluster.errors import PoolError
from samplepool.cluster.server.bodies import encode, read_body
from samplepool.cluster.server.chunks import DONE
from samplepool.cluster.server.errors import ApiError, from_exception
from samplepool.cluster.server.service import Service
from samplepool.sampling.errors import InvalidParameterError

logger = logging.getLogger("samplepool.server")

PROBES = ("/health", "/ready", "/metrics")
_REQUEST_ID = re.compile("[ -~]{1,200}")
_BUFFERED_BYTES = 2**16
_GONE = 499  # nginx's status for a client that left first. It appears only in the log.


@dataclass
class Exchange:
    arrived: float
    request_id: str
    given_id: str | None
    body: bytes = b""
    status: int = 0
    complete: bool = False
    note: str = ""  # For the log.

    def take_body(self) -> bytes:
        """It is not kept for as long as the answer takes."""
        body, self.body = self.body, b""
        return body


def error_response(error: ApiError) -> Response:
    return Response(encode(error.body()), error.status, error.headers, "application/json")


class Gate:
    def __init__(self, app: ASGIApp, service: Service, api_key: str | None, echo_id: bool) -> None:
        self._app, self._service, self._echo_id = app, service, echo_id
        self._key = api_key and api_key.encode(errors="surrogateescape")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request, service = Request(scope, receive), self._service
        given = request.headers.get("x-request-id", "")
        given_id = given if _REQUEST_ID.fullmatch(given) else None
        exchange = Exchange(time.perf_counter(), given_id or f"req-{uuid.uuid4().hex}", given_id)
        scope["exchange"] = exchange
        is_probe = scope["path"].removeprefix(scope.get("root_path", "")) in PROBES

        async def watched_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                exchange.status = message["status"]
                own_id = [(b"x-request-id", exchange.request_id.encode())] * self._echo_id
                message["headers"] = [*message["headers"], *own_id]
            elif not message.get("more_body"):
                exchange.complete = True
                if len(message["body"]) > _BUFFERED_BYTES:
                    # uvicorn waits for the client only before a write, and draining waits for us.
                    await send({**message, "more_body": True})
                    message = {**message, "body": b""}
            await send(message)

        service.in_flight += not is_probe  # Before the check for draining, so that none is missed.
        try:
            if is_probe:
                return await self._app(scope, receive, watched_send)
            self._check_key(request.headers.get("authorization", ""))
            service.check_open()
            if given and not given_id:
                problem = "should be at most 200 characters of printable ASCII"
                raise InvalidParameterError("X-Request-Id", problem)
            exchange.body = await read_body(request)
            await self._while_connected(scope, receive, watched_send)
        except ClientDisconnect:
            exchange.status = _GONE
        except Exception as error:
            await self._answer_error(error, scope, receive, watched_send)
        finally:
            if not is_probe:
                service.in_flight -= 1
                _log(request, exchange)

    def _check_key(self, authorization: str) -> None:
        scheme, _, token = authorization.encode("latin-1").partition(b" ")
        if self._key and not (
            scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), self._key)
        ):
            problem = "the API key is missing or wrong; send it as Authorization: Bearer KEY"
            challenge = {"WWW-Authenticate": "Bearer"}
            raise ApiError(401, "invalid_api_key", problem, None, "unauthorized", challenge)

    async def _while_connected(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Cancel the work when the client leaves, whether it is queued, running or streaming."""

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            if not scope["exchange"].complete:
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
        exchange: Exchange = scope["exchange"]
        if isinstance(cause, ApiError | InvalidParameterError | PoolError):
            error = from_exception(cause)
        else:
            logger.error("Request %r hit a bug", exchange.request_id, exc_info=cause)
            error = ApiError(500, "internal_error", "the server hit a bug; its log has the details")
        exchange.note = ascii(error.message[:300])
        if error.refusal:
            self._service.count_refusal(error.refusal)
        if not exchange.status:
            await error_response(error)(scope, receive, send)
        elif not exchange.complete:  # A stream has sent its status already.
            events = b"data: %b\n\n%b" % (encode(error.body()), DONE)
            await send({"type": "http.response.body", "body": events})


def _log(request: Request, exchange: Exchange) -> None:
    """What the client wrote is quoted, so that it cannot forge a line or steer a terminal."""
    milliseconds = (time.perf_counter() - exchange.arrived) * 1000
    logger.info(
        "%s %a %d id=%r %.0f ms%s",
        # Behind a proxy, uvicorn takes it from X-Forwarded-For, whatever that holds.
        quote(request.client.host[:64], safe=":") if request.client else "-",
        f"{request.method} {request.scope['path']}"[:200],
        exchange.status,
        exchange.request_id,
        milliseconds,
        exchange.note and f", {exchange.note}",
    )
