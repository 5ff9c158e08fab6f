"""What can go wrong with a request, as an HTTP status and OpenAI's error object."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from samplepool.cluster.errors import PoolBusyError, PoolError, PromptTooLongError, TenantBusyError
from samplepool.cluster.outputs import RequestError
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.results import NOTHING_LEFT, GrammarFailure

RETRY_SOON = {"Retry-After": "1"}
_TYPE_BY_STATUS = {401: "authentication_error", 429: "rate_limit_error"}


@dataclass(eq=False)
class ApiError(Exception):
    """A route raises it, and the middleware sends it to the client."""

    status: int
    code: str
    message: str
    _: KW_ONLY
    param: str | None = None  # The field that is at fault.
    refusal: str | None = None  # The reason to count it under, unless the pool has counted it.
    headers: dict[str, str] = field(default_factory=dict)

    def body(self) -> dict[str, Any]:
        default_type = "invalid_request_error" if self.status < 500 else "server_error"
        error = {
            "message": self.message,
            "type": _TYPE_BY_STATUS.get(self.status, default_type),
            "param": self.param,
            "code": self.code,
        }
        return {"error": error}


def rate_limited(error: TenantBusyError, refusal: str | None = None) -> ApiError:
    return ApiError(429, "rate_limit_exceeded", str(error), refusal=refusal, headers=RETRY_SOON)


def overloaded(message: str, refusal: str | None = None) -> ApiError:
    return ApiError(429, "queue_full", message, refusal=refusal, headers=RETRY_SOON)


def from_exception(error: ApiError | InvalidParameterError | PoolError) -> ApiError:
    if isinstance(error, InvalidParameterError):
        code = error.code if isinstance(error, PromptTooLongError) else "invalid_request"
        return ApiError(400, code, str(error), param=error.field, refusal="invalid_request")
    if isinstance(error, TenantBusyError):
        return rate_limited(error)
    if isinstance(error, PoolBusyError):
        return overloaded(str(error))
    if isinstance(error, PoolError):
        return ApiError(503, "pool_failed", str(error), headers=RETRY_SOON)
    return error


def from_failure(failure: RequestError) -> ApiError:
    """For a request that was admitted, and failed as it ran."""
    if failure.code == GrammarFailure.code or failure.message == NOTHING_LEFT:
        return ApiError(400, failure.code, failure.message)  # It asked for the impossible.
    if failure.code == "no_weights":  # Not 409, which OpenAI's clients would send again.
        return ApiError(410, failure.code, failure.message)
    if failure.retryable or failure.code == "pool_closed":
        return ApiError(503, failure.code, failure.message, headers=RETRY_SOON)
    # OpenAI's clients would otherwise send it twice more, though it may be what kills workers.
    return ApiError(500, failure.code, failure.message, headers={"X-Should-Retry": "false"})
