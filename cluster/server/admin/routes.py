"""Which path does what, and who may call it. middleware.py has checked the API key."""

import ipaddress
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from fastapi import FastAPI, Request, Response
from starlette.datastructures import Headers

from samplepool.cluster.server.admin import arguments
from samplepool.cluster.server.admin.actions import Admin
from samplepool.cluster.server.bodies import encode, parse_body
from samplepool.cluster.server.context import context_of
from samplepool.cluster.server.errors import ApiError
from samplepool.cluster.server.isolation.executors import BoundedExecutor
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.validation import Options

Action = Callable[[Any], dict[str, Any] | str]

_BROWSER_HEADERS = ("origin", "sec-fetch-site")
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip", "via")


def add_admin_routes(app: FastAPI, admin: Admin, has_key: bool) -> None:
    """Without a key, the caller has made sure that the server listens on loopback only."""
    # Inference has other threads. Calls that wait for requests or for a trainer must also leave
    # room for those that end the wait, such as /resume.
    quick = BoundedExecutor("admin calls", threads=4, max_pending=1024)
    waiting = BoundedExecutor("admin calls", threads=32, max_pending=32)

    def add(route: str, form: type[Options], action: Action, may_wait: bool = False) -> None:
        async def endpoint(request: Request) -> Response:
            if not has_key:
                _require_local_program(request.headers)
            access = context_of(request.scope).access
            if not (access and access.is_admin):
                raise ApiError(
                    403, "forbidden", "this route needs an admin key", refusal="unauthorized"
                )
            waits = may_wait or request.query_params.get("mode") == "wait"
            executor = waiting if waits else quick
            return await executor.run(_answer, request, form, action)

        method, path = route.split()
        app.add_api_route(path, endpoint, methods=[method])

    nothing = arguments.Nothing
    add("POST /pause", arguments.Pause, admin.pause)
    add("POST /resume", nothing, admin.resume)
    add("GET /is_paused", nothing, admin.is_paused)
    add("POST /sleep", arguments.Sleep, admin.sleep, may_wait=True)
    add("POST /wake_up", arguments.WakeUp, admin.wake_up, may_wait=True)
    add("GET /is_sleeping", nothing, admin.is_sleeping)
    add("POST /reset_prefix_cache", arguments.ResetPrefixCache, admin.reset_prefix_cache)
    add("GET /server_info", arguments.ServerInfo, admin.server_info)
    add("GET /get_world_size", arguments.WorldSize, admin.world_size)
    add("GET /weight_info", nothing, admin.weight_info)
    for path, form, action in (
        ("/init_weight_transfer_engine", arguments.InitTransfer, admin.init_transfer),
        ("/shutdown_weight_transfer_engine", nothing, admin.shut_down_transfer),
        ("/start_weight_update", nothing, admin.start_update),
        ("/update_weights", arguments.UpdateWeights, admin.update_weights),
        ("/finish_weight_update", arguments.FinishUpdate, admin.finish_update),
        ("/update_weight_version", arguments.NewVersion, admin.update_version),
        ("/update_weights_from_disk", arguments.UpdateFromDisk, admin.update_from_disk),
        ("/v1/load_lora_adapter", arguments.LoadAdapter, admin.load_adapter),
        ("/v1/unload_lora_adapter", arguments.UnloadAdapter, admin.unload_adapter),
    ):
        add(f"POST {path}", form, action, may_wait=True)


def _answer(request: Request, form: type[Options], action: Action) -> Response:
    answer = action(form(**_given_values(request)))
    if isinstance(answer, str):
        return Response(answer, media_type="text/plain")
    status = 400 if answer.get("success") is False else 200  # SGLang's way to refuse.
    return Response(encode(answer), status, media_type="application/json")


def _given_values(request: Request) -> dict[str, Any]:
    """Those of the query and the body. vLLM ignores `{"mode": "keep"}` as a body, and aborts."""
    raw = context_of(request.scope).take_body()
    values = parse_body(raw) if raw.strip() else {}
    for name in request.query_params:
        given = request.query_params.getlist(name)
        if name in values or (len(given) > 1 and name != "tags"):
            raise InvalidParameterError(name[:100], "is given twice")
        values[name] = given if name == "tags" else given[0]
    return values


def _require_local_program(headers: Headers) -> None:
    """Loopback is also within reach of any web page in a local browser, and of a local proxy."""
    if any(name in headers for name in _BROWSER_HEADERS):
        cause = "comes from a browser"
    elif any(name in headers for name in _PROXY_HEADERS):
        cause = "comes through a proxy"
    elif not _is_local_host(headers.get("host", "")):  # A page can have its name resolve to us.
        cause = "names a host other than localhost"
    else:
        return
    problem = f"this request {cause}, so an admin route takes it only on a server with an API key"
    raise ApiError(403, "forbidden", problem, refusal="unauthorized")


def _is_local_host(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        address = ipaddress.ip_address("127.0.0.1" if name == "localhost" else name)
    except ValueError:
        return False
    return address.is_loopback or address.is_unspecified  # TRL connects to 0.0.0.0 by default.
