"""A shard's weights on a mesh. A host reads only its own devices' slices."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

from samplepool.workers.messages import ShardSpec
from samplepool.workers.progress import progress
from samplepool.workers.weights.source import WeightSource
from samplepool.workers.weights.store import WeightStore
from samplepool.workers.xla.pieces import Parameter, Piece
from samplepool.workers.xla.plan import XlaPlan
from samplepool.workers.xla.split import AXIS


class XlaWeightStore(WeightStore):
    """Holds one array for each of the plan's parameters, and `fill` replaces them one by one.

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
        """The list of weights to pass to the piece's graphs. Every `fill` updates it in place."""
        arguments: list[jax.Array | None] = [None] * len(piece.parameters)
        for index, parameter in enumerate(piece.parameters):
            self._declare(parameter.slices[:1])  # All its slices are of one tensor.
            self._uses.setdefault(parameter, []).append((arguments, index))
        return arguments

    def _place(self, source: WeightSource) -> None:
        for done, parameter in enumerate(self._uses):
            progress(f"loading weights, {done} of {len(self._uses)}")
            self._set(parameter, None)  # The KV cache may have left no room for both arrays.
            self._set(parameter, self._read(source, parameter))

    def _set(self, parameter: Parameter, array: jax.Array | None) -> None:
        for arguments, index in self._uses[parameter]:
            arguments[index] = array

    def _read(self, source: WeightSource, parameter: Parameter) -> jax.Array:
        (rows, *inputs), dtype = self._plan.stored(parameter)

        def read_part(index: Any) -> NDArray[Any]:
            """JAX calls this with the slices of the whole array that one local device holds."""
            weight = parameter.slices[(index[0].start or 0) // rows]
            values = np.zeros((rows, *inputs), dtype)
            if weight.rows:
                values[: len(weight.rows)] = source.read(weight)
            return values

        shape = self._plan.devices * rows, *inputs
        array: jax.Array = jax.make_array_from_callback(shape, self._sharding, read_part)
        array.block_until_ready()  # The host's copies are freed before the next are read.
        return array
