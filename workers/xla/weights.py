"""Put a checkpoint on a mesh. A host reads only its own devices' slices."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

from samplepool.workers.progress import progress
from samplepool.workers.weights.checkpoint import Checkpoint
from samplepool.workers.xla.pieces import Parameter, Piece
from samplepool.workers.xla.plan import Plan
from samplepool.workers.xla.split import AXIS


class Weights:
    def __init__(self, plan: Plan, mesh: Mesh, checkpoint: Checkpoint) -> None:
        self._plan, self._checkpoint = plan, checkpoint
        self._sharding = NamedSharding(mesh, PartitionSpec(AXIS))
        self._arrays: dict[Parameter, jax.Array] = {}
        for done, parameter in enumerate(plan.parameters):
            progress(f"loading weights, {done} of {len(plan.parameters)}")
            self._arrays[parameter] = self._place(parameter)

    def of(self, piece: Piece) -> list[jax.Array]:
        return [self._arrays[parameter] for parameter in piece.parameters]

    def _place(self, parameter: Parameter) -> jax.Array:
        (rows, *inputs), dtype = self._plan.stored(parameter)

        def part(index: Any) -> NDArray[Any]:
            weight = parameter.slices[(index[0].start or 0) // rows]
            values = np.zeros((rows, *inputs), dtype)
            if weight.rows:
                values[: len(weight.rows)] = self._checkpoint.read(weight)
            return values

        shape = self._plan.devices * rows, *inputs
        array: jax.Array = jax.make_array_from_callback(shape, self._sharding, part)
        array.block_until_ready()  # The host's copies go before the next are read.
        return array
