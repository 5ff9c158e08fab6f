"""LoRA adapters on the CPU. Each slot has a column of the program, with its own addresses."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samplepool._integers import round_up
from samplepool.sampling.cpu.simd import LANES
from samplepool.workers.cpu.arena import Arena, Chunks
from samplepool.workers.cpu.kernels.instructions import EMBED, LINEAR, MEMBER
from samplepool.workers.cpu.kernels.matrices.formats import PANEL
from samplepool.workers.cpu.packing import interleave, pad_rows, stack
from samplepool.workers.cpu.weights import CpuWeightStore, PackedMatrix, PlacedWeight, place_weight
from samplepool.workers.weights.adapter import Adapter, LowRank

Changes = list[tuple[int, PlacedWeight]]  # Each with the index of the instruction that it is for.


class CpuAdapterStore:
    """See `adapter.AdapterStore`. An adapter takes memory only while it is loaded."""

    def __init__(self, weights: CpuWeightStore, program: NDArray[Any]) -> None:
        self._weights = weights
        self._program = program
        self._chunks = Chunks()
        self._installed: dict[int, Changes] = {}  # It keeps their memory alive.

    def prepare(self, adapter: Adapter) -> Changes:
        changes: Changes = []
        for stored, index in self._weights.uses:
            kind = self._program["kind"][index, 0]
            reader = adapter.for_tables() if kind == EMBED else adapter
            if any(map(reader.changes, stored.parts)):
                changes.append((index, place_weight(stored, reader, self._chunks)))
            if kind in (LINEAR, MEMBER) and isinstance(stored, PackedMatrix):
                parts = [adapter.low_rank(part) for part in stored.parts]
                if any(parts):
                    placed = _place_low_rank(stored, parts, Arena(self._chunks))
                    changes.append((index, placed))
                    if kind == LINEAR:  # The instruction before it is its LORA_DOWN.
                        changes.append((index - 1, placed))
        return changes

    def install(self, slot: int, prepared: Changes | None) -> None:
        self._program[:, slot] = self._program[:, 0]
        for index, placed in prepared or ():
            for field, value in placed.fields.items():
                self._program[field][index, slot] = value
        self._installed[slot] = prepared or []


def _place_low_rank(
    matrix: PackedMatrix, parts: Sequence[LowRank | None], memory: Arena
) -> PlacedWeight:
    """Lay the fused layers' factors out for kernels/lora.py. Their ranks follow one another."""
    widths = [len(weight.rows) for weight in matrix.parts]
    if matrix.backward:
        parts = [LowRank(down=part.up.T, up=part.down.T) for part in parts if part]
        widths = [weight.read_shape[1] for weight in matrix.parts]
    ranks = [len(part.down) if part else 0 for part in parts]
    total = round_up(sum(ranks), LANES)
    down = pad_rows(stack([part.down for part in parts if part]), LANES)

    ups = []
    in_use = []
    starts = accumulate(ranks, initial=0)
    for width, part, start, rank in zip(widths, parts, starts, ranks, strict=False):
        ups.append(np.zeros((width, total), np.float32))
        in_use.append(np.zeros((width, total), np.bool_))
        if part:
            ups[-1][:, start : start + rank] = part.up
            in_use[-1][:, start : start + rank] = True
    join = interleave if matrix.gated else stack
    up = pad_rows(join(ups), PANEL).reshape(-1, LANES, total)
    used_ranks = pad_rows(join(in_use), PANEL).reshape(-1, LANES, total).max(1)
    first = used_ranks.argmax(1)
    stop = np.where(used_ranks.any(1), total - used_ranks[:, ::-1].argmax(1), first)
    fields = {
        "lora_rank": total,
        "lora_down": memory.keep(down.reshape(-1, LANES, down.shape[1]).swapaxes(1, 2)),
        "lora_up": memory.keep(up.swapaxes(1, 2)),
        "lora_bands": memory.keep(np.stack([first, stop], 1).astype(np.int64)),
    }
    return PlacedWeight(fields, memory)
