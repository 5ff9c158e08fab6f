"""How a mesh splits a layer. All devices run one program, so their parts are padded to one size."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from samplepool._integers import ceil_div
from samplepool.workers.models.split import Heads, Split

AXIS = "model"


@dataclass(frozen=True)
class EvenSplit(Split):
    """Parts of one size, but for the last ones. Joining them leaves all the padding at the end."""

    def part(self, count: int, size: int | None = None) -> range:
        size = size or ceil_div(count, self.shards)
        return range(count)[self.rank * size : (self.rank + 1) * size]

    def columns(self, width: int) -> range:
        return self.part(width)

    def heads(self, query_heads: int, kv_heads: int) -> Heads:
        if self.part(query_heads):
            return super().heads(query_heads, kv_heads)
        return Heads(range(0), range(0), ())


@dataclass(frozen=True)
class HeadGrid:
    """Query heads as [key-value head, group], which is how attention wants them.

    A device may hold parts of groups, and each device other parts. Spare cells repeat head 0.
    """

    kv_heads: int
    group: int
    head_of_cell: NDArray[np.int32]  # [devices, kv_heads * group]
    cell_of_head: NDArray[np.int32]  # [devices, query heads]

    @classmethod
    def of(cls, devices: Sequence[Heads], kv_heads: int, least_group: int) -> "HeadGrid":
        owners = [heads.kv_head_of for heads in devices]
        group = max(least_group, *(own.count(owner) for own in owners for owner in own))
        head_of_cell = np.zeros((len(owners), kv_heads * group), np.int32)
        cell_of_head = np.zeros((len(owners), len(owners[0])), np.int32)
        for device, own in enumerate(owners):
            for head, owner in enumerate(own):
                cell = owner * group + own[:head].count(owner)
                head_of_cell[device, cell] = head
                cell_of_head[device, head] = cell
        return cls(
            kv_heads=kv_heads, group=group, head_of_cell=head_of_cell, cell_of_head=cell_of_head
        )
