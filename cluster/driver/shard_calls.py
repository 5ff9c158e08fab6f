"""A driver's two ways to its shards. See `loop.Shards` for the methods."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from samplepool.cluster.errors import PoolError
from samplepool.cluster.runtime.calls import (
    Actor,
    Reply,
    await_replies,
    await_rpc_replies,
    call_all,
)
from samplepool.workers.messages import Control, Step, StepResult, merge_results, merge_stages
from samplepool.workers.transport.rpc import RpcClient


def name_shards(stages: Sequence[Sequence[Actor]]) -> dict[str, Actor]:
    """Each shard by the name that errors give it. They are numbered through the stages."""
    return {f"shard {number}": actor for number, actor in enumerate(chain.from_iterable(stages))}


class _ShardActors:
    """The calls that are rare enough to go over Ray wherever the shards are."""

    def __init__(self, stages: Sequence[Sequence[Actor]], timeout: float) -> None:
        self._actors = name_shards(stages)
        self._timeout = timeout

    def control(self, control: Control) -> None:
        calls = {actor.control.remote(control): name for name, actor in self._actors.items()}
        numbers = await_replies(calls, self._timeout)
        if set(numbers) != {control.number}:
            raise PoolError(f"the shards answered control message {control.number} with {numbers}")

    def check(self) -> None:
        pings = {actor.pid.remote(): name for name, actor in self._actors.items()}
        await_replies(pings, self._timeout)


class RayShards(_ShardActors):
    """Steps go over Ray. Each stage's activations reach the next stage as Ray objects."""

    def __init__(self, stages: Sequence[Sequence[Actor]], timeout: float) -> None:
        super().__init__(stages, timeout)
        self._stages = stages
        self._in_flight: deque[list[Reply]] = deque()  # Each step's reply from every shard.

    def submit(self, step: Step) -> None:
        *earlier_stages, last_stage = self._stages
        replies: list[Reply] = []
        hidden: list[Reply] = [None] * len(last_stage)  # By rank.
        for stage in earlier_stages:
            for rank, actor in enumerate(stage):
                hidden[rank], result = actor.step.options(num_returns=2).remote(step, hidden[rank])
                replies.append(result)
        for rank, actor in enumerate(last_stage):
            replies.append(actor.step.remote(step, hidden[rank]))
        self._in_flight.append(replies)

    def collect(self) -> StepResult:
        replies = dict(zip(self._in_flight.popleft(), self._actors, strict=True))
        results: list[StepResult] = await_replies(replies, self._timeout)
        shards_per_stage = len(self._stages[0])
        merged = _merge_checked(results[-shards_per_stage:])
        if len(self._stages) == 1:
            return merged
        merged = merge_stages(merged, results[:-shards_per_stage:shards_per_stage])
        return replace(merged, compilations=sum(result.compilations for result in results))


class SocketShards(_ShardActors):
    """Steps go over Unix sockets. That takes a single stage, which is all on the driver's node."""

    def __init__(self, stages: Sequence[Sequence[Actor]], timeout: float) -> None:
        super().__init__(stages, timeout)
        calls = {actor.open_endpoint.remote(): name for name, actor in self._actors.items()}
        clients = map(RpcClient, await_replies(calls))
        self._clients = dict(zip(self._actors, clients, strict=True))

    def submit(self, step: Step) -> None:
        call_all(self._clients.values(), step)

    def collect(self) -> StepResult:
        return _merge_checked(await_rpc_replies(self._clients, self._actors, self._timeout))


def _merge_checked(results: Sequence[StepResult]) -> StepResult:
    if any(other.tokens != results[0].tokens for other in results[1:]):
        raise PoolError("the shards drew different tokens")
    return merge_results(results)
