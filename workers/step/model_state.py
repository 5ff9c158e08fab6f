"""Bring a shard's weights, adapters and memory to the state that the pool wants."""

import threading
from collections.abc import Iterator, Set
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from numpy.typing import NDArray

from samplepool.workers.backend import Backend
from samplepool.workers.host_memory import trim_heap
from samplepool.workers.messages import Control, ShardSpec
from samplepool.workers.model_files import guarding_files, open_weights
from samplepool.workers.models.weight import Weight
from samplepool.workers.weights.adapter import Adapter
from samplepool.workers.weights.quantized import Matrix, read_matrix
from samplepool.workers.weights.source import TensorHeader, WeightSource
from samplepool.workers.weights.spooled import SpooledSource, changed_tensors


class _Staged(NamedTuple):
    control: Control
    adapters: dict[int, Any]  # By slot. The store holds the staged weights itself.


class ModelState:
    """`apply` runs between steps. `stage` runs beside them, and makes the next `apply` brief."""

    def __init__(self, spec: ShardSpec, backend: Backend) -> None:
        self._spec = spec
        self._backend = backend
        self._lock = threading.Lock()
        self._loaded = Control(weights=spec.weights)  # What the device has, or had when it slept.
        self._sleep_level = 0
        self._staged: _Staged | None = None

    def stage(self, wanted: Control | None) -> None:
        """Read what `wanted` changes, in place of anything that was staged before."""
        with self._lock:
            self._discard()
            if wanted is None or self._sleep_level:
                return
            try:
                with self._source(wanted) as source:
                    self._backend.weights.stage(source, self._changed_tensors(wanted))
                    self._staged = _Staged(wanted, self._prepare_adapters(wanted, source))
            except BaseException:
                self._discard()
                raise

    def apply(self, wanted: Control) -> None:
        # A pause, say, does not wait for an update that is being staged.
        if wanted.sleep_level == self._sleep_level and _same_model(wanted, self._loaded):
            return
        with self._lock:
            if wanted.sleep_level:
                self._sleep(wanted.sleep_level)
            else:
                self._load(wanted)
            self._sleep_level = wanted.sleep_level

    def _sleep(self, level: int) -> None:
        self._discard()
        self._backend.weights.release(keep_on_host=level == 1)
        self._backend.release_cache()
        trim_heap()

    def _load(self, wanted: Control) -> None:
        backend = self._backend
        if self._staged and not _same_model(self._staged.control, wanted):
            self._discard()
        with self._source(wanted) as source:
            backend.weights.update(source, self._changed_tensors(wanted))
            if self._staged:
                adapters = self._staged.adapters
            else:
                adapters = self._prepare_adapters(wanted, source)
        if backend.adapters:
            for slot in self._loaded.adapters.keys() - wanted.adapters.keys():
                backend.adapters.install(slot, None)
            for slot, prepared in adapters.items():
                backend.adapters.install(slot, prepared)
        if self._sleep_level:
            backend.restore_cache()
        self._staged = None
        self._loaded = wanted

    def _discard(self) -> None:
        self._staged = None
        self._backend.weights.discard()

    def _changed_tensors(self, wanted: Control) -> frozenset[str]:
        if wanted.weights is None:
            return frozenset()
        return changed_tensors(self._loaded.weights, wanted.weights)

    def _prepare_adapters(self, wanted: Control, base: WeightSource) -> dict[int, Any]:
        store = self._backend.adapters
        keeps_weights = wanted.weights == self._loaded.weights and not self._sleep_level
        kept = self._loaded.adapters if keeps_weights else {}
        return {
            slot: store.prepare(Adapter(SpooledSource(tensors), base))
            for slot, tensors in wanted.adapters.items()
            if store and tensors != kept.get(slot)
        }

    @contextmanager
    def _source(self, wanted: Control) -> Iterator[WeightSource]:
        with ExitStack() as guards:
            yield _LazySource(replace(self._spec, weights=wanted.weights), guards)


def _same_model(first: Control, second: Control) -> bool:
    return first.weights == second.weights and first.adapters == second.adapters


class _LazySource:
    """It opens the weights on first use. The folder may have changed, and is seldom needed."""

    def __init__(self, spec: ShardSpec, guards: ExitStack) -> None:
        self._spec = spec
        self._guards = guards
        self._lock = threading.Lock()
        self._opened: WeightSource | None = None

    @property
    def names(self) -> Set[str]:
        return self._source.names

    @property
    def nbytes(self) -> int:
        return self._source.nbytes

    def header(self, name: str) -> TensorHeader:
        return self._source.header(name)

    def read(self, weight: Weight) -> NDArray[Any]:
        return self._source.read(weight)

    def read_matrix(self, weight: Weight) -> Matrix:
        return read_matrix(self._source, weight)

    def read_whole(self, name: str) -> NDArray[Any]:
        return self._source.read_whole(name)

    @property
    def _source(self) -> WeightSource:
        with self._lock:
            if self._opened is None:
                self._guards.enter_context(guarding_files(self._spec))
                _, self._opened = open_weights(self._spec)
            return self._opened
