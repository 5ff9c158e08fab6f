"""Where an HTTP request's time went, for its line in the log and for its spans."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from samplepool.cluster.requests.state import RequestState
from samplepool.sampling.params import SamplingParams


@dataclass(frozen=True, kw_only=True)
class RequestTiming:
    """With several prompts, the counts are sums, and the rest is of the one that ended last."""

    model: str
    params: SamplingParams
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    # In seconds from its arrival, one after another. Those that it did not reach are missing.
    phases: dict[str, float]
    replica: int | None
    migrations: int

    @classmethod
    def of(cls, model: str, states: Sequence[RequestState]) -> Self:
        now = time.perf_counter()
        last = max(states, key=lambda state: state.finished_at or now)
        end = (last.finished_at or now) - last.arrived
        first_token = last.first_token_at - last.arrived if last.first_token_at else end
        phases = {"queue": end}
        if last.queue_time is not None:
            started = min(last.queue_time, first_token)
            phases = {"queue": started, "prefill": first_token - started}
        if last.first_token_at:
            phases["decode"] = end - first_token
        return cls(
            model=model,
            params=last.params,
            prompt_tokens=sum(len(state.prompt_token_ids) for state in states),
            cached_tokens=sum(state.num_cached_tokens for state in states),
            generated_tokens=sum(state.generated_tokens for state in states),
            phases=phases,
            replica=last.replica,
            migrations=sum(state.migrations for state in states),
        )

    def describe(self) -> str:
        parts = [
            f"{self.prompt_tokens} + {self.generated_tokens} tokens",
            f"{self.cached_tokens} cached",
        ]
        parts += [f"{phase} {seconds * 1000:.0f} ms" for phase, seconds in self.phases.items()]
        if self.replica is not None:
            parts += [f"replica {self.replica}", f"{self.migrations} migrations"]
        return ", ".join(parts)
