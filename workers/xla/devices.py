"""Start JAX on the devices that were asked for, and join the other shards in one mesh."""

import functools
import glob
import importlib.metadata
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from samplepool.sampling.disk_cache import cache_root
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.assembly import rendezvous
from samplepool.workers.messages import ShardSpec
from samplepool.workers.progress import progress
from samplepool.workers.transport.sockets import SocketCollective
from samplepool.workers.xla.split import AXIS

_GRAPHS_VERSION = 1  # Raise it with any change to the graphs' bits.
_TPU_FILES = "/dev/accel[0-9]*", "/dev/vfio/[0-9]*"
_CHIP_BOUNDS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1", 8: "2,4,1"}
_CACHE_BYTES = 8 << 30
_SHUTDOWN_SECONDS = 5  # How long a shard that exits waits for the others to do so.


def platform_for(device: str) -> str:
    """JAX_PLATFORMS=cpu lets a node with no TPU stand in for one, to rehearse a deployment."""
    asked = device == "tpu" and os.environ.get("JAX_PLATFORMS") == "cpu"
    return "cpu" if asked and not any(glob.glob(pattern) for pattern in _TPU_FILES) else device


def open_mesh(spec: ShardSpec, collective: SocketCollective | None) -> Mesh:
    """One mesh over the devices of all the stage's shards, which must all call this.

    It starts with a device of the first shard. Raises InvalidParameterError if JAX does not find
    the devices that the spec asks for.
    """
    if spec.device not in ("cpu", "tpu"):
        raise InvalidParameterError("device", f"the jax back end has no {spec.device!r} shards")
    # Left to itself JAX falls back to the CPU, or takes a host's TPU from its rightful user.
    jax.config.update("jax_platforms", "tpu,cpu" if spec.device == "tpu" else "cpu")
    if spec.device == "cpu":
        os.environ["PJRT_NPROC"] = str(spec.threads)
        if collective or spec.devices > jax.config.values["jax_num_cpu_devices"]:
            with suppress(RuntimeError):  # JAX has started already. The count is checked below.
                jax.config.update("jax_num_cpu_devices", spec.devices)
    if collective:
        _join(collective)
    elif spec.device == "tpu":
        os.environ.update(standing_alone(os.environ))
    devices = _devices(spec)
    if collective:  # TPU hosts are numbered by their place in the slice, and not by our ranks.
        first = collective.broadcast(np.array([jax.process_index(spec.device)]))[0]
        start = [device.process_index for device in devices].index(first)
        devices = devices[start:] + devices[:start]
    return Mesh(np.array(devices), (AXIS,))


def standing_alone(environment: Mapping[str, str]) -> dict[str, str]:
    """Settings that keep libtpu from waiting for the other hosts of this one's slice.

    Ray makes them only for a worker with one or two chips. libtpu knows each under two names.
    """
    settings = {"TPU_HOST_BOUNDS": "1,1,1", "TPU_PROCESS_BOUNDS": "1,1,1"}
    visible = environment.get("TPU_VISIBLE_CHIPS")
    if visible and (bounds := _CHIP_BOUNDS.get(len(visible.split(",")))):
        settings |= {"TPU_CHIPS_PER_HOST_BOUNDS": bounds, "TPU_CHIPS_PER_PROCESS_BOUNDS": bounds}
        # libtpu takes four chips for a whole host, and would lock out the host's other four.
        settings["ALLOW_MULTIPLE_LIBTPU_LOAD"] = "1"
    if "TPU_WORKER_HOSTNAMES" in environment:  # Kubernetes lists the whole slice.
        settings |= {"TPU_WORKER_HOSTNAMES": "localhost", "TPU_WORKER_ID": "0"}
    if "TPU_PROCESS_ADDRESSES" in environment:
        port = environment.get("TPU_PROCESS_PORT", "8471")
        settings["TPU_PROCESS_ADDRESSES"] = f"localhost:{port}"
    return settings


def device_kind(mesh: Mesh, dtype: np.dtype[Any]) -> str:
    """See `ShardInfo.device_kind`: everything but the model that decides the bits."""
    device = mesh.local_devices[0]
    software = f"jax{importlib.metadata.version('jaxlib')}"
    if device.platform == "cpu":
        from llvmlite.binding import get_host_cpu_name

        hardware = f"cpu-{get_host_cpu_name()}"
    else:  # Nobody has measured whether the mesh's size changes a TPU's bits.
        chip = device.device_kind.lower().removeprefix("tpu").replace(" ", "")
        hardware = f"tpu-{chip}-x{mesh.size}"
        with suppress(importlib.metadata.PackageNotFoundError):
            software += f"-libtpu{importlib.metadata.version('libtpu')}"
    return f"{hardware}-{dtype.name}-{software}-graphs{_GRAPHS_VERSION}"


def keep_compilations(kind: str) -> None:
    """Keep compiled graphs on disk, unless JAX has been told where to."""
    if jax.config.values["jax_compilation_cache_dir"] or not (root := cache_root("xla")):
        return
    jax.config.update("jax_compilation_cache_dir", str(root / kind))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # Only with a limit does JAX lock the folder, which shards that start together need.
    jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)


def _join(collective: SocketCollective) -> None:
    """Start JAX's distributed runtime, with the first shard as its coordinator."""
    progress("waiting for the other shards")
    host, port = rendezvous(collective)
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    jax.distributed.initialize(
        address,
        collective.size,
        collective.rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        shutdown_timeout_seconds=_SHUTDOWN_SECONDS,
    )
    _bind_cpu_collectives(collective.host)


def _bind_cpu_collectives(host: str) -> None:
    """Make Gloo listen on `host`. JAX has no option for this, and would use the machine's name."""
    from jax._src import distributed, xla_bridge
    from jaxlib import _jax

    assert distributed.global_state.client is not None
    gloo = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=host)
    make_client = functools.partial(xla_bridge.make_cpu_client, gloo)
    xla_bridge.register_backend_factory("cpu", make_client, fail_quietly=False)


def _devices_per_chip(devices: list[Any]) -> int:
    """A TPU v7x chip shows as two devices, which have the same place in the slice."""
    if devices[0].platform != "tpu":
        return 1
    return len(devices) // len({tuple(device.coords) for device in devices})


def _devices(spec: ShardSpec) -> list[Any]:
    try:
        devices = jax.devices(spec.device)
        own = jax.local_devices(backend=spec.device)
    except RuntimeError as error:
        reason = " ".join(str(error).split(" (set JAX_PLATFORMS")[0].split())[:300]
        problem = f"JAX finds no {spec.device} here (TPUs need pip install '.[tpu]'): {reason}"
        raise InvalidParameterError("device", problem) from None
    per_chip = _devices_per_chip(own)
    wanted = spec.shards * spec.devices * per_chip
    if len(devices) == wanted and len(own) == spec.devices * per_chip:
        return list(mesh_utils.create_device_mesh((wanted,), devices))  # Neighbours side by side.
    if spec.shards == 1 and len(devices) == len(own) > wanted:
        return list(own[:wanted])
    problem = (
        f"{spec.shards} shards of {spec.devices} were asked for, and JAX finds {len(own)} "
        f"{spec.device} devices for this shard and {len(devices)} in all; "
        "a TPU slice needs one shard on each host, with all of that host's devices"
    )
    raise InvalidParameterError("devices_per_shard", problem)
