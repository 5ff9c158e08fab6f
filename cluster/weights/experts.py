"""Move a layer's experts between the two forms that they come in.

Fused, they are `experts.gate_up_proj` of [experts, 2 * inner, hidden] and `experts.down_proj`.
Separate, each has its `experts.7.gate_proj.weight`, `up_proj` and `down_proj`. transformers holds
them fused, and a checkpoint may have either form. All names here are keys of `ModelTensors`.
"""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samplepool.cluster.weights.tensors import refusal
from samplepool.workers.weights.adapter import LowRank
from samplepool.workers.weights.checkpoint import list_briefly
from samplepool.workers.weights.model_tensors import ModelTensors

_FUSED = re.compile(r"(?P<module>.+\.experts)\.(gate_up|down)_proj")
_SEPARATE = re.compile(r"(?P<module>.+\.experts)\.\d+\.(?P<part>gate|up|down)_proj\.weight")


class FusedTensor(NamedTuple):
    """One of a layer's two, whether or not the checkpoint has it."""

    key: str
    shape: tuple[int, int, int]  # [experts, outputs, inputs]
    parts: list[list[str]]  # For each expert, the separate tensors that make up its outputs.

    @property
    def part_shape(self) -> tuple[int, int]:
        return self.shape[1] // len(self.parts[0]), self.shape[2]

    def places(self) -> Iterator[tuple[str, int, slice]]:
        """Each separate tensor's key, with its expert and its outputs."""
        rows = self.part_shape[0]
        for expert, keys in enumerate(self.parts):
            for index, key in enumerate(keys):
                yield key, expert, slice(index * rows, (index + 1) * rows)


def fused_tensor(key: str, model: ModelTensors) -> FusedTensor | None:
    """None unless `key` is the name that some of the model's experts have when they are fused."""
    match = _FUSED.fullmatch(key)
    if not match:
        return None
    module = match["module"]
    down = model.roles.get(f"{module}.down_proj") or model.roles.get(f"{module}.0.down_proj.weight")
    if down is None:
        return None
    hidden, inner = down.shape
    experts = range(model.expert_count)
    if key.endswith("down_proj"):
        parts = [[f"{module}.{expert}.down_proj.weight"] for expert in experts]
        return FusedTensor(key, (len(experts), hidden, inner), parts)
    parts = [[f"{module}.{one}.{half}_proj.weight" for half in ("gate", "up")] for one in experts]
    return FusedTensor(key, (len(experts), 2 * inner, hidden), parts)


def fused_key_of(key: str) -> str | None:
    """The fused tensor that a separate one would be a part of. None for any other key."""
    match = _SEPARATE.fullmatch(key)
    return match and f"{match['module']}.{'down' if match['part'] == 'down' else 'gate_up'}_proj"


def regroup_experts(
    arrays: Iterable[tuple[str, NDArray[Any]]], model: ModelTensors
) -> Iterator[tuple[str, NDArray[Any]]]:
    """Put experts in the checkpoint's form, and pass all else on. Raises InvalidParameterError."""
    waiting: dict[str, dict[str, NDArray[Any]]] = defaultdict(dict)  # By the fused tensor's key.
    for name, values in arrays:
        key = model.key(name)
        if key in model.roles:
            yield name, values
        elif fused := fused_tensor(key, model):
            _require_shape(name, values, fused.shape)
            for part, expert, outputs in fused.places():
                yield model.full_name(part), values[expert, outputs]
        elif fused := _holder_of(key, model):
            _require_shape(name, values, fused.part_shape)
            parts = waiting[fused.key]
            parts[key] = values.copy()  # The source may reuse its memory.
            if len(parts) == fused.shape[0] * len(fused.parts[0]):
                yield model.full_name(fused.key), _joined(fused, waiting.pop(fused.key))
        else:
            yield name, values
    for key, parts in waiting.items():
        if fused := fused_tensor(key, model):
            _require_all(fused, chain.from_iterable(fused.parts), parts)


def regroup_factors(factors: Mapping[str, LowRank], model: ModelTensors) -> dict[str, LowRank]:
    """The same for an adapter. A fused tensor's factors have a first axis for the experts."""
    regrouped = {}
    holders = {}
    for key, (down, up) in factors.items():
        if key in model.roles:
            regrouped[key] = LowRank(down, up)
        elif fused := fused_tensor(key, model):
            for part, expert, outputs in fused.places():
                regrouped[part] = LowRank(down[expert], up[expert, outputs])
        elif fused := _holder_of(key, model):
            holders[fused.key] = fused
    for key, fused in holders.items():
        regrouped[key] = _joined_factors(fused, factors)
    return regrouped


def shape_of_separate(key: str, model: ModelTensors) -> tuple[int, int] | None:
    """That of an expert's own tensor, if the checkpoint has it only inside a fused one."""
    fused = _holder_of(key, model)
    return fused.part_shape if fused else None


def _holder_of(key: str, model: ModelTensors) -> FusedTensor | None:
    """The checkpoint's fused tensor that has this separate one in it."""
    fused_key = fused_key_of(key) or ""
    # Those of gpt-oss are transposed and interleaved, and have no separate form.
    if fused_key not in model.roles or model.roles[fused_key].transposed:
        return None
    fused = fused_tensor(fused_key, model)
    return fused if fused and any(key in keys for keys in fused.parts) else None


def _require_shape(name: str, values: NDArray[Any], shape: tuple[int, ...]) -> None:
    if values.shape != shape:
        raise refusal(name, f"has the shape {values.shape}, and the model's has {shape}")


def _require_all(fused: FusedTensor, keys: Iterable[str], given: Container[str]) -> None:
    if missing := [key for key in keys if key not in given]:
        problem = "is one tensor in this model, so its experts have to come together"
        raise refusal(fused.key, f"{problem}; {list_briefly(missing)} did not")


def _joined(fused: FusedTensor, parts: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
    if len({values.dtype for values in parts.values()}) > 1:
        raise refusal(fused.key, "is one tensor in this model, so its experts need one dtype")
    return np.concatenate([parts[key] for key, _, _ in fused.places()]).reshape(fused.shape)


def _joined_factors(fused: FusedTensor, factors: Mapping[str, LowRank]) -> LowRank:
    """A gate and an up take ranks of their own, so theirs add up."""
    for keys in zip(*fused.parts, strict=True):  # An adapter may leave out all gates, or all ups.
        if any(key in factors for key in keys):
            _require_all(fused, keys, factors)
    experts, outputs, inputs = fused.shape
    rank = max(
        sum(len(factors[key].down) for key in keys if key in factors) for keys in fused.parts
    )
    down = np.zeros((experts, rank, inputs), np.float32)
    up = np.zeros((experts, outputs, rank), np.float32)
    taken = [0] * experts
    for key, expert, rows in fused.places():
        if own := factors.get(key):
            ranks = slice(taken[expert], taken[expert] + len(own.down))
            down[expert, ranks] = own.down
            up[expert, rows, ranks] = own.up
            taken[expert] = ranks.stop
    return LowRank(down, up)
