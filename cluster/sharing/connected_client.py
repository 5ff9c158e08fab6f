"""A front end for a pool that runs in another process. host.py is the other end."""

import functools
import pickle
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import Any, Self, cast

import ray

from samplepool.cluster.client import PoolClient
from samplepool.cluster.errors import PoolError
from samplepool.cluster.model.identity import ModelIdentity
from samplepool.cluster.model.prompts import AnyPrompt
from samplepool.cluster.model.served import InFlight, VersionName
from samplepool.cluster.model.tokenizer import Tokenizer
from samplepool.cluster.outputs import PoolStatus, RequestError
from samplepool.cluster.requests.admission import Admission
from samplepool.cluster.requests.state import RequestState
from samplepool.cluster.runtime.addresses import cluster_address
from samplepool.cluster.runtime.session import SESSION
from samplepool.cluster.sharing import connection
from samplepool.cluster.sharing.connection import PoolConnection
from samplepool.cluster.sharing.listing import KnownAddress, ListedPool, Locator
from samplepool.cluster.sharing.status_socket import local_pools
from samplepool.cluster.sharing.weights import offering
from samplepool.cluster.weights.sources import open_adapter_source, open_model_source
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.params import SamplingParams


class ConnectedClient:
    """See `client.PoolClient` for the methods.

    It checks and tokenizes its requests and makes their text. Its other calls become messages, and
    the pool's process makes them on its own client. Unless it `waits_for_start`, a pool that is
    still loading its model is a PoolError.
    """

    def __init__(self, locator: Locator, waits_for_start: bool = False) -> None:
        self._locator = locator
        self._session = ExitStack()
        self._making_admission = threading.Lock()
        self._made_admission: Admission | None = None
        timeout = None if waits_for_start else connection.QUICK_CALL_SECONDS
        self._connection = PoolConnection(locator, timeout)
        self._call = self._connection.call
        self.info = self._connection.welcome.info
        self._last_status: PoolStatus = self._connection.welcome.status

    @classmethod
    def by_name(cls, name: str, address: str | None) -> Self:
        """Join the cluster until `close`, and connect to its one pool of that name."""
        return cls.joining(address or _local_ray_of(name), lambda: ListedPool.named(name))

    @classmethod
    def joining(
        cls, address: str | None, locate: Callable[[], Locator], waits_for_start: bool = False
    ) -> Self:
        """Join the cluster until `close`, and connect to the pool that `locate` gives there."""
        with ExitStack() as session:
            session.enter_context(SESSION.joined(address))
            client = cls(locate(), waits_for_start)
            client._session = session.pop_all()
        return client

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._admission.rules.tokenizer

    @property
    def failure(self) -> RequestError | None:
        return self._connection.failure

    def connector(self) -> Callable[[], PoolClient]:
        if isinstance(self._locator, KnownAddress):
            return functools.partial(ConnectedClient, self._locator)
        address = ray.get_runtime_context().gcs_address
        return functools.partial(_connect_again, address, self._locator)

    def identity(self) -> ModelIdentity:
        return cast(ModelIdentity, self._call("identity"))

    def sampling_params(self, /, **fields: Any) -> SamplingParams:
        return self._admission.sampling_params(**fields)

    def admit(
        self,
        prompt: AnyPrompt,
        params: object,
        request_id: str | None,
        arrived: float | None = None,
        cancelled: threading.Event | None = None,
    ) -> RequestState:
        admission = self._admission
        try:
            return admission.admit(prompt, params, request_id, arrived, cancelled)
        except InvalidParameterError as error:
            if error.field not in ("lora", "device_kind"):
                raise
        self._call("sync")  # Another client may have loaded those weights just now.
        return admission.admit(prompt, params, request_id, arrived, cancelled)

    def submit(self, requests: Sequence[RequestState], wait: bool = True) -> Future[None] | None:
        return self._connection.requests.submit(requests, wait)

    def abandon(self, requests: Iterable[RequestState]) -> None:
        if self._connection.requests.abandon(requests):
            self._connection.tick_soon()

    def abort(self, request_id: str) -> bool:
        return bool(self._call("abort", request_id))

    def status(self) -> PoolStatus:
        status: PoolStatus = self._call("status", timeout=connection.QUICK_CALL_SECONDS)
        self._last_status = status
        return status

    def last_status(self) -> PoolStatus:
        with suppress(PoolError):
            self.status()
        return self._last_status

    def scale(self, replicas: int, wait: bool, group: str | None) -> None:
        self._call("scale", replicas, wait, group)

    def set_paused(self, paused: bool, in_flight: InFlight = "continue") -> None:
        self._call("set_paused", paused, in_flight)

    def update_weights(
        self, source: Any, version: VersionName, in_flight: InFlight, complete: bool
    ) -> str:
        host = self._connection.own_host
        with open_model_source(source) as incoming, offering(incoming, host) as offered:
            version = version() if callable(version) else version
            return str(self._call("update_weights", offered, version, in_flight, complete))

    def set_weight_version(self, version: str) -> None:
        self._call("set_weight_version", version)

    def load_lora(self, name: str, source: Any, config: Any, version: str | None) -> str:
        host = self._connection.own_host
        with open_adapter_source(source, config) as incoming, offering(incoming, host) as offered:
            return str(self._call("load_lora", name, offered, version))

    def unload_lora(self, name: str) -> None:
        self._call("unload_lora", name)

    def sleep(self, level: int) -> None:
        self._call("sleep", level)

    def wake_up(self, tags: Sequence[str] | None) -> None:
        self._call("wake_up", tags)

    def reset_prefix_cache(self) -> None:
        self._call("reset_prefix_cache")

    def call_resident(self, kind: type, settings: object, method: str, *arguments: object) -> Any:
        return self._call("call_resident", kind, settings, method, *arguments)

    def render_metrics(self, accept: str) -> tuple[bytes, str]:
        return cast(tuple[bytes, str], self._call("render_metrics", accept))

    def count_refusal(self, reason: str) -> None:
        self._connection.start_call("count_refusal", reason)

    def observe_job(self, expected: int, done: int, failed: int) -> None:
        self._connection.start_call("observe_job", expected, done, failed)

    def shut_down(self) -> None:
        self._locator.shut_down()

    def close(self) -> None:
        """Disconnect. The pool goes on, and aborts this client's requests."""
        with self._session:
            self._connection.close()
            if self._made_admission:
                self._made_admission.close()

    @property
    def _admission(self) -> Admission:
        """It is made on first use, since its tokenizer takes seconds to import."""
        with self._making_admission:
            if self._made_admission is None:
                self._made_admission = Admission(
                    _unpack_rules(self._call("admission_rules")),
                    served=lambda: self._connection.served,
                    # Front ends that each counted for themselves would give out the same seeds.
                    next_arrival=functools.partial(self._call, "next_arrival"),
                )
            return self._made_admission


def _unpack_rules(packed: bytes) -> Any:
    try:
        return pickle.loads(packed)
    except Exception as error:  # Unpickling may raise anything.
        advice = "install the pool's releases of transformers and tokenizers here"
        raise PoolError(f"cannot load the pool's tokenizer ({error!r}); {advice}") from error


def _connect_again(address: str, locator: Locator) -> ConnectedClient:
    return ConnectedClient.joining(address, lambda: locator, waits_for_start=True)


def _local_ray_of(pool_name: str) -> str | None:
    """Of several private Rays on this machine, `auto` could stand for any."""
    if ray.is_initialized() or cluster_address(None) or pool_name == "default":
        return None
    return next((pool.ray_address for pool in local_pools() if pool.name == pool_name), None)
