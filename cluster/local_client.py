"""A pool that runs in this process. Here its parts are started and put together."""

import logging
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import ray

from samplepool.cluster.client import PoolClient, PoolInfo
from samplepool.cluster.config import PoolConfig
from samplepool.cluster.errors import naming_group
from samplepool.cluster.metrics import Metrics
from samplepool.cluster.model.description import ModelDescription
from samplepool.cluster.model.fingerprints import Fingerprints
from samplepool.cluster.model.identity import ModelIdentity, identify
from samplepool.cluster.model.prompts import AnyPrompt
from samplepool.cluster.model.served import InFlight, VersionName
from samplepool.cluster.model.tokenizer import Tokenizer
from samplepool.cluster.outputs import PoolStatus, RequestError
from samplepool.cluster.replicas.autoscaler import Autoscaler
from samplepool.cluster.replicas.borrowed_placement import BorrowedPlacer
from samplepool.cluster.replicas.drain_watch import DrainWatch
from samplepool.cluster.replicas.hardware import best_device, resolve_hardware
from samplepool.cluster.replicas.manager import ReplicaManager
from samplepool.cluster.replicas.placement import Placer, Reservations, RoomFinder
from samplepool.cluster.replicas.ray_replica import RayReplica
from samplepool.cluster.replicas.supervisor import ReplicaFactory
from samplepool.cluster.requests.admission import Admission
from samplepool.cluster.requests.rules import AdmissionRules
from samplepool.cluster.requests.state import RequestState
from samplepool.cluster.routing.dispatcher import DispatchPolicy
from samplepool.cluster.routing.engine import Engine
from samplepool.cluster.routing.groups import Group
from samplepool.cluster.runtime.session import SESSION, own_host, while_connected
from samplepool.cluster.sharing.connected_client import ConnectedClient
from samplepool.cluster.sharing.host import PoolHost
from samplepool.cluster.sharing.listing import KnownAddress, publish, published_pools
from samplepool.cluster.sharing.status_socket import LocalReport, StatusSocket
from samplepool.cluster.weights.updater import WeightUpdater
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.params import SamplingParams

logger = logging.getLogger("samplepool")


class LocalClient:
    """Starts a pool, and owns it until `close`. See `client.PoolClient` for the methods.

    `served_name` is what the metrics call the model, if a server has given it another name. Unless
    it `is_listed`, it gets no actor by which `Pool.connect` finds it.
    """

    def __init__(
        self, model: str, config: PoolConfig, served_name: str | None = None, is_listed: bool = True
    ) -> None:
        self._name = config.name
        self._served_name = served_name or model
        self._max_queued = config.max_queued_requests
        self._lock = threading.Lock()
        self._host: PoolHost | None = None
        self._residents: dict[type, Any] = {}
        with ExitStack() as cleanup:
            cleanup.callback(self._close_residents)
            self._metrics = Metrics(self._served_name, config.name)
            if config.metrics_port is not None:
                self._metrics.serve(config.metrics_host, config.metrics_port, cleanup)

            # A local Ray boots while the model's files are read.
            SESSION.acquire(config.address)
            cleanup.callback(SESSION.release)
            self._has_replicas = False
            if SESSION.is_local:
                cleanup.callback(StatusSocket(self._report).close)
            self._model = ModelDescription(model, config, _pick_device)
            own_ray = SESSION.connect(config.address)
            self._own_host = own_host()

            groups = _resolve_groups(self._model.group_configs, own_ray)
            policy = _dispatch_policy(config, groups)
            self._engine = engine = Engine(self._metrics, policy, self._model.weights_digest)
            self._replicas = ReplicaManager(
                model=model,
                config=config,
                engine=self._engine,
                metrics=self._metrics,
                groups=groups,
                make_replica=_replica_factory(self._model, groups, own_ray),
            )
            self._updater = WeightUpdater(
                model=self._model,
                config=config,
                groups=[group.config for group in groups],
                engine=engine,
                metrics=self._metrics,
                stage=self._replicas.stage,
                host=self._own_host,
            )
            cleanup.callback(self._updater.close)
            cleanup.callback(self._replicas.close)
            self._has_replicas = True
            self._replicas.start(self._model.max_model_len)

            # Only running replicas can tell their kind, and how long a request they can hold.
            kinds = [(group.kind, group.config) for group in groups]
            self._fingerprints = Fingerprints(kinds, self._model.fingerprint)
            self.info = PoolInfo(
                model=model,
                served_name=self._served_name,
                vocab_size=self._model.vocab_size,
                max_model_len=self._replicas.max_model_len,
                max_num_seqs=max(group.config.max_num_seqs for group in groups),
            )
            length = self.info.max_model_len
            rules = AdmissionRules.of(self._model, length, self._fingerprints, config.seed)
            self._admission = Admission(rules, served=lambda: engine.served)
            cleanup.callback(self._admission.close)
            self._load_lora_modules(config)

            if not own_ray:
                cleanup.callback(DrainWatch(self._replicas).close)
            if config.max_replicas:
                cleanup.callback(Autoscaler(config, self._replicas).close)
            cleanup.callback(self._close_host)
            # Nobody would connect to a nameless pool on a private Ray, so that one saves an actor.
            if is_listed and (not own_ray or "name" in config.model_fields_set):
                self._publish(cleanup)
            self._cleanup = cleanup.pop_all()

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._model.tokenizer

    @property
    def failure(self) -> RequestError | None:
        return self._engine.failure

    @property
    def host(self) -> PoolHost:
        """It starts to listen on first use."""
        with self._lock:
            self._engine.raise_if_failed()
            if self._host is None:
                self._host = PoolHost(
                    pool=self,
                    engine=self._engine,
                    admission=self._admission,
                    metrics=self._metrics,
                    max_queued=self._max_queued,
                    host=self._own_host,
                )
            return self._host

    def connector(self) -> Callable[[], PoolClient]:
        return partial(ConnectedClient, KnownAddress(self.host.address))

    def identity(self) -> ModelIdentity:
        return identify(self._model, self._fingerprints, self._engine.served)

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
        return self._admission.admit(prompt, params, request_id, arrived, cancelled)

    def submit(self, requests: Sequence[RequestState], wait: bool = True) -> None:
        self._engine.submit(requests, wait)

    def abandon(self, requests: Iterable[RequestState]) -> None:
        self._engine.abandon(requests)

    def abort(self, request_id: str) -> bool:
        return self._engine.abort(request_id)

    def status(self) -> PoolStatus:
        return self._replicas.status()

    def last_status(self) -> PoolStatus:
        return self.status()

    def scale(self, replicas: int, wait: bool, group: str | None) -> None:
        self._replicas.scale(replicas, wait, group)

    def set_paused(self, paused: bool, in_flight: InFlight = "continue") -> None:
        if paused:
            self._updater.pause(in_flight)
        else:
            self._engine.set_paused(False)

    def update_weights(
        self, source: Any, version: VersionName, in_flight: InFlight, complete: bool
    ) -> str:
        return self._updater.update_weights(source, version, in_flight, complete)

    def set_weight_version(self, version: str) -> None:
        self._updater.set_weight_version(version)

    def load_lora(self, name: str, source: Any, config: Any, version: str | None) -> str:
        if name == self._served_name:  # Over HTTP and in jobs, both are a `model`.
            raise InvalidParameterError("name", "is the model's own; give the adapter another")
        return self._updater.load_lora(name, source, config, version)

    def unload_lora(self, name: str) -> None:
        self._updater.unload_lora(name)

    def sleep(self, level: int) -> None:
        self._updater.sleep(level)

    def wake_up(self, tags: Sequence[str] | None) -> None:
        self._updater.wake_up(tags)

    def reset_prefix_cache(self) -> None:
        self._engine.reset_prefix_cache()

    def call_resident(self, kind: type, settings: object, method: str, *arguments: object) -> Any:
        with self._lock:
            if kind not in self._residents:
                self._engine.raise_if_failed()
                self._residents[kind] = kind(self, settings)
        return getattr(self._residents[kind], method)(*arguments)

    def render_metrics(self, accept: str) -> tuple[bytes, str]:
        return self._metrics.render(accept)

    def count_refusal(self, reason: str) -> None:
        self._metrics.count_refusal(reason)

    def observe_job(self, expected: int, done: int, failed: int) -> None:
        self._metrics.observe_job(expected, done, failed)

    def shut_down(self) -> None:
        self.close()

    def close(self) -> None:
        self._cleanup.close()

    def _publish(self, cleanup: ExitStack) -> None:
        name = self._name
        if name != "default" and name in published_pools().values():
            logger.warning("Another pool has the name %r, so Pool.connect can reach neither", name)
        cleanup.callback(while_connected, ray.kill, publish(name, self.host.address))

    def _close_host(self) -> None:
        if self._host:
            self._host.close()

    def _close_residents(self) -> None:
        for resident in list(self._residents.values()):
            resident.close()

    def _load_lora_modules(self, config: PoolConfig) -> None:
        for name, source in (config.lora_modules or {}).items():
            try:
                self.load_lora(name, source, None, None)
            except InvalidParameterError as error:
                raise InvalidParameterError("lora_modules", f"{name!r}: {error.problem}") from None

    def _report(self) -> LocalReport:
        status = self.status() if self._has_replicas else None
        return LocalReport(name=self._name, ray_address=SESSION.local_address, status=status)


def _pick_device(config: PoolConfig, model_problems: Mapping[str, str]) -> str:
    SESSION.connect(config.address)
    return best_device(config, model_problems)


def _resolve_groups(configs: Mapping[str, PoolConfig], own_ray: bool) -> list[Group]:
    groups = []
    for name, config in configs.items():
        with naming_group(name, len(configs)):
            groups.append(Group(name, resolve_hardware(config, own_ray)))
    return groups


def _replica_factory(
    model: ModelDescription, groups: Sequence[Group], own_ray: bool
) -> ReplicaFactory:
    reservations = Reservations([group.config for group in groups])
    placers: dict[Group, RoomFinder] = {}
    for group in groups:
        if group.config.placement_group is None:
            placers[group] = Placer(group.config, own_ray, reservations)
        else:
            placers[group] = BorrowedPlacer(group.config)

    def make_replica(group: Group, stop: threading.Event) -> RayReplica:
        return RayReplica(
            model=model,
            config=group.config,
            placer=placers[group],
            stop=stop,
            time_steps=len(groups) > 1,  # Only a choice between groups needs their speeds.
        )

    return make_replica


def _dispatch_policy(config: PoolConfig, groups: Sequence[Group]) -> DispatchPolicy:
    in_flight = max(group.config.steps_in_flight for group in groups)
    drafts = config.speculative_config.num_speculative_tokens if config.speculative_config else 0
    return DispatchPolicy(
        max_queued=config.max_queued_requests,
        max_retries=config.max_request_retries,
        max_unreported=(in_flight + 1) * (1 + drafts),
        batch_size=min(group.config.max_num_seqs for group in groups),
    )
