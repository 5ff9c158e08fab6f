"""The errors of a pool that cannot do its work, or cannot take a request."""

from collections.abc import Iterator
from contextlib import contextmanager

from samplepool.sampling.errors import InvalidParameterError


class PoolError(RuntimeError):
    """The pool could not start, cannot restart its workers, or is closed."""


class PoolBusyError(PoolError):
    """The queue is full. Nothing was started, and the same call may succeed later."""


class TenantBusyError(PoolBusyError):
    """A tenant has as many requests under way as its key allows."""


class NoRoomError(PoolError):
    """The cluster has no place for a replica at the moment."""


class PromptTooLongError(InvalidParameterError):
    """A prompt does not fit in max_model_len. OpenAI's clients know it by a code of its own."""

    code = "context_length_exceeded"


class AdmissionCancelledError(Exception):
    """The caller left while its request was being checked."""


class RayGoneError(RuntimeError):
    """Ray was shut down under the pool. Unlike with a PoolError, no restart could mend that."""


@contextmanager
def naming_group(name: str, num_groups: int) -> Iterator[None]:
    """Add the group's name to an error that is raised inside, if the pool has several groups."""
    suffix = f" (in the group {name!r})"
    try:
        yield
    except (InvalidParameterError, PoolError) as error:
        if num_groups == 1:
            raise
        if isinstance(error, PoolError):
            raise type(error)(f"{error}{suffix}") from error
        raise InvalidParameterError(error.field, error.problem + suffix) from None


@contextmanager
def blaming(field: str) -> Iterator[None]:
    """An error about a model's files or tensors names `field`, where the caller gave them."""
    try:
        yield
    except InvalidParameterError as error:
        if error.field not in ("source", "model"):
            raise
        raise InvalidParameterError(field, error.problem) from error.__cause__
