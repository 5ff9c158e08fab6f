"""The Ray actor: a thin shell around one shard."""

import sys
import sysconfig
from contextlib import nullcontext
from typing import Any

from samplepool.sampling.results import Tensor
from samplepool.workers.messages import Control, ShardInfo, ShardSpec, Step
from samplepool.workers.registry import load_shard
from samplepool.workers.transport.region import create_region
from samplepool.workers.transport.rpc import Endpoint, serve_replies
from samplepool.workers.transport.sockets import Address, PeerAddresses, SocketCollective, listen_on
from samplepool.workers.weights.hub_access import HubAccess


class ShardActor:
    """The pool calls `create_region` or `listen`, then `load`. The driver calls the rest."""

    def __init__(self) -> None:
        # Ray has put the user's folder first, even where the pool's process searches it last. A
        # timeit.py or a profile.py in it would break Numba or torch.
        sys.path.insert(0, sysconfig.get_path("stdlib"))

    def create_region(self) -> str:
        """The path of new memory, for a stage's shards to share."""
        return create_region()

    def listen(self, host: str) -> Address:
        """Open a port for the other shards of the stage."""
        self._listener = listen_on(host)
        return host, self._listener.getsockname()[1]

    def load(
        self,
        spec: ShardSpec,
        *,
        stage: int,
        rank: int,
        peers: str | PeerAddresses | None,
        hub: HubAccess | None,
    ) -> ShardInfo:
        """`peers` is a region's path, or where the stage's shards listen, or None for one shard.

        `hub` is None for a model that is a folder.
        """
        with hub.applied() if hub else nullcontext():
            if isinstance(peers, PeerAddresses):
                collective = SocketCollective(self._listener, peers, rank)
                self._runner = load_shard(spec, rank, collective, stage)
            else:
                self._runner = load_shard(spec, rank, peers, stage)
        return self._runner.info

    def open_endpoint(self) -> Endpoint:
        """Also take steps over a Unix socket, which costs far less than a Ray call."""
        return serve_replies(self._runner.replies)

    def step(self, step: Step, hidden: Tensor | None) -> Any:
        """The last stage gives a `StepResult`, and the others what `StageRunner.step` does."""
        return self._runner.step(step, hidden)

    def control(self, control: Control) -> int:
        return self._runner.control(control)

    def stage_weights(self, control: Control | None) -> str | None:
        """Returns why it failed. An error in the call itself then means that the shard is dead."""
        try:
            self._runner.stage(control)
        except Exception as error:
            return repr(error)
        return None
