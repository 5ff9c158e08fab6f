"""The Ray actor: a thin shell around one shard."""

from typing import Any

from samplepool.sampling.results import Tensor
from samplepool.workers.messages import ShardInfo, ShardSpec, Step


class ShardActor:
    """Numba is imported inside the methods, since the pool's process imports this module too."""

    def create_region(self) -> str:
        from samplepool.workers.shared_memory import create_region

        return create_region()

    def load(self, spec: ShardSpec, rank: int, region: str | None, stage: int) -> ShardInfo:
        from samplepool.workers.shard import load_shard

        self._shard = load_shard(spec, rank, region, stage)
        return self._shard.info

    def step(self, step: Step, hidden: Tensor | None) -> Any:
        """The last stage gives a `StepResult`, and the others what `Relay.step` does."""
        return self._shard.step(step, hidden)
