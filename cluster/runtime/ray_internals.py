"""Every private name of Ray's that samplepool uses. No other module may touch one.

Ray may change these in any release, so pyproject.toml allows only the releases that were tested.
Each name is looked up when it is needed, and a missing one raises a PoolError that says so.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import ray
from ray.job_config import JobConfig

from samplepool.cluster.errors import PoolError

TESTED_RAY = "2.61"

_CLUSTER_SWITCH = "ray._private.ray_constants:ENABLE_RAY_CLUSTER"
_ACCELERATOR_MANAGERS = {
    "cuda": "ray._private.accelerators:NvidiaGPUAcceleratorManager",
    "tpu": "ray._private.accelerators:TPUAcceleratorManager",
}


def free_resources_by_node() -> dict[str, dict[str, float]]:
    """Ray's public call gives only the sum over all nodes."""
    return dict(_find("ray._private.state:available_resources_per_node")())


def draining_nodes() -> dict[str, int]:
    """By node id, the Unix time in milliseconds at which it goes, or 0 if that is unknown."""
    return dict(_find("ray._private.state:state.get_draining_nodes")())


def count_accelerators(device: str) -> int:
    """The GPUs (`cuda`) or TPU chips (`tpu`) that this machine really has."""
    return int(_find(f"{_ACCELERATOR_MANAGERS[device]}.get_current_node_num_accelerators")())


def head_node_resource() -> str:
    """The resource that only a cluster's head has."""
    return str(_find("ray._common.constants:HEAD_NODE_RESOURCE_NAME"))


def address_of_auto() -> str | None:
    """The cluster that the address `auto` stands for."""
    address = _find("ray._private.services:get_ray_address_from_environment")("auto", None)
    return None if address is None else str(address)


def canonical_address(address: str) -> str:
    """Where Ray will connect to, given HOST:PORT. Raises ValueError for any other form."""
    return str(_find("ray._private.services:canonicalize_bootstrap_address")(address))


def heads_on_this_machine() -> set[str]:
    """The addresses of the heads that this machine's Ray nodes belong to."""
    find = _find("ray._private.services:find_gcs_addresses")
    find.cache_clear()
    return set(find())


def is_client_connected() -> bool:
    return bool(_find("ray.util.client:ray.is_connected")())


def job_config(search_working_directory: bool, search_also: Sequence[str] = ()) -> JobConfig:
    """Ray puts the working directory first on its workers' path, unless the job is a client's."""
    _require_argument(JobConfig, "_client_job")
    _require_argument(JobConfig, "_py_driver_sys_path")

    class UploadingJobConfig(JobConfig):
        def set_runtime_env(self, runtime_env: Any = None, validate: bool = False) -> None:
            # A hook may add one that names local files, and Ray uploads none for a client.
            if runtime_env:
                self._client_job = False
            super().set_runtime_env(runtime_env, validate)

    return UploadingJobConfig(
        _client_job=not search_working_directory, _py_driver_sys_path=list(search_also)
    )


def start_bare_head(**options: Any) -> None:
    """Start a head on loopback, with no autoscaler, dashboard or log monitor. They take seconds."""
    node = "ray._private.node:Node"
    with (
        _replaced(f"{node}.start_monitor", _do_nothing),
        _replaced(f"{node}.start_api_server", _do_nothing),
        _replaced(f"{node}.start_log_monitor", _do_nothing),
        without_dashboard_modules(),
        without_uv_hook(),
    ):
        try:
            ray.init(address="local", _node_ip_address="127.0.0.1", **options)
        except RuntimeError as error:  # That is how ray.init refuses an unknown argument.
            if "_node_ip_address" in str(error):
                raise _missing("the argument _node_ip_address of ray.init") from error
            raise


@contextmanager
def without_dashboard_modules() -> Iterator[None]:
    """Start nodes as a plain `pip install ray` does, even where `ray[default]` is installed.

    Each node's agent would otherwise spend seconds loading what only a dashboard uses.
    """
    with _replaced("ray._private.utils:get_dashboard_dependency_error", ImportError):
        yield


@contextmanager
def staying_on_loopback() -> Iterator[None]:
    """Stop Ray from swapping 127.0.0.1 for the machine's outward address.

    There is a variable for that, but Ray has read it already, when it was imported.
    """
    with _replaced(_CLUSTER_SWITCH, False):
        yield


@contextmanager
def without_uv_hook() -> Iterator[None]:
    """Under `uv run`, Ray would upload the working directory and build its environment anew."""
    with _replaced("ray._private.ray_constants:RAY_ENABLE_UV_RUN_RUNTIME_ENV", False):
        yield


@contextmanager
def connecting_once() -> Iterator[None]:
    """Ray would try 20 times, for minutes in all, to reach a port that is not a head's."""
    with _replaced("ray._private.ray_constants:NUM_REDIS_GET_RETRIES", 1):
        yield


@contextmanager
def keeping_default_cluster() -> Iterator[None]:
    """Ray would make a new cluster the one that every ray.init() on the machine joins."""
    with (
        _replaced("ray._private.utils:write_ray_address", _do_nothing),
        _replaced("ray._common.utils:reset_ray_address", _do_nothing),
    ):
        yield


@contextmanager
def printing_to_stderr() -> Iterator[None]:
    """Ray announces a dead worker on stdout, among the results, and has no option for that."""
    name = "ray._private.worker:print_to_stdstream"
    usual = _find(name)

    def to_stderr(data: dict[str, object], ignore_prefix: bool) -> None:
        usual({**data, "is_err": True}, ignore_prefix)

    with _replaced(name, to_stderr):
        yield


def _find(name: str) -> Any:
    """`name` is as in "package.module:Class.attribute"."""
    module, _, attributes = name.partition(":")
    try:
        found = import_module(module)
        for attribute in filter(None, attributes.split(".")):
            found = getattr(found, attribute)
    except (ImportError, AttributeError) as error:
        raise _missing(name.replace(":", ".")) from error
    return found


@contextmanager
def _replaced(name: str, value: object) -> Iterator[None]:
    usual = _find(name)
    module, _, attributes = name.partition(":")
    owner_name, _, attribute = attributes.rpartition(".")
    owner = _find(f"{module}:{owner_name}")
    setattr(owner, attribute, value)
    try:
        yield
    finally:
        setattr(owner, attribute, usual)


def _require_argument(function: Any, argument: str) -> None:
    if argument not in inspect.signature(function).parameters:
        raise _missing(f"the argument {argument} of {function.__name__}")


def _missing(what: str) -> PoolError:
    return PoolError(
        f"Ray {ray.__version__} lacks {what}, which samplepool needs; "
        f"install the Ray that it is tested with: pip install 'ray=={TESTED_RAY}.*'"
    )


def _do_nothing(*_: object, **__: object) -> None:
    pass
