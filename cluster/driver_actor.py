"""The Ray actor around a replica's driver. Its process imports little, and so starts quickly."""

from collections.abc import Sequence

from samplepool.cluster.driver import Driver
from samplepool.cluster.messages import Admit, Release, Report
from samplepool.cluster.remote import Actor
from samplepool.cluster.scheduler import Limits, Scheduler
from samplepool.cluster.shard_calls import NearShards, RemoteShards
from samplepool.sampling.batch import SamplingRequest
from samplepool.sampling.params import SamplingParams
from samplepool.workers.messages import Join, Step
from samplepool.workers.wire import Door, answer_calls


class DriverActor:
    def start(
        self, stages: Sequence[Sequence[Actor]], limits: Limits, timeout: float, near: bool
    ) -> None:
        self._limits, self._shards = limits, (NearShards if near else RemoteShards)(stages, timeout)
        # A replica that cannot run even one token should fail its start, and not someone's request.
        trial = Join(-1, SamplingRequest(SamplingParams.model_validate({}), [0]))
        for step in (Step(-1, 0, joined=[trial], new_blocks={-1: [1]}), Step(-1, 1, left=[-1])):
            self._shards.submit(step)
            self._shards.collect()

    def begin(self, epoch: int, in_flight: int) -> None:
        self._driver = Driver(Scheduler(self._limits, epoch), self._shards, in_flight)

    def open_door(self) -> Door:
        return answer_calls(self.step)

    def step(self, commands: Sequence[Admit | Release]) -> Report:
        return self._driver.step(commands)
