"""Which part of which tensor an operation reads. These descriptions hold no values."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple


class Stripe(NamedTuple):
    """One layer's rows in a tensor that has several layers' rows in turn.

    If the rows go q q k k v v q q k k v v, those of k are Stripe(offset=2, length=2, period=6).
    """

    offset: int
    length: int
    period: int

    def stored_row(self, row: int) -> int:
        return row // self.length * self.period + self.offset + row % self.length


class Stacked(NamedTuple):
    """One expert of a tensor whose first axis runs over `experts` of them."""

    expert: int
    experts: int


@dataclass(frozen=True)
class Weight:
    """Names this shard's `rows` of a checkpoint's tensor.

    `shape` is that of the whole tensor, or of one expert in it: [outputs] or [outputs, inputs].
    Whatever else is set, reading it gives a plain array of `read_shape`.
    """

    name: str
    shape: tuple[int, ...]
    rows: range
    transposed: bool = False  # The checkpoint stores it as [inputs, outputs].
    # Its name in a model whose embedding and output layer are not tied, if that is another.
    untied_name: str | None = field(default=None, compare=False)
    stripe: Stripe | None = None  # If set, `rows` counts only the stripe's rows.
    stacked: Stacked | None = None
    columns: range | None = None  # Only these inputs are read.
    shift: float = 0  # It is added to every value. Gemma stores its norms' gains less 1.
    is_sensitive: bool = False  # Rounding it costs far more than rounding others of its size.

    @property
    def role(self) -> str:
        """An adapter may change the output layer and leave an embedding that is tied to it."""
        return self.untied_name or self.name

    @property
    def read_shape(self) -> tuple[int, ...]:
        inputs = self.shape[1:] if self.columns is None else (len(self.columns),)
        return len(self.rows), *inputs

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """That of the whole tensor in the checkpoint."""
        own = self.shape[::-1] if self.transposed else self.shape
        return (self.stacked.experts, *own) if self.stacked else own

    @property
    def stored_rows(self) -> range | list[int]:
        """Where `rows` lie among all of the tensor's outputs."""
        return list(map(self.stripe.stored_row, self.rows)) if self.stripe else self.rows


@dataclass(frozen=True)
class Linear:
    weight: Weight
    bias: Weight | None = None


def whole(name: str, *shape: int, shift: float = 0) -> Weight:
    """A tensor that every shard holds in full."""
    return Weight(name, shape, range(shape[0]), shift=shift)


def linear(
    name: str,
    shape: tuple[int, int],
    rows: range,
    bias: bool = False,
    *,
    transposed: bool = False,
    stripe: Stripe | None = None,
) -> Linear:
    """These `rows` of the layer whose tensors are `name`.weight and `name`.bias."""
    weight = Weight(f"{name}.weight", shape, rows, transposed, stripe=stripe)
    return Linear(weight, Weight(f"{name}.bias", shape[:1], rows, stripe=stripe) if bias else None)


def sensitive(layer: Linear) -> Linear:
    """Mark a layer to keep 8 bits. In 4, attention's values cause up to a third of the error."""
    return replace(layer, weight=replace(layer.weight, is_sensitive=True))
