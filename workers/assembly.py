"""The steps of loading a shard that all back ends share."""

import pickle
from collections.abc import Callable

import numpy as np

from samplepool.sampling.plugins import Plugins
from samplepool.sampling.sampler import Sampler
from samplepool.sampling.vocabulary import Vocabulary
from samplepool.workers.backend import Backend
from samplepool.workers.messages import ShardSpec
from samplepool.workers.step.meter import StepMeter
from samplepool.workers.step.runner import Runner
from samplepool.workers.step.stage_runner import StageRunner
from samplepool.workers.transport.sockets import Address, SocketCollective, listen_on

_ADDRESS_BYTES = 300


def rendezvous(collective: SocketCollective) -> Address:
    """A free port on the first shard's node, for a framework's own collectives.

    All the shards of a stage must call this, and they all get the same address.
    """
    with listen_on(collective.host) as listener:
        own = f"{collective.host} {listener.getsockname()[1]}".encode().ljust(_ADDRESS_BYTES)
    host, port = collective.broadcast(np.frombuffer(own, np.uint8)).tobytes().decode().split()
    return host, int(port)


def assemble(
    spec: ShardSpec,
    stage: int,
    vocab_size: int,
    backend: Backend,
    make_sampler: Callable[[], Sampler],
    make_meter: Callable[[], StepMeter],
    runner_class: Callable[..., Runner] = Runner,
) -> Runner | StageRunner:
    """Put a runner around a loaded back end. Only the last stage of a pipeline gets a sampler.

    The meter is made after the sampler, so that it does not count the sampler's warm-up among the
    compilations.
    """
    if stage < spec.stages - 1:
        return StageRunner(spec, backend, make_meter())
    plugins = pickle.loads(spec.plugins) if spec.plugins else Plugins()
    vocabulary = spec.vocabulary or Vocabulary(vocab_size, vocab_size)
    sampler = make_sampler()
    return runner_class(
        spec,
        vocabulary=vocabulary,
        plugins=plugins,
        backend=backend,
        sampler=sampler,
        meter=make_meter(),
    )
