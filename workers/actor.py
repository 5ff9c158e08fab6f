"""The Ray actor: a thin shell around one shard."""

from typing import Any

from samplepool.sampling.results import Tensor
from samplepool.workers.messages import ShardInfo, ShardSpec, Step
from samplepool.workers.transport.rpc import Door, answer_calls
from samplepool.workers.transport.sockets import Address, Mesh, Sockets, listen_on


class ShardActor:
    """Numba is imported inside the methods, since the pool's process imports this module too."""

    def create_region(self) -> str:
        from samplepool.workers.cpu.shared_memory import create_region

        return create_region()

    def listen(self, host: str) -> Address:
        self._listener = listen_on(host)
        return host, self._listener.getsockname()[1]

    def load(self, spec: ShardSpec, rank: int, meeting: str | Mesh | None, stage: int) -> ShardInfo:
        from samplepool.workers.registry import load_shard

        link = Sockets(self._listener, meeting, rank) if isinstance(meeting, Mesh) else meeting
        self._shard = load_shard(spec, rank, link, stage)
        return self._shard.info

    def open_door(self) -> Door:
        return answer_calls(self._shard.step)

    def step(self, step: Step, hidden: Tensor | None) -> Any:
        """The last stage gives a `StepResult`, and the others what `Relay.step` does."""
        return self._shard.step(step, hidden)
