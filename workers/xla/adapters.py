"""LoRA adapters on a mesh. They are arguments of the graphs, so loading one compiles nothing.

Every slot's low-rank factors have their memory from the start. A tensor that an adapter replaces
takes memory only while that is loaded.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

from samplepool._integers import ceil_div
from samplepool.workers.weights.adapter import Adapter
from samplepool.workers.xla.capacity import require_room
from samplepool.workers.xla.lora import RANK_STEP, XlaFactors
from samplepool.workers.xla.pieces import Parameter, Piece
from samplepool.workers.xla.plan import XlaPlan
from samplepool.workers.xla.split import AXIS
from samplepool.workers.xla.weights import HostParts, XlaWeightStore

Weights = Sequence[jax.Array | None]


@dataclass(eq=False)
class LoadedPiece:
    """A piece's arrays on the devices: the model's own, and those of the adapters."""

    name: str  # What the names of its graphs begin with.
    piece: Piece
    weights: Weights
    factors: list[XlaFactors | None] | None = None
    # By slot, and then by the index in `weights`.
    replaced: dict[int, dict[int, jax.Array]] = field(default_factory=dict)

    def weights_of(self, slot: int) -> Weights:
        own = self.replaced[slot]
        return [own.get(index, array) for index, array in enumerate(self.weights)]


@dataclass(eq=False)
class _Replacement:
    """Pieces that read one tensor share it, as Gemma 4's layers do with the embedding."""

    parameter: Parameter
    parts: HostParts


class _PreparedPiece(NamedTuple):
    factors: list[dict[int, XlaFactors] | None]  # For each parameter, those of each local device.
    replacements: dict[int, _Replacement]  # By the parameter's index.


PreparedAdapter = dict[LoadedPiece, _PreparedPiece]


class XlaAdapterStore:
    """See `adapter.AdapterStore`. `compiled` has the graphs of `XlaGraphs`, by name."""

    def __init__(
        self,
        plan: XlaPlan,
        mesh: Mesh,
        *,
        weights: XlaWeightStore,
        pieces: Sequence[LoadedPiece],
        compiled: Mapping[str, Callable[..., Any]],
    ) -> None:
        self._plan = plan
        self._sharding = NamedSharding(mesh, PartitionSpec(AXIS))
        self._local_devices = mesh.local_devices
        # The places of this shard's devices in the mesh.
        self._places = [list(mesh.devices.flat).index(device) for device in mesh.local_devices]
        self._weights = weights
        self._pieces = pieces
        self._compiled = compiled

    def allocate(self) -> None:
        """Give the factors their memory, unless they have it."""
        for loaded in self._pieces:
            if loaded.factors is None and loaded.piece is not self._plan.embedding:
                loaded.factors = self._compiled[f"{loaded.name} empty slots"]()

    def release(self) -> None:
        """Empty every slot, and give its memory back."""
        for loaded in self._pieces:
            loaded.factors = None
            loaded.replaced.clear()

    def prepare(self, adapter: Adapter) -> PreparedAdapter:
        """Raises InvalidParameterError if the chips have no room for what it replaces."""
        prepared = {}
        replacements: dict[tuple[Parameter, str], _Replacement] = {}
        for loaded in self._pieces:
            piece = loaded.piece
            own = prepared[loaded] = _PreparedPiece([], {})
            for index, parameter in enumerate(piece.parameters):
                reader = adapter.for_tables() if parameter in piece.merged else adapter
                if any(map(reader.changes, parameter.slices[0])):
                    key = parameter, parameter.first.role
                    if key not in replacements:
                        parts = self._weights.read(parameter, reader)
                        replacements[key] = _Replacement(parameter, parts)
                    own.replacements[index] = replacements[key]
            if piece is not self._plan.embedding:
                shapes = self._plan.factors(piece, slots=1)
                for parameter, shape in zip(piece.parameters, shapes, strict=True):
                    own.factors.append(shape and self._read_factors(adapter, parameter, shape))
        sizes: Counter[str] = Counter()
        for (_, role), replacement in replacements.items():
            sizes[role] += next(iter(replacement.parts.values())).nbytes
        require_room(self._plan, self._local_devices, sizes)
        return prepared

    def install(self, slot: int, prepared: PreparedAdapter | None) -> None:
        """An empty slot keeps its old factors, since no token names it."""
        self.allocate()
        for loaded in self._pieces:
            loaded.replaced.pop(slot, None)

        @cache
        def send(replacement: _Replacement) -> jax.Array:
            return self._weights.send(replacement.parameter, replacement.parts)

        for loaded, own in (prepared or {}).items():
            if own.factors:
                factors = [parts and self._send(parts) for parts in own.factors]
                index = self._send(dict.fromkeys(self._places, np.array([slot - 1], np.int32)))
                fill_slot = self._compiled[f"{loaded.name} fill slot"]
                loaded.factors = fill_slot(loaded.factors, factors, index)
            if own.replacements:
                loaded.replaced[slot] = {at: send(one) for at, one in own.replacements.items()}

    def _read_factors(
        self, adapter: Adapter, parameter: Parameter, shapes: XlaFactors
    ) -> dict[int, XlaFactors]:
        parts = {}
        for place in self._places:
            parts[place] = own = XlaFactors(*(np.zeros(one.shape, one.dtype) for one in shapes))
            weights = parameter.slices[place]
            downs = own.down.reshape(len(weights), -1, own.down.shape[-1])
            ups = own.up.reshape(len(weights), -1, own.up.shape[-1])
            for weight, down, up in zip(weights, downs, ups, strict=True):
                if weight.rows and (low_rank := adapter.low_rank(weight)):
                    rank = len(low_rank.down)
                    down[:rank] = low_rank.down
                    up[:rank, : len(weight.rows)] = low_rank.up.T
                    own.steps[0] = max(own.steps[0], ceil_div(rank, RANK_STEP))
        return parts

    def _send(self, parts: Mapping[int, Any]) -> Any:
        """Join each local device's arrays, whose first axis has the length 1, across the mesh."""

        def part_at(arrays: Sequence[NDArray[Any]], index: Any) -> NDArray[Any]:
            return arrays[self._places.index(index[0].start or 0)]

        def join(*arrays: NDArray[Any]) -> jax.Array:
            shape = self._plan.devices, *arrays[0].shape[1:]
            return jax.make_array_from_callback(shape, self._sharding, partial(part_at, arrays))

        return jax.tree.map(join, *(parts[place] for place in self._places))
