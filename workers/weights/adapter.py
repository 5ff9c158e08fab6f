"""A LoRA adapter as a shard reads it. cluster/weights/peft.py has put it in this form.

Its tensors are named after the roles of the model's weights. `<role>` replaces that weight.
`<role>:down` of [rank, inputs] and `<role>:up` of [outputs, rank] add up @ down to it. Those two
are float32, and `up` has been multiplied by the adapter's scale. If the weight's tensor has all of
a layer's experts, they have that first axis too.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from samplepool.workers.models.weight import Weight
from samplepool.workers.weights.quantized import Matrix, read_matrix
from samplepool.workers.weights.source import WeightReader, WeightSource

DOWN = ":down"
UP = ":up"


class LowRank(NamedTuple):
    down: NDArray[np.float32]  # [rank, inputs], whole on every shard
    up: NDArray[np.float32]  # [the shard's outputs, rank]


@dataclass(frozen=True)
class Adapter:
    """It is also a `WeightReader` of the whole model, with the adapter's replacements in place.

    With `merges`, reading adds the low-rank part too. That is for tables, which are looked up and
    not multiplied.
    """

    tensors: WeightSource
    base: WeightReader
    merges: bool = False

    def for_tables(self) -> "Adapter":
        return replace(self, merges=True)

    def changes(self, weight: Weight) -> bool:
        """Whether `read` gives other values than the model's own."""
        names = self.tensors.names
        return weight.role in names or (self.merges and weight.role + UP in names)

    def low_rank(self, weight: Weight) -> LowRank | None:
        if weight.role + UP not in self.tensors.names:
            return None
        outputs, inputs = weight.shape
        rank = self.tensors.header(weight.role + UP).shape[-1]
        down = Weight(
            weight.role + DOWN,
            (rank, inputs),
            range(rank),
            stacked=weight.stacked,
            columns=weight.columns,
        )
        up = Weight(
            weight.role + UP,
            (outputs, rank),
            weight.rows,
            stripe=weight.stripe,
            stacked=weight.stacked,
        )
        return LowRank(down=self.tensors.read(down), up=self.tensors.read(up))

    def read(self, weight: Weight) -> NDArray[Any]:
        if weight.role in self.tensors.names:
            values = self.tensors.read(replace(weight, name=weight.role))
        else:
            values = self.base.read(weight)
        if self.merges and (low_rank := self.low_rank(weight)):
            values = values.astype(np.float32)
            # One rank at a time, since the order of a library's product would follow the shapes.
            for column, row in zip(low_rank.up.T, low_rank.down, strict=True):
                values += np.outer(column, row)
        return values

    def read_matrix(self, weight: Weight) -> Matrix:
        return self.read(weight) if self.changes(weight) else read_matrix(self.base, weight)


class AdapterStore(Protocol):
    """A shard's adapters, in slots 1 to `max_loras`. Slot 0 stands for the model alone.

    A token's bits depend on its own adapter only: not on the slot, nor on the other tokens'.
    """

    def prepare(self, adapter: Adapter) -> Any:
        """Read it into the host's memory, in the device's layout. It may run during a step."""

    def install(self, slot: int, prepared: Any | None) -> None:
        """Put it in the slot, or with None empty the slot. It compiles nothing.

        Every adapter is prepared and installed again after the model's own weights have changed.
        """
