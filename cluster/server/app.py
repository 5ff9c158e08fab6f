"""The routes. middleware.py has read each request's body, and answers whatever they raise."""

import asyncio
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from samplepool.cluster.openai.requests import CHAT, COMPLETIONS
from samplepool.cluster.openai.responses.input_items import NOTHING_STORED
from samplepool.cluster.openai.responses.request import RESPONSES
from samplepool.cluster.server import tokens
from samplepool.cluster.server.admin.actions import Admin
from samplepool.cluster.server.admin.routes import add_admin_routes
from samplepool.cluster.server.bodies import encode, too_large
from samplepool.cluster.server.calls import CompletionCall
from samplepool.cluster.server.completions import CompletionResponse
from samplepool.cluster.server.context import context_of
from samplepool.cluster.server.errors import RETRY_SOON, ApiError
from samplepool.cluster.server.isolation.keys import ApiKeys
from samplepool.cluster.server.middleware import RequestMiddleware
from samplepool.cluster.server.responses import ResponsesReply
from samplepool.cluster.server.service import Service
from samplepool.cluster.server.settings import ServerSettings
from samplepool.cluster.server.tracing import RequestTracer

_STORED_STATE = (f"{RESPONSES}/", "/v1/conversations")


def build_server(
    settings: ServerSettings, defaults: Mapping[str, Any], cleanup: ExitStack, echo_id: bool = True
) -> tuple[Service, FastAPI]:
    """One front end's, which have yet to be given a pool. Raises InvalidParameterError."""
    service = Service(settings.name, defaults)
    keys = ApiKeys(settings.api_key, settings.api_keys_file)
    keys.follow_file(cleanup)
    admin = Admin(service, settings) if settings.enable_admin_routes else None
    tracer = None
    if settings.otlp_traces_endpoint:
        tracer = cleanup.enter_context(closing(RequestTracer(settings.otlp_traces_endpoint)))
    return service, make_app(service, keys, echo_id=echo_id, admin=admin, tracer=tracer)


def make_app(
    service: Service,
    keys: ApiKeys,
    *,
    echo_id: bool = True,
    admin: Admin | None = None,
    tracer: RequestTracer | None = None,
) -> FastAPI:
    """Without `echo_id`, a proxy in front is trusted to put X-Request-Id into the answer."""
    app = FastAPI(title="samplepool", openapi_url=None)
    app.add_middleware(
        RequestMiddleware, service=service, keys=keys, tracer=tracer, echo_id=echo_id
    )
    app.add_exception_handler(HTTPException, _no_such_route)
    _add_api(app, service)
    _add_probes(app, service)
    if admin:
        add_admin_routes(app, admin, has_key=keys.are_required)
    return app


def _add_api(app: FastAPI, service: Service) -> None:
    created = int(time.time())

    async def complete(request: Request, parser: Callable[..., CompletionCall]) -> Response:
        context = context_of(request.scope)
        cancelled = threading.Event()
        parse = partial(
            parser,
            given_id=context.given_id,
            arrived=context.arrived,
            cancelled=cancelled,
        )
        try:
            call = await service.run_on_body(context.take_body(), parse)
        except asyncio.CancelledError:  # The client has left, and a thread may be at work for it.
            cancelled.set()
            raise
        service.uploads.release(context)
        reply = ResponsesReply if call.response_options else CompletionResponse
        return reply(service, context, call)

    async def answer_with(raw: bytes, work: Callable[[dict[str, Any]], object]) -> Response:
        answer = await service.run_on_body(raw, work)
        # The body's length stands in for the size of the answer, which grows with it.
        return _json(await service.run_encoder(len(raw), partial(encode, answer)))

    def model_card(adapter: str | None) -> dict[str, Any]:
        card = {
            "id": adapter or service.model_name,
            "object": "model",
            "created": created,
            "owned_by": "samplepool",
            # vLLM's server adds these two.
            "root": service.pool.info.model,
            "max_model_len": service.pool.info.max_model_len,
        }
        return card | {"parent": service.model_name} if adapter else card

    @app.post(COMPLETIONS)
    async def completions(request: Request) -> Response:
        return await complete(request, partial(service.parser.parse, is_chat=False))

    @app.post(CHAT)
    async def chat_completions(request: Request) -> Response:
        return await complete(request, partial(service.parser.parse, is_chat=True))

    @app.post(RESPONSES)
    async def responses(request: Request) -> Response:
        return await complete(request, service.parser.parse_response)

    @app.post(f"{RESPONSES}/input_tokens")
    async def input_tokens(request: Request) -> Response:
        work = partial(tokens.count_input_tokens, service.pool)
        return await answer_with(_body_to_tokenize(request), work)

    @app.get("/v1/models")
    async def models() -> Response:
        adapters = await asyncio.to_thread(service.adapters)
        cards = [model_card(adapter) for adapter in (None, *adapters)]
        return _json(encode({"object": "list", "data": cards}))

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        adapter = await asyncio.to_thread(service.adapter_of, name)
        return _json(encode(model_card(adapter)))

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return await answer_with(_body_to_tokenize(request), partial(tokens.tokenize, service.pool))

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        work = partial(tokens.detokenize, service.pool)
        return await answer_with(context_of(request.scope).take_body(), work)


def _add_probes(app: FastAPI, service: Service) -> None:
    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if failure := service.failure:
            raise ApiError(503, "pool_failed", failure)
        return _json(b'{"status":"ok"}')

    @app.api_route("/ready", methods=["GET", "HEAD"])
    async def ready() -> Response:
        if service.draining:
            raise ApiError(503, "draining", "the server is shutting down")
        if why_not := (await asyncio.to_thread(service.pool.status)).error:
            raise ApiError(503, "not_ready", why_not, headers=RETRY_SOON)
        return _json(b'{"status":"ready"}')

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        accept = request.headers.get("accept", "")
        page, content_type = await asyncio.to_thread(service.pool.render_metrics, accept)
        return Response(page, headers={"Content-Type": content_type})


def _body_to_tokenize(request: Request) -> bytes:
    raw = context_of(request.scope).take_body()
    if len(raw) > tokens.MAX_TOKENIZED_BYTES:
        raise too_large(tokens.MAX_TOKENIZED_BYTES)
    return raw


def _json(content: bytes) -> Response:
    return Response(content, media_type="application/json")


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    code = "not_found" if error.status_code == 404 else "method_not_allowed"
    problem = f"there is no route for {request.method} {request.scope['path'][:200]}"
    route = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
    if route.startswith(_STORED_STATE):
        problem += f"; {NOTHING_STORED}"
    headers = dict(error.headers or {})
    raise ApiError(error.status_code, code, problem, refusal="invalid_request", headers=headers)
