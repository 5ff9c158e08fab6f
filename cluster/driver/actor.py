"""The Ray actor around a replica's driver. Its process imports little, and so starts quickly."""

from collections.abc import Sequence

from samplepool.cluster.driver.loop import Driver
from samplepool.cluster.driver.scheduler import Limits, Scheduler
from samplepool.cluster.driver.shard_calls import NearShards, RemoteShards
from samplepool.cluster.messages import Admit, Release, Report
from samplepool.cluster.runtime.calls import Actor
from samplepool.sampling.batch import SamplingRequest
from samplepool.sampling.params import SamplingParams
from samplepool.workers.messages import Join, Step
from samplepool.workers.transport.rpc import Door, answer_calls

_TIMED_TOKENS, _TIMINGS = 64, 3


class DriverActor:
    def start(
        self, stages: Sequence[Sequence[Actor]], limits: Limits, timeout: float, near: bool
    ) -> None:
        self._limits, self._shards = limits, (NearShards if near else RemoteShards)(stages, timeout)
        # A replica that cannot run even one token should fail its start, and not someone's request.
        self._try(1)

    def time_steps(self, most_tokens: int) -> list[tuple[int, float]]:
        """The tokens and seconds of a small step and a large one, to route a first burst by."""
        limits = self._limits
        room = (limits.num_blocks - 1) * limits.block_size - 1
        sizes = 1, min(_TIMED_TOKENS, most_tokens, limits.max_tokens, room)
        return [(size, min(self._try(size) for _ in range(_TIMINGS))) for size in sizes]

    def begin(self, epoch: int, in_flight: int) -> None:
        self._driver = Driver(Scheduler(self._limits, epoch), self._shards, in_flight)

    def open_door(self) -> Door:
        return answer_calls(self.step)

    def step(self, commands: Sequence[Admit | Release]) -> Report:
        return self._driver.step(commands)

    def _try(self, tokens: int) -> float:
        trial = Join(-1, SamplingRequest(SamplingParams.model_validate({}), [0] * tokens))
        blocks = range(1, 2 + (tokens - 1) // self._limits.block_size)
        self._shards.submit(Step(-1, 0, (), [trial], {-1: list(blocks)}, {-1: tokens}))
        seconds = self._shards.collect().seconds
        self._shards.submit(Step(-1, 1, left=[-1]))
        self._shards.collect()
        return sum(seconds.values())
