"""How a shard holds its weights, apart from the forward pass that uses them."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Set
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

from samplepool.workers.models.architecture import Architecture
from samplepool.workers.models.weight import Weight
from samplepool.workers.weights.checkpoint import refuse_unread
from samplepool.workers.weights.quantized_layout import matrix_name
from samplepool.workers.weights.source import WeightReader, WeightSource, check_weight

# Heads that training puts beside the language model's own: TRL's for values, and GPT-2's second.
SIDE_HEADS = ("v_head.", "multiple_choice_head.")

Unit = TypeVar("Unit", bound=Hashable)  # Weights that the device holds as one array.
Prepared = TypeVar("Prepared")  # A unit's values in the device's layout, but in the host's memory.


class WeightStore(ABC, Generic[Unit, Prepared]):
    """One shard's weights, in its device's memory and in the layout that its kernels read.

    A back end declares the weights that its forward pass needs, and then calls `fill`. `stages`
    is the length of the pipeline, whose other stages hold the layers that this store does not.

    No method compiles anything or touches the KV cache. Only `stage` may be called during a step.
    If a read fails in any other, the shard is unusable.
    """

    def __init__(self, model: Architecture, stages: int, threads: int = 1) -> None:
        self._is_ignored = model.ignores
        self._has_every_layer = stages == 1
        self._threads = threads
        self._parts: dict[Unit, tuple[Weight, ...]] = {}
        self._absent: set[Unit] = set()  # Those that are not on the device.
        self._staged: dict[Unit, Prepared] = {}
        self._offloaded: dict[Unit, Prepared] = {}

    @property
    def names(self) -> frozenset[str]:
        """The tensors of which it holds a slice."""
        return frozenset(weight.name for parts in self._parts.values() for weight in parts)

    @property
    def is_filled(self) -> bool:
        return not self._absent

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The memory that the weights take, over all of the shard's devices."""

    def fill(self, source: WeightSource) -> None:
        """Read every declared weight from `source`, in place of any that the store holds.

        Raises InvalidParameterError, before it changes anything, if the source's tensors are not
        the model's.
        """
        for parts in self._parts.values():
            for weight in parts:
                check_weight(source, weight)
        if self._has_every_layer:  # Otherwise the pool checks this, over all the stages.
            refuse_unread(self.unread(source))
        self.discard()
        self.update(source, self.names)

    def stage(self, source: WeightReader, names: Set[str]) -> None:
        """Do the slow part of `update` ahead of it, while the old weights go on serving."""
        self.discard()
        self._staged = dict(self._prepare_each(self._holding(names), source))

    def discard(self) -> None:
        """Drop what has been staged."""
        self._staged = {}

    def update(self, source: WeightReader, names: Set[str]) -> None:
        """Replace the tensors that have these names, and bring back what has been released."""
        changed = self._holding(names)
        self._absent.update(changed)
        ready = self._offloaded
        for unit in changed:
            ready.pop(unit, None)
        ready |= self._staged
        self.discard()
        while ready:
            self._place(*ready.popitem())
        missing = [unit for unit in self._parts if unit in self._absent]
        for unit, prepared in self._prepare_each(missing, source):
            self._place(unit, prepared)

    def release(self, keep_on_host: bool) -> None:
        """Give the device's memory back, until the next `update`."""
        if not keep_on_host:
            self._offloaded.clear()
        for unit in self._parts.keys() - self._absent:
            if keep_on_host and (copy := self._copy_to_host(unit)) is not None:
                self._offloaded[unit] = copy
            self._absent.add(unit)
            self._free(unit)

    def unread(self, source: WeightSource) -> frozenset[str]:
        """The source's tensors that some stage has to read, and that this one does not."""
        others = (name for name in source.names - self.names if not name.startswith(SIDE_HEADS))
        return frozenset(name for name in others if not self._is_ignored(name))

    def _declare(self, unit: Unit, parts: Iterable[Weight]) -> None:
        self._parts[unit] = tuple(parts)
        self._absent.add(unit)

    def _holding(self, names: Set[str]) -> list[Unit]:
        names = {*names, *map(matrix_name, names)}  # A quantized matrix has several tensors.
        return [unit for unit, parts in self._parts.items() if any(x.name in names for x in parts)]

    def _prepare_each(
        self, units: list[Unit], source: WeightReader
    ) -> Iterator[tuple[Unit, Prepared]]:
        """With one thread, each is read only once the one before it has been taken."""

        def prepare(unit: Unit) -> tuple[Unit, Prepared]:
            return unit, self._prepare(unit, source)

        if self._threads == 1:
            yield from map(prepare, units)
            return
        with ThreadPoolExecutor(self._threads, "samplepool-weights") as threads:
            yield from threads.map(prepare, units)

    def _place(self, unit: Unit, prepared: Prepared) -> None:
        self._install(unit, prepared)
        self._absent.discard(unit)

    @abstractmethod
    def _prepare(self, unit: Unit, source: WeightReader) -> Prepared:
        """It must leave alone whatever a running step uses."""

    @abstractmethod
    def _install(self, unit: Unit, prepared: Prepared) -> None:
        """Make the forward pass use these values."""

    @abstractmethod
    def _free(self, unit: Unit) -> None: ...

    def _copy_to_host(self, unit: Unit) -> Prepared | None:
        """None on a device that has no memory but the host's."""
        return None
