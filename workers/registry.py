"""The back ends that there are. No other module of `workers` or `cluster` lists them."""

from importlib import import_module

from samplepool.sampling.errors import InvalidParameterError, needing_extra
from samplepool.workers.cpu.description import NativeCpu
from samplepool.workers.cuda.description import NativeCuda
from samplepool.workers.description import BackendDescription
from samplepool.workers.messages import ShardSpec
from samplepool.workers.model_files import guarding_files
from samplepool.workers.step.runner import Runner
from samplepool.workers.step.stage_runner import StageRunner
from samplepool.workers.transport.sockets import SocketCollective
from samplepool.workers.vllm.description import Vllm
from samplepool.workers.xla.description import Jax

# In the order in which `auto` prefers them.
BACKENDS: tuple[BackendDescription, ...] = (NativeCpu(), NativeCuda(), Jax(), Vllm())
# The model kernels that `samplepool check` holds the others to.
REFERENCE = BACKENDS[0]


def backend_names() -> list[str]:
    return list(dict.fromkeys(backend.name for backend in BACKENDS))


def canonical_name(name: str) -> str:
    """The name that an alias stands for. Any other text comes back as it is."""
    return next((backend.name for backend in BACKENDS if name in backend.aliases), name)


def matching_backends(
    name: str = "auto", device: str = "auto", *, dtype: str = "auto", devices_per_shard: int = 1
) -> list[BackendDescription]:
    """The back ends of that name that run on that device, best first. `auto` matches any.

    Raises InvalidParameterError if there is none, or if they all refuse the other two options.
    """
    named = [backend for backend in BACKENDS if name in ("auto", backend.name)]
    found = [backend for backend in named if device == "auto" or device in backend.extras]
    if not found:
        devices = " or ".join(own for backend in named for own in backend.extras)
        raise InvalidParameterError("backend", f"{name} runs on {devices}, and not on {device}")
    _check_dtype(found, dtype)
    if devices_per_shard == 1:
        return found
    found = [backend for backend in found if backend.drives_many_devices]
    if not found:
        able = " or ".join(backend.name for backend in BACKENDS if backend.drives_many_devices)
        raise InvalidParameterError("devices_per_shard", f"can exceed 1 only with backend {able}")
    return found


def narrowing_backend(option: str, name: str, device: str) -> BackendDescription:
    """The one among `matching_backends` that takes such an option, or InvalidParameterError."""
    able = next(backend for backend in BACKENDS if backend.has_narrow_arithmetic)
    if able not in matching_backends(name, device):
        problem = f"needs backend {able.name} on {' or '.join(able.extras)}; elsewhere use dtype"
        raise InvalidParameterError(option, problem)
    return able


def find_backend(name: str, device: str) -> BackendDescription:
    """The back end of that name on that device. The name `auto` gives the device's usual one."""
    return matching_backends(name, device)[0]


def load_shard(
    spec: ShardSpec, rank: int = 0, peers: str | SocketCollective | None = None, stage: int = 0
) -> Runner | StageRunner:
    """Load one model shard and its device's sampler, with no Ray.

    Several shards reach each other through `peers`: sockets, or the path of shared memory.
    """
    backend = find_backend(spec.backend, spec.device)
    # A node needs only the framework of its own back end, so that is imported only now.
    with needing_extra("backend", backend.extras[spec.device] or "", *backend.packages):
        module = import_module(backend.shard_module)
        with guarding_files(spec):
            runner: Runner | StageRunner = module.load(spec, rank, peers, stage)
    return runner


def _check_dtype(backends: list[BackendDescription], dtype: str) -> None:
    refusals = []
    for backend in backends:
        try:
            backend.check_dtype(dtype)
        except InvalidParameterError as refusal:
            refusals.append(refusal)
    if len(refusals) == len(backends):
        raise refusals[0]
