"""A driver's two ways to its shards. See `driver.Shards`."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from samplepool.cluster.errors import PoolError
from samplepool.cluster.runtime.calls import Actor, Reply, await_replies, await_wires, call_wires
from samplepool.workers.messages import Step, StepResult, agreed
from samplepool.workers.transport.rpc import Wire


def named(stages: Sequence[Sequence[Actor]]) -> dict[str, Actor]:
    """Shards are numbered through the stages."""
    return {f"shard {n}": actor for n, actor in enumerate(x for stage in stages for x in stage)}


class RemoteShards:
    """Over Ray. Each stage's activations go to the next as Ray objects."""

    def __init__(self, stages: Sequence[Sequence[Actor]], timeout: float) -> None:
        self._stages, self._named = stages, named(stages)
        self._timeout = timeout
        self._in_flight: deque[list[Reply]] = deque()

    def submit(self, step: Step) -> None:
        replies: list[Reply] = []
        hidden: Sequence[Reply] = [None] * len(self._stages[0])
        for stage in self._stages[:-1]:
            pairs = zip(stage, hidden, strict=True)
            calls = (actor.step.options(num_returns=2).remote(step, x) for actor, x in pairs)
            hidden, figures = zip(*calls, strict=True)
            replies += figures
        replies += [a.step.remote(step, x) for a, x in zip(self._stages[-1], hidden, strict=True)]
        self._in_flight.append(replies)

    def collect(self) -> StepResult:
        replies, width = self._in_flight.popleft(), len(self._stages[0])
        values = await_replies(dict(zip(replies, self._named, strict=True)), self._timeout)
        result = _unanimous(values[-width:])
        if len(self._stages) == 1:
            return result
        stages = [value.seconds for value in values[::width]]
        seconds = {phase: sum(x.get(phase, 0) for x in stages) for phase in result.seconds}
        return replace(result, seconds=seconds, compilations=sum(x.compilations for x in values))

    def check(self) -> None:
        await_replies({a.pid.remote(): name for name, a in self._named.items()}, self._timeout)


class NearShards(RemoteShards):
    """Over wires, for a single stage that is all on the driver's node."""

    def __init__(self, stages: Sequence[Sequence[Actor]], timeout: float) -> None:
        super().__init__(stages, timeout)
        doors = await_replies({a.open_door.remote(): name for name, a in self._named.items()})
        self._wires = dict(zip(self._named, map(Wire, doors), strict=True))

    def submit(self, step: Step) -> None:
        call_wires(self._wires.values(), step)

    def collect(self) -> StepResult:
        return _unanimous(await_wires(self._wires, self._named, self._timeout))


def _unanimous(results: Sequence[StepResult]) -> StepResult:
    if any(other.tokens != results[0].tokens for other in results[1:]):
        raise PoolError("the shards drew different tokens")
    return agreed(results)
