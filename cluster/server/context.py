"""What the middleware and the routes both know of one HTTP request."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from starlette.types import Scope

from samplepool.cluster.requests.state import Tenant
from samplepool.cluster.server.errors import ApiError
from samplepool.cluster.server.timing import RequestTiming

_SCOPE_KEY = "samplepool.context"


class Access(NamedTuple):
    """What an API key allows."""

    tenant: Tenant | None = None
    is_admin: bool = True


@dataclass(eq=False, kw_only=True)
class RequestContext:
    arrived: float  # By time.perf_counter().
    request_id: str  # `given_id`, or else a random one.
    given_id: str | None  # The client's X-Request-Id, if it sent a valid one.
    access: Access | None = None  # What its key allows, once that has been checked.
    timing: RequestTiming | None = None  # Once it has been through the pool.
    body: bytes = b""
    status: int = 0  # It is 0 until the response has started.
    complete: bool = False  # Whether the response has ended.
    error_code: str | None = None
    log_note: str = ""
    # How a stream ends after an error, if not as a completion's does.
    error_events: Callable[[ApiError], bytes] | None = None

    def attach_to(self, scope: Scope) -> None:
        scope[_SCOPE_KEY] = self

    def take_body(self) -> bytes:
        """The context lets go of the body, which would otherwise stay until the answer ends."""
        body = self.body
        self.body = b""
        return body


def context_of(scope: Scope) -> RequestContext:
    context: RequestContext = scope[_SCOPE_KEY]
    return context
