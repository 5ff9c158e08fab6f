"""What a pool and a front end in another process tell each other. Tokens take another way."""

import pickle
from typing import Any, NamedTuple

from samplepool.cluster.client import PoolInfo
from samplepool.cluster.outputs import PoolStatus, RequestError
from samplepool.cluster.requests.remote import Resumption
from samplepool.cluster.tally import TokenTally
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.transport.links import LinkAddress

ABSENT_SECONDS = 30  # Whoever has sent nothing for this long is taken for dead.
TICK_SECONDS = 0.25

# From the front end. A request goes by the number that it has given it, and a choice by its index.


class Hello(NamedTuple):
    address: LinkAddress  # Where drivers send its tokens.


class Submit(NamedTuple):
    first_request: int
    requests: bytes  # A list of `Submission`, packed.
    wait: bool


class Ended(NamedTuple):
    request: int
    reasons: dict[int, str]  # By choice.
    is_last: bool
    error: RequestError | None
    tally: TokenTally


class ChoiceHistory(NamedTuple):
    request: int
    choice: int
    resumption: Resumption


class Tick(NamedTuple):
    tally: TokenTally


class Call(NamedTuple):
    number: int
    method: str
    arguments: bytes  # See `pack`.


# From the pool. It also sends its `Served` whenever that has changed, before anything else.


class Welcome(NamedTuple):
    info: PoolInfo
    max_queued: int
    # A pool that is restarted with the same one gives a front end's requests the same tokens.
    identity: str
    status: PoolStatus


class Submitted(NamedTuple):
    first_request: int
    refusal: Exception | None


class Recall(NamedTuple):
    """The choice has left its replica, and goes on elsewhere once the pool has its history."""

    request: int
    choice: int


class CutShort(NamedTuple):
    request: int
    reason: str
    error: RequestError | None


class Tock(NamedTuple):
    """The answer to a tick."""

    failure: RequestError | None


class CallAnswer(NamedTuple):
    number: int
    outcome: bytes  # The result or an exception, packed.


def pack(value: Any) -> bytes:
    """As bytes, so that what one side cannot pack or unpack fails one call alone."""
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InvalidParameterError("request", f"should be plain data: {error}") from None
