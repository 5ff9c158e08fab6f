"""What front ends count for the pool's metrics."""

import collections
from dataclasses import dataclass, field
from typing import NamedTuple


class TenantUsage(NamedTuple):
    """Of one request."""

    tenant: str
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int


@dataclass
class TokenTally:
    """What a front end has seen of tokens since it last told the metrics. Times are in seconds."""

    generated: int = 0
    prompt_tokens: int = 0
    queue_times: list[float] = field(default_factory=list)
    times_to_first_token: list[float] = field(default_factory=list)
    times_per_token: list[float] = field(default_factory=list)
    # How often each gap between two tokens was seen. Most rows of a step have the same one.
    token_gaps: collections.Counter[float] = field(default_factory=collections.Counter)
    usages: list[TenantUsage] = field(default_factory=list)
