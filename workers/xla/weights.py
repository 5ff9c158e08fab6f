"""A shard's weights on a mesh. A host reads only its own devices' slices."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

from samplepool.workers.messages import ShardSpec
from samplepool.workers.progress import progress
from samplepool.workers.weights.source import WeightReader
from samplepool.workers.weights.store import WeightStore
from samplepool.workers.xla.pieces import Parameter, Piece
from samplepool.workers.xla.plan import XlaPlan
from samplepool.workers.xla.split import AXIS

# A parameter's part on each local device, by that part's first row in the whole array.
HostParts = dict[int, NDArray[Any]]


class XlaWeightStore(WeightStore[Parameter, HostParts]):
    """Holds one array for each of the plan's parameters, and replaces them one by one.

    The graphs take the weights as arguments, and so serve any arrays of the same shapes.
    """

    def __init__(self, spec: ShardSpec, plan: XlaPlan, mesh: Mesh) -> None:
        super().__init__(plan.model, spec.stages)
        self._plan = plan
        self._local_devices = spec.devices
        self._sharding = NamedSharding(mesh, PartitionSpec(AXIS))
        # Where each parameter's array goes: (a list of arguments, the index in that list).
        self._uses: dict[Parameter, list[tuple[list[jax.Array | None], int]]] = {}

    @property
    def nbytes(self) -> int:
        return self._local_devices * self._plan.weight_bytes

    def declare(self, piece: Piece) -> list[jax.Array | None]:
        """The list of weights to pass to the piece's graphs. It is updated in place."""
        arguments: list[jax.Array | None] = [None] * len(piece.parameters)
        for index, parameter in enumerate(piece.parameters):
            self._declare(parameter, parameter.slices[0])  # The others' are of the same tensors.
            self._uses.setdefault(parameter, []).append((arguments, index))
        return arguments

    def read(self, unit: Parameter, source: WeightReader) -> HostParts:
        shape, dtype = self._plan.stored(unit)
        parts = {}
        for index in self._sharding.addressable_devices_indices_map(self._shape(unit)).values():
            first = _first_row(index)
            parts[first] = np.zeros(shape, dtype)
            stack = parts[first] if unit.is_stack else parts[first][None]
            for values, weight in zip(stack, unit.slices[first // shape[0]], strict=False):
                if weight.rows:
                    values[: len(weight.rows)] = source.read(weight)
        return parts

    def send(self, unit: Parameter, parts: HostParts) -> jax.Array:
        array = jax.make_array_from_callback(
            self._shape(unit), self._sharding, lambda index: parts[_first_row(index)]
        )
        array.block_until_ready()  # The host's copies are freed before the next are read.
        return array

    def _prepare(self, unit: Parameter, source: WeightReader) -> HostParts:
        progress(f"loading {unit.first.name}")
        return self.read(unit, source)

    def _install(self, unit: Parameter, prepared: HostParts) -> None:
        self._free(unit)  # The KV cache may have left no room for both arrays.
        self._set(unit, self.send(unit, prepared))

    def _free(self, unit: Parameter) -> None:
        self._set(unit, None)

    def _copy_to_host(self, unit: Parameter) -> HostParts | None:
        arguments, index = self._uses[unit][0]
        array = arguments[index]
        if array is None or not self._plan.on_tpu:
            return None
        return {_first_row(part.index): np.array(part.data) for part in array.addressable_shards}

    def _set(self, parameter: Parameter, array: jax.Array | None) -> None:
        for arguments, index in self._uses[parameter]:
            arguments[index] = array

    def _shape(self, parameter: Parameter) -> tuple[int, ...]:
        (rows, *inputs), _ = self._plan.stored(parameter)
        return self._plan.devices * rows, *inputs


def _first_row(index: Any) -> int:
    """`index` has the slices of a whole array that one device holds."""
    return index[0].start or 0
