"""A shard's weights on the CPU, packed for the kernels.

How a matrix is packed depends on its values and its dtype (see kernels/formats.py), and so do its
size and its address. Every fill therefore packs all the weights again, into the memory of the last
fill, and writes their addresses and formats into the instructions that read them.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samplepool.workers.cpu.arena import Arena
from samplepool.workers.cpu.kernels.formats import PANEL
from samplepool.workers.cpu.kernels.instructions import INSTRUCTION
from samplepool.workers.cpu.packing import interleave, pack, pad_rows, stack
from samplepool.workers.models.architecture import Architecture
from samplepool.workers.models.ops import Weight
from samplepool.workers.weights.source import WeightSource
from samplepool.workers.weights.store import WeightStore


@dataclass(frozen=True)
class PackedMatrix:
    """The matrices of linear layers that run as one, or an embedding table."""

    parts: tuple[Weight, ...]
    gated: bool = False

    def place(self, source: WeightSource, arena: Arena) -> dict[str, int]:
        return pack(_read_joined(source, self.parts, self.gated), arena)._asdict()


@dataclass(frozen=True)
class PackedBias:
    """The biases of a `PackedMatrix`, in the order of its outputs and padded to whole panels."""

    parts: tuple[Weight, ...]
    gated: bool = False

    def place(self, source: WeightSource, arena: Arena) -> dict[str, int]:
        values = _read_joined(source, self.parts, self.gated).astype(np.float32)
        return {"bias": arena.keep(pad_rows(values, PANEL))}


@dataclass(frozen=True)
class PlainFloats:
    """A norm's gains or bias, or a table of positions, as float32."""

    weight: Weight
    field: str  # The field of the instruction that takes its address.

    @property
    def parts(self) -> tuple[Weight, ...]:
        return (self.weight,)

    def place(self, source: WeightSource, arena: Arena) -> dict[str, int]:
        return {self.field: arena.keep(source.read(self.weight).astype(np.float32))}


# Each one's `place` copies it into the arena, and returns the instruction fields that point to it.
StoredWeight = PackedMatrix | PackedBias | PlainFloats


class CpuWeightStore(WeightStore):
    """Call `declare` while recording, then `attach`, then `fill`."""

    def __init__(self, model: Architecture, stages: int) -> None:
        super().__init__(model, stages)
        self.is_filled = False  # If not, the program's addresses must not be followed.
        self._arena = Arena()
        self._program: NDArray[Any] = np.zeros(0, INSTRUCTION)
        # The instructions that read each weight. A tied embedding has two, and is held once.
        self._readers: dict[StoredWeight, list[int]] = defaultdict(list)

    @property
    def nbytes(self) -> int:
        return self._arena.used

    def declare(self, stored: StoredWeight, instruction: int) -> None:
        """Note that the instruction with this index reads `stored`."""
        self._declare(stored.parts)
        self._readers[stored].append(instruction)

    def attach(self, program: NDArray[Any]) -> None:
        """Take the finished program, whose instructions every `fill` updates."""
        self._program = program

    def _place(self, source: WeightSource) -> None:
        self.is_filled = False
        self._arena.rewind()
        for stored, instructions in self._readers.items():
            for field, value in stored.place(source, self._arena).items():
                self._program[field][instructions] = value
        self._arena.trim()
        self.is_filled = True


def _read_joined(source: WeightSource, parts: Sequence[Weight], gated: bool) -> NDArray[Any]:
    arrays = [source.read(part) for part in parts]
    return interleave(arrays) if gated else stack(arrays)
