"""Which part of a layer a shard holds. Parts may be uneven."""

from dataclasses import dataclass

from samplepool._integers import ceil_div

_ALIGNMENT = 32  # Matrix kernels work on panels of columns, and a ragged one is partly wasted.


@dataclass(frozen=True)
class Heads:
    """A shard's query heads, and the key-value heads that they read. Neighbours may share one."""

    queries: range
    keys: range
    kv_head_of: tuple[int, ...]


@dataclass(frozen=True)
class Split:
    """Shard `rank` of `shards`. A pipeline's stages also use it, to share out the layers."""

    rank: int = 0
    shards: int = 1

    def columns(self, width: int) -> range:
        """This shard's part of a layer's outputs, in whole panels if the layer is wide enough."""
        unit = _ALIGNMENT if width >= _ALIGNMENT * self.shards else 1
        part = self.part(ceil_div(width, unit))
        return range(part.start * unit, min(part.stop * unit, width))

    def heads(self, query_heads: int, kv_heads: int) -> Heads:
        queries = self.part(query_heads)
        owners = [head // (query_heads // kv_heads) for head in queries]
        keys = range(owners[0], owners[-1] + 1)
        return Heads(queries, keys, kv_head_of=tuple(owner - keys.start for owner in owners))

    def part(self, count: int) -> range:
        """This shard's part of `count` things: rank 1 of 3 has 3, 4 and 5 of 10."""
        return range(self.rank * count // self.shards, (self.rank + 1) * count // self.shards)


def head_columns(heads: range, head_dim: int, offset: int = 0) -> range:
    """The columns of these heads, if head 0 starts at `offset`."""
    return range(offset + heads.start * head_dim, offset + heads.stop * head_dim)
