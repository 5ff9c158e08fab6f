"""LoRA adapters on a GPU.

Every slot's low-rank factors have their memory from the start, so CUDA graphs stay valid when an
adapter is loaded. A tensor that an adapter replaces takes memory only while that is loaded.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from samplepool._integers import round_up
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.cuda.capacity import require_room
from samplepool.workers.cuda.inputs import CudaInputs
from samplepool.workers.cuda.kernels.attention import PagedAttention
from samplepool.workers.cuda.kernels.experts import ExpertMatrices
from samplepool.workers.cuda.kernels.linear import RANK_STEP, Matrix
from samplepool.workers.cuda.kernels.lora import DownProjection, Factors
from samplepool.workers.cuda.kernels.pointwise import Pointwise
from samplepool.workers.cuda.kernels.routing import ExpertSum
from samplepool.workers.cuda.kernels.rowwise import Embedding, Normalization
from samplepool.workers.cuda.target import Target
from samplepool.workers.cuda.weights import CudaUnit, CudaWeightStore, copy_rows
from samplepool.workers.messages import ShardSpec
from samplepool.workers.weights.adapter import Adapter

# Each gives a tensor with a row for each token.
Launcher = (
    Embedding | Normalization | Pointwise | PagedAttention | Matrix | ExpertMatrices | ExpertSum
)
_STEP: int = RANK_STEP.value
_MOST_FUSED = 3  # Queries, keys and values.


@dataclass(eq=False)
class AdaptedLayer:
    """A kernel's launcher, and what each slot's adapter changes about it."""

    base: Launcher
    units: Mapping[str, CudaUnit]  # What each of the launcher's tensors holds, by field.
    project: DownProjection
    factors: Factors | None = None  # Only matrices have them.
    replaced: dict[int, Launcher] = field(default_factory=dict)  # By slot.

    def __call__(self, inputs: CudaInputs, x: torch.Tensor, *others: Any) -> torch.Tensor:
        """It runs once more for each adapter in the step that replaces one of its tensors."""
        if inputs.adapters is None or not inputs.slots_in_use:  # A stage's step may have no token.
            return self.base(x, *others)
        options: dict[str, Any] = {}
        if self.factors and isinstance(self.base, ExpertMatrices):
            options["low_rank"] = self.base.project_down(
                self.factors, x, others[0], inputs.adapters
            )
        elif self.factors:
            options["low_rank"] = self.project(self.factors, x, inputs.adapters)
        slots = sorted(inputs.slots_in_use & self.replaced.keys())
        needs_base = len(slots) < len(inputs.slots_in_use)
        first = self.base if needs_base else self.replaced[slots.pop()]
        result = first(x, *others, **options)
        for slot in slots:
            own = self.replaced[slot](x, *others, **options)
            result = torch.where((inputs.adapters == slot)[:, None], own, result)
        return result


class _HostFactors(NamedTuple):
    """One slot's part of `Factors`, with only the ranks that it uses."""

    down: torch.Tensor
    up: torch.Tensor


class PreparedAdapter(NamedTuple):
    factors: dict[AdaptedLayer, _HostFactors]
    replacements: dict[AdaptedLayer, dict[str, torch.Tensor]]  # Each layer's by field.


class CudaAdapterStore:
    """See `adapter.AdapterStore`. Call `allocate` once the recorder has declared the layers."""

    def __init__(self, spec: ShardSpec, target: Target, weights: CudaWeightStore) -> None:
        self.step_bytes = 0  # Of the GPU's free memory, so much has to stay free for steps.
        self._target = target
        self._weights = weights
        self._slots = spec.max_loras
        self._max_rank = round_up(spec.max_lora_rank, _STEP)
        tokens = spec.max_num_batched_tokens
        self._project = DownProjection(target, tokens, _MOST_FUSED * self._max_rank)
        self._layers: list[AdaptedLayer] = []
        self._graphed_layers: list[AdaptedLayer] = []
        self._outside_graphs: set[int] = set()

    def declare(
        self, base: Launcher, units: Mapping[str, CudaUnit], is_graphed: bool
    ) -> AdaptedLayer:
        assert all(len(unit.groups[0]) <= _MOST_FUSED for unit in units.values())
        layer = AdaptedLayer(base, units, self._project)
        self._layers.append(layer)
        if is_graphed:
            self._graphed_layers.append(layer)
        return layer

    def suit_graphs(self, slots: frozenset[int]) -> bool:
        """A graph has the addresses of the model's own tensors, and so none of a replacement."""
        return self._outside_graphs.isdisjoint(slots)

    def allocate(self) -> None:
        """Give the factors their memory, unless they have it."""
        for layer in self._layers:
            if isinstance(layer.base, Matrix | ExpertMatrices) and not layer.factors:
                ranks = len(layer.units["weights"].groups[0]) * self._max_rank
                shape = layer.base.weights.shape
                layer.factors = Factors.empty(self._target, self._slots, ranks, shape)

    def release(self) -> None:
        """Empty every slot, and give its memory back. That makes the graphs invalid."""
        self._outside_graphs.clear()
        for layer in self._layers:
            layer.factors = None
            layer.replaced.clear()

    def prepare(self, adapter: Adapter) -> PreparedAdapter:
        """Raises InvalidParameterError if it overflows the dtype, or the GPU has no room for it."""
        prepared = PreparedAdapter({}, {})
        sizes: dict[str, int] = {}
        for layer in self._layers:
            base = layer.base
            reader = adapter.for_tables() if isinstance(base, Embedding) else adapter
            for name, unit in layer.units.items():
                if changed := [part.role for part in unit.parts if reader.changes(part)]:
                    values = self._weights.read(unit, reader)
                    _require_finite(changed[0], values)
                    prepared.replacements.setdefault(layer, {})[name] = values
                    sizes[changed[0]] = values.nbytes
            if isinstance(base, Matrix | ExpertMatrices) and (
                factors := self._read_factors(adapter, layer.units["weights"])
            ):
                prepared.factors[layer] = factors
        require_room(self._target, sizes, self.step_bytes)
        return prepared

    def install(self, slot: int, prepared: PreparedAdapter | None) -> None:
        prepared = prepared or PreparedAdapter({}, {})
        self.allocate()
        for layer in self._layers:
            layer.replaced.pop(slot, None)
            if layer.factors:
                _copy_factors(prepared.factors.get(layer), layer.factors, slot - 1)
        for layer, tensors in prepared.replacements.items():
            fields: dict[str, Any] = {
                name: values.to(self._target.device) for name, values in tensors.items()
            }
            layer.replaced[slot] = replace(layer.base, **fields)
        self._outside_graphs.discard(slot)
        if any(slot in layer.replaced for layer in self._graphed_layers):
            self._outside_graphs.add(slot)

    def _read_factors(self, adapter: Adapter, unit: CudaUnit) -> _HostFactors | None:
        """The ranks of fused layers follow one another. A layer's `up` is zero in the others'.

        All experts get as many ranks as the one with the most.
        """
        groups = [[adapter.low_rank(part) for part in parts] for parts in unit.groups]
        total = max(sum(round_up(len(x.down), _STEP) for x in group if x) for group in groups)
        if not total:
            return None
        dtype = self._target.dtype
        *experts, rows, depth = unit.shape
        down = torch.zeros(len(groups), total, depth, dtype=dtype)
        up = torch.zeros(len(groups), rows, total, dtype=dtype)
        for index, parts in enumerate(unit.groups):
            ups = [torch.zeros(len(part.rows), total, dtype=dtype) for part in parts]
            start = 0
            for part, low_rank, own_up in zip(parts, groups[index], ups, strict=True):
                if low_rank:
                    own = slice(start, start + len(low_rank.down))
                    down[index, own] = torch.tensor(low_rank.down)
                    own_up[:, own] = torch.tensor(low_rank.up)
                    _require_finite(part.role, down[index, own])
                    _require_finite(part.role, own_up)
                    start += round_up(len(low_rank.down), _STEP)
            copy_rows(ups, unit.gated, up[index])
        up = up.view(*experts, rows, -1, _STEP).transpose(-3, -2).contiguous()
        return _HostFactors(down.view(*experts, total, depth), up)


def _copy_factors(own: _HostFactors | None, factors: Factors, index: int) -> None:
    ranks = own.down.shape[-2] if own else 0
    factors.ranks[index] = ranks
    if own:
        factors.down[index, ..., :ranks, :] = own.down
        factors.up[index, ..., : ranks // _STEP, :, :] = own.up


def _require_finite(name: str, values: torch.Tensor) -> None:
    """Other adapters' tokens are multiplied by `up` as zeros, and 0 x infinity is NaN."""
    if not values.isfinite().all():
        dtype = str(values.dtype).removeprefix("torch.")
        problem = f"the adapter's values for {name} are too large for {dtype}"
        raise InvalidParameterError("source", f"{problem}; start the pool with another dtype")
