"""How a mesh splits a layer. All devices run one program, so their parts are padded to one size."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from samplepool._integers import ceil_div
from samplepool.workers.models.ops import AttentionLayer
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
    head_of_cell: tuple[tuple[int, ...], ...]  # [devices, kv_heads * group]
    cell_of_head: tuple[tuple[int, ...], ...]  # [devices, query heads]

    @classmethod
    def of(cls, devices: Sequence[AttentionLayer], kv_heads: int, least_group: int) -> "HeadGrid":
        owners = [layer.kv_head_of for layer in devices]
        group = max(least_group, *(own.count(owner) for own in owners for owner in own))
        head_of_cell = [[0] * (kv_heads * group) for _ in owners]
        cell_of_head = [[0] * len(owners[0]) for _ in owners]
        for device, own in enumerate(owners):
            for head, owner in enumerate(own):
                cell = owner * group + own[:head].count(owner)
                head_of_cell[device][cell] = head
                cell_of_head[device][head] = cell
        return cls(
            kv_heads=kv_heads,
            group=group,
            head_of_cell=tuple(map(tuple, head_of_cell)),
            cell_of_head=tuple(map(tuple, cell_of_head)),
        )

    def to_cells(self, heads: Array) -> Array:
        """From [tokens, heads, size] to [tokens, kv_heads, group, size]."""
        cells = _reordered(heads, self.head_of_cell)
        return cells.reshape(len(heads), self.kv_heads, self.group, -1)

    def to_heads(self, cells: Array) -> Array:
        return _reordered(cells.reshape(len(cells), -1, cells.shape[-1]), self.cell_of_head)


def padded(x: Array, *shape: int) -> Array:
    """With zeros at the end of each axis that is shorter than `shape` says."""
    return jnp.pad(x, [(0, max(want - has, 0)) for want, has in zip(shape, x.shape, strict=True)])


def own_start(ranges: Sequence[range]) -> Array:
    """Where this device's range starts, given those of all devices."""
    return jnp.array([own.start for own in ranges], jnp.int32)[lax.axis_index(AXIS)]


def own_columns(x: Array, ranges: Sequence[range]) -> Array:
    """This device's range of columns, padded with whatever follows it to the longest's length."""
    width = max(map(len, ranges))
    x = padded(x, 0, max(own.start for own in ranges) + width)
    return lax.dynamic_slice_in_dim(x, own_start(ranges), width, 1)


def _reordered(heads: Array, order: tuple[tuple[int, ...], ...]) -> Array:
    """`heads` is [tokens, heads, size], and `order` has a row for each device."""
    if set(order) == {tuple(range(heads.shape[1]))}:
        return heads
    return jnp.take(heads, jnp.array(order, jnp.int32)[lax.axis_index(AXIS)], axis=1, mode="clip")
