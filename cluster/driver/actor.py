"""The Ray actor around a replica's driver. Its process imports little, and so starts quickly."""

from collections.abc import Sequence

from samplepool._integers import ceil_div
from samplepool.cluster.driver.limits import SchedulerLimits
from samplepool.cluster.driver.loop import Driver, Shards
from samplepool.cluster.driver.scheduler import Scheduler
from samplepool.cluster.driver.shard_calls import RayShards, SocketShards
from samplepool.cluster.messages import Command, Report
from samplepool.cluster.runtime.calls import Actor
from samplepool.sampling.batch import SamplingRequest
from samplepool.sampling.params import SamplingParams
from samplepool.workers.messages import Control, Join, StateMark, Step
from samplepool.workers.transport.rpc import Endpoint, serve_calls

_TRIAL = -1  # The epoch and the row of a trial step. No real one is negative.
_LARGE_TRIAL_TOKENS = 64
_TIMINGS = 3


class DriverActor:
    """The pool calls `start`, then `begin`, and then `step` for as long as the replica lives."""

    def start(
        self,
        stages: Sequence[Sequence[Actor]],
        limits: SchedulerLimits,
        *,
        step_timeout: float,
        use_sockets: bool,
    ) -> None:
        self._limits = limits
        self._shards: Shards = (SocketShards if use_sockets else RayShards)(stages, step_timeout)
        # A replica that cannot run even one token should fail its start, and not someone's request.
        self._trial_step(tokens=1)

    def time_steps(self, most_tokens: int) -> list[tuple[int, float]]:
        """The tokens and seconds of a small step and a large one, to route a first burst by."""
        limits = self._limits
        blocks = min(limits.num_blocks, limits.num_window_blocks or limits.num_blocks)
        cache_tokens = (blocks - 1) * limits.block_size
        large = min(_LARGE_TRIAL_TOKENS, most_tokens, limits.max_tokens, cache_tokens - 1)
        return [(size, min(self._trial_step(size) for _ in range(_TIMINGS))) for size in (1, large)]

    def begin(self, *, epoch: int, control: Control, steps_in_flight: int) -> None:
        """Take on the state that the pool wants, before the first request comes."""
        self._driver = Driver(Scheduler(self._limits, epoch), self._shards, steps_in_flight)
        self._driver.step([control])

    def open_endpoint(self) -> Endpoint:
        """Also take `step` calls over a Unix socket, which costs far less than a Ray call."""
        return serve_calls(self.step)

    def step(self, commands: Sequence[Command]) -> Report:
        return self._driver.step(commands)

    def _trial_step(self, tokens: int) -> float:
        """Prefill one row of this many tokens, and remove it again. Returns the seconds."""
        request = SamplingRequest(SamplingParams.model_validate({}), [0] * tokens)
        blocks = list(range(1, 1 + ceil_div(tokens, self._limits.block_size)))
        prefill = Step(
            epoch=_TRIAL,
            number=0,
            joined=[Join(row=_TRIAL, request=request)],
            new_blocks={_TRIAL: blocks},
            new_window_blocks={_TRIAL: blocks},
            new_states={_TRIAL: [StateMark(position=0, state=1)]},
            chunks={_TRIAL: tokens},
        )
        self._shards.submit(prefill)
        seconds = self._shards.collect().seconds
        self._shards.submit(Step(epoch=_TRIAL, number=1, left=[_TRIAL]))
        self._shards.collect()
        return sum(seconds.values())
