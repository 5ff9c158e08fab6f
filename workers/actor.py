"""The Ray actor: a thin shell around one shard."""

import os

from samplepool.workers.messages import ShardInfo, ShardSpec, Step, StepResult


class ShardActor:
    """Numba is imported inside the methods, since the pool's process imports this module too."""

    def create_region(self) -> str:
        from samplepool.workers.shared_memory import create_region

        return create_region()

    def load(self, spec: ShardSpec, rank: int, region: str | None) -> ShardInfo:
        from samplepool.workers.shard import load_shard

        self._runner = load_shard(spec, rank, region)
        return self._runner.info

    def step(self, step: Step) -> StepResult:
        return self._runner.step(step)

    def pid(self) -> int:
        return os.getpid()
