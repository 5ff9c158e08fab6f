"""Changes of what a pool serves: read and check, stage on every shard, then switch.

Until the switch nothing has changed, so any fault before it leaves the old weights serving. From
the switch on, a shard either has the new weights or is restarted with them.
"""

import hashlib
import itertools
import json
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samplepool.cluster.config import PoolConfig, check_label
from samplepool.cluster.errors import PoolError
from samplepool.cluster.metrics import Metrics
from samplepool.cluster.model.description import ModelDescription
from samplepool.cluster.model.served import (
    FINGERPRINT_DIGITS,
    InFlight,
    LoadedAdapter,
    Served,
    VersionName,
    WeightVersion,
    check_in_flight,
)
from samplepool.cluster.routing.engine import Engine
from samplepool.cluster.routing.wanted_state import with_model
from samplepool.cluster.weights.peft import read_adapter
from samplepool.cluster.weights.sources import arrays_of, open_adapter_source, open_model_source
from samplepool.cluster.weights.spool import KeptTensor, Spool
from samplepool.cluster.weights.updates import describe_tensors, read_update
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.messages import Control
from samplepool.workers.registry import find_backend
from samplepool.workers.weights.digests import ModelChangedError
from samplepool.workers.weights.spooled import SpooledSource, SpooledWeights

_PARTS = ("weights", "kv_cache")  # What vLLM's `wake_up` can wake one by one.


class WeightUpdater:
    """See `Pool` for the methods. Sources may be read side by side, and changes go one at a time.

    `groups` has each group's config, with its device and back end settled.
    `stage` is `ReplicaManager.stage`, and `host` is where the shards can reach this process.
    """

    def __init__(
        self,
        *,
        model: ModelDescription,
        config: PoolConfig,
        groups: Sequence[PoolConfig],
        engine: Engine,
        metrics: Metrics,
        stage: Callable[[Control | None], None],
        host: str,
    ) -> None:
        self._model = model
        self._config = config
        self._groups = groups
        has_halves = any(group.dtype == "float16" for group in groups)
        self._held_as = "float16" if has_halves else "float32"
        self._engine = engine
        self._metrics = metrics.weights
        self._stage = stage
        self._host = host
        self._change_lock = threading.Lock()
        self._spool_lock = threading.Lock()
        self._opened_spool: Spool | None = None
        self._sleeping_parts: set[str] = set()

    def update_weights(
        self, source: Any, version: VersionName, in_flight: InFlight, complete: bool
    ) -> str:
        with self._metrics.counting("weights"):
            check_in_flight(in_flight)
            self._require_updatable()
            self._check_version(None if callable(version) else version)
            with self._metrics.timing("read"), open_model_source(source) as incoming:
                given = read_update(
                    incoming, self._model.tensors, self._spool, complete, self._held_as
                )
            if callable(version):
                version = version()
                self._check_version(version)
            with self._changing() as served:
                weights = self._merge(served.weights, given, version)
                self._switch(replace(served, weights=weights), None, in_flight)
        return str(weights.version)

    def set_weight_version(self, version: str) -> None:
        check_label("version", version)
        with self._changing() as served:
            weights = replace(served.weights, version=version)
            self._switch(replace(served, weights=weights), None, "continue")

    def load_lora(self, name: str, source: Any, config: Any, version: str | None) -> str:
        with self._metrics.counting("adapter"):
            check_label("name", name)
            self._check_version(version)
            self._slot_for(name, self._engine.served)  # Before a slow download.
            tensors = self._model.tensors
            with self._metrics.timing("read"), open_adapter_source(source, config) as incoming:
                kept = read_adapter(
                    incoming,
                    tensors,
                    self._spool,
                    max_rank=self._config.max_lora_rank,
                    held_as=self._held_as,
                    is_served=self._is_served,
                )
            described = json.dumps(describe_tensors(kept, tensors), sort_keys=True)
            adapter = self._version(hashlib.sha256(described.encode()).hexdigest(), kept, version)
            with self._changing() as served:
                loaded = LoadedAdapter(self._slot_for(name, served), adapter)
                adapters = {**served.adapters, name: loaded}
                self._switch(replace(served, adapters=adapters), name, "finish")
        return str(adapter.version)

    def unload_lora(self, name: str) -> None:
        check_label("name", name)
        with self._changing() as served:
            served.require(name, "name")
            others = {own: adapter for own, adapter in served.adapters.items() if own != name}
            self._switch(replace(served, adapters=others), name, "finish")

    def sleep(self, level: int) -> None:
        if type(level) is not int or level not in (1, 2):
            raise InvalidParameterError("level", "should be 1 or 2")
        for group in self._groups:
            backend = find_backend(group.backend, group.device)
            if problem := backend.sleep_problem(group.device, self._model.tensors.config):
                raise InvalidParameterError("backend", problem)
        with self._changing():
            self._sleeping_parts = set(_PARTS)
            self._set_sleep_level(max(level, self._engine.sleep_level))

    def wake_up(self, tags: Sequence[str] | None) -> None:
        """An update needs no waking, so nothing comes back until all parts are asked for."""
        parts = _PARTS if tags is None else tags
        if not (isinstance(parts, list | tuple) and all(part in _PARTS for part in parts)):
            raise InvalidParameterError("tags", f"should be a list of {' and '.join(_PARTS)}")
        with self._changing():
            self._sleeping_parts.difference_update(parts or _PARTS)
            if self._engine.sleep_level and not self._sleeping_parts:
                self._require_weights_to_wake_with()
                self._set_sleep_level(0)

    def pause(self, in_flight: InFlight) -> None:
        check_in_flight(in_flight)
        # Otherwise it must not wait: an update may be waiting for the very requests that it ends.
        with self._changing() if in_flight == "finish" else nullcontext():
            self._engine.set_paused(True, in_flight)

    def close(self) -> None:
        with self._spool_lock:
            if self._opened_spool:
                self._opened_spool.close()

    @property
    def _spool(self) -> Spool:
        """Most pools never need one."""
        with self._spool_lock:
            self._engine.raise_if_failed()
            self._opened_spool = self._opened_spool or Spool(self._host)
            return self._opened_spool

    @contextmanager
    def _changing(self) -> Iterator[Served]:
        """What is served now. Holding it keeps its tensors, for shards that still read them."""
        with self._change_lock:
            self._engine.raise_if_failed()
            yield self._engine.served

    def _require_weights_to_wake_with(self) -> None:
        """A trainer may have saved over the folder. Waking would then end every replica."""
        if self._engine.served.weights.spooled:
            return
        try:
            with self._model.reading_weights():
                pass
        except ModelChangedError as error:
            problem = f"the pool stays asleep, since {error.cause}"
            raise PoolError(f"{problem}; call update_weights before wake_up") from None

    def _set_sleep_level(self, level: int) -> None:
        self._engine.set_sleep_level(level)
        self._metrics.sleep_level.set(level)

    def _require_updatable(self) -> None:
        for group in self._groups:
            backend = find_backend(group.backend, group.device)
            if problem := backend.update_problem(self._model.tensors.config):
                raise InvalidParameterError("source", problem)

    def _check_version(self, version: str | None) -> None:
        if version is not None:
            check_label("version", version)

    def _switch(self, served: Served, adapter: str | None, in_flight: InFlight) -> None:
        try:
            with self._metrics.timing("stage"):
                self._stage(with_model(Control(), served))
            self._engine.switch(served, adapter, in_flight)
        except BaseException:
            self._stage(None)
            raise
        finally:
            now = self._engine.served
            self._metrics.show(now.weights.version, len(now.adapters))

    def _merge(
        self, old: WeightVersion, given: Mapping[str, KeptTensor], version: str | None
    ) -> WeightVersion:
        kept = {**old.kept, **given}
        original = old.spooled.original.difference(given) if old.spooled else frozenset()
        if missing := self._model.tensors.headers.keys() - kept.keys():
            # Only at a first update. From then on the pool does not depend on its folder.
            kept |= self._copy_from_folder(missing)
            original = frozenset(missing)
        digest = self._model.digest_with(describe_tensors(kept, self._model.tensors))
        return self._version(digest, kept, version, original)

    def _copy_from_folder(self, names: Iterable[str]) -> dict[str, KeptTensor]:
        try:
            with self._model.reading_weights() as folder:
                return {name: self._spool.add(values) for name, values in arrays_of(folder, names)}
        except ModelChangedError as error:
            problem = f"has only some of the tensors, and {error.cause}; send them all"
            raise InvalidParameterError("source", problem) from None

    def _version(
        self,
        digest: str,
        kept: Mapping[str, KeptTensor],
        version: str | None,
        original: frozenset[str] = frozenset(),
    ) -> WeightVersion:
        spooled = SpooledWeights(
            digest=digest,
            spool=self._spool.address,
            tensors={name: one.tensor for name, one in kept.items()},
            config=self._model.tensors.config,
            original=original,
        )
        name = version or digest[:FINGERPRINT_DIGITS]
        return WeightVersion(digest=digest, version=name, spooled=spooled, kept=kept)

    def _is_served(self, name: str, values: NDArray[Any]) -> bool:
        if name not in self._model.tensors.headers:  # It is quantized, under other names.
            return False
        weights = self._engine.served.weights
        if weights.spooled:
            return np.array_equal(SpooledSource(weights.spooled).read_whole(name), values)
        with suppress(ModelChangedError), self._model.reading_weights() as folder:
            return np.array_equal(folder.read_whole(name), values)
        return False

    def _slot_for(self, name: str, served: Served) -> int:
        if name in served.adapters:
            return served.adapters[name].slot
        most = self._config.adapter_slots
        if len(served.adapters) >= most:
            advice = (
                "unload one, or raise it" if most else "start the pool with max_loras=1 or more"
            )
            raise InvalidParameterError(
                "max_loras", f"is {most}, so {name!r} has no room; {advice}"
            )
        taken = {adapter.slot for adapter in served.adapters.values()}
        return next(slot for slot in itertools.count(1) if slot not in taken)
