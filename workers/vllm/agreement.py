"""vLLM gives every shard whole rows of logits. The first samples, and tells the others.

So no rounding on another machine and no impure plugin can make two shards disagree. Both classes
stand in for a sampler, in the two methods that the runner calls.
"""

from collections.abc import Sequence

import numpy as np

from samplepool.sampling.results import NO_TOKEN, NOT_FINITE, Logprobs, SampleResult, Tensor
from samplepool.sampling.sampler import Sampler
from samplepool.sampling.snapshot import Snapshot
from samplepool.workers.transport.sockets import SocketCollective

_UNREPORTED = Logprobs(0.0, 0, [], [], [])  # Only the first shard's logprobs leave the runner.


class Leader:
    """The first shard's sampler. It broadcasts the tokens, and which scores are broken."""

    def __init__(self, sampler: Sampler, collective: SocketCollective) -> None:
        self._sampler = sampler
        self._collective = collective

    def sample(self, logits: Tensor, batch: Snapshot) -> SampleResult:
        result = self._sampler.sample(logits, batch)
        self._collective.broadcast(np.array(result.token_ids.tolist(), np.int32))
        return result

    def score(
        self, logits: Tensor, token_ids: Sequence[int], top: Sequence[int]
    ) -> list[Logprobs | None]:
        scores = self._sampler.score(logits, token_ids, top)
        self._collective.broadcast(np.array([score is not None for score in scores]))
        return scores


class Follower:
    """Any other shard's sampler. It ignores its own logits, and receives what the leader found."""

    def __init__(self, collective: SocketCollective) -> None:
        self._collective = collective

    def sample(self, logits: Tensor, batch: Snapshot) -> SampleResult:
        token_ids = self._collective.broadcast(np.empty(len(batch), np.int32))
        failed = np.flatnonzero(token_ids == NO_TOKEN).tolist()
        return SampleResult(token_ids, dict.fromkeys(failed, NOT_FINITE))

    def score(
        self, logits: Tensor, token_ids: Sequence[int], top: Sequence[int]
    ) -> list[Logprobs | None]:
        are_finite = self._collective.broadcast(np.empty(len(token_ids), np.bool_))
        return [_UNREPORTED if is_finite else None for is_finite in are_finite]
