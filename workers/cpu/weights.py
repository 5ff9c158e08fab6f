"""A shard's weights on the CPU, packed for the kernels.

How a matrix is packed depends on its values and its dtype, and so does its size. So new weights
are packed beside the old ones. Switching to them only writes their addresses and formats into the
instructions that read them.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samplepool.workers.cpu.arena import Arena, Chunks
from samplepool.workers.cpu.arithmetic import EXACT_PRODUCT, Product
from samplepool.workers.cpu.kernels.instructions import INSTRUCTION, INTEGERS, ROUNDED
from samplepool.workers.cpu.kernels.matrices.formats import PANEL
from samplepool.workers.cpu.narrow_packing import pack_integers, pack_rounded
from samplepool.workers.cpu.packing import interleave, pack, pad_rows, stack
from samplepool.workers.cpu.quantized_packing import pack_parts
from samplepool.workers.models.architecture import Architecture
from samplepool.workers.models.weight import Weight
from samplepool.workers.weights.quantized import read_matrix
from samplepool.workers.weights.source import WeightReader
from samplepool.workers.weights.store import WeightStore


@dataclass(frozen=True)
class PackedMatrix:
    """The matrices of linear layers that run as one, or an embedding table."""

    parts: tuple[Weight, ...]
    gated: bool = False
    backward: bool = False  # The product is with its transpose.
    product: Product = EXACT_PRODUCT

    def place(self, source: WeightReader, arena: Arena) -> dict[str, int]:
        if self.product.arithmetic == INTEGERS:
            bits = self.product.weight_bits
            return pack_integers(source, self.parts, self.gated, bits, arena)
        if self.product.arithmetic == ROUNDED:
            return pack_rounded(source, self.parts, self.gated, arena)._asdict()
        if self.backward:
            return pack(_read_joined(source, self.parts, self.gated).T, arena)._asdict()
        matrices = [read_matrix(source, part) for part in self.parts]
        return pack_parts(matrices, self.gated, arena)._asdict()


@dataclass(frozen=True)
class PackedBias:
    """The biases of a `PackedMatrix`, in the order of its outputs and padded to whole panels."""

    parts: tuple[Weight, ...]
    gated: bool = False

    def place(self, source: WeightReader, arena: Arena) -> dict[str, int]:
        values = _read_joined(source, self.parts, self.gated).astype(np.float32)
        return {"bias": arena.keep(pad_rows(values, PANEL))}


@dataclass(frozen=True)
class PlainFloats:
    """A norm's gains or bias, a table of positions or a convolution's taps, as float32."""

    weight: Weight
    field: str  # The field of the instruction that takes its address.
    transposed: bool = False

    @property
    def parts(self) -> tuple[Weight, ...]:
        return (self.weight,)

    def place(self, source: WeightReader, arena: Arena) -> dict[str, int]:
        values = source.read(self.weight).astype(np.float32)
        return {self.field: arena.keep(values.T if self.transposed else values)}


# Each one's `place` copies it into the arena, and returns the instruction fields that point to it.
StoredWeight = PackedMatrix | PackedBias | PlainFloats


class PlacedWeight(NamedTuple):
    fields: dict[str, int]
    memory: Arena  # The fields point into it.


def place_weight(stored: StoredWeight, source: WeightReader, chunks: Chunks) -> PlacedWeight:
    memory = Arena(chunks)
    return PlacedWeight(stored.place(source, memory), memory)


class CpuWeightStore(WeightStore[StoredWeight, PlacedWeight]):
    """Call `declare` while recording, then `attach`, then `fill`.

    Unless it `is_filled`, the program's addresses must not be followed.
    """

    def __init__(self, model: Architecture, stages: int, threads: int = 1) -> None:
        super().__init__(model, stages, threads)
        self.uses: list[tuple[StoredWeight, int]] = []  # Each with an instruction that reads it.
        self._chunks = Chunks()
        self._program: NDArray[Any] = np.zeros((0, 1), INSTRUCTION)
        # The instructions that read each weight. A tied embedding has two, and is held once.
        self._readers: dict[StoredWeight, list[int]] = defaultdict(list)
        self._memory: dict[StoredWeight, Arena] = {}

    @property
    def nbytes(self) -> int:
        return sum(arena.used for arena in self._memory.values())

    def declare(self, stored: StoredWeight, instruction: int) -> None:
        """Note that the instruction with this index reads `stored`."""
        self._declare(stored, stored.parts)
        self._readers[stored].append(instruction)
        self.uses.append((stored, instruction))

    def attach(self, program: NDArray[Any]) -> None:
        """Take the finished program, whose instructions follow the weights from here on."""
        self._program = program

    def _prepare(self, unit: StoredWeight, source: WeightReader) -> PlacedWeight:
        return place_weight(unit, source, self._chunks)

    def _install(self, unit: StoredWeight, prepared: PlacedWeight) -> None:
        for field, value in prepared.fields.items():
            self._program[field][self._readers[unit]] = value
        self._memory[unit] = prepared.memory

    def _free(self, unit: StoredWeight) -> None:
        del self._memory[unit]


def _read_joined(source: WeightReader, parts: Sequence[Weight], gated: bool) -> NDArray[Any]:
    arrays = [source.read(part) for part in parts]
    return interleave(arrays) if gated else stack(arrays)
