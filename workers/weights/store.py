"""How a shard holds its weights, apart from the forward pass that uses them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from samplepool.workers.models.architecture import Architecture
from samplepool.workers.models.ops import Weight
from samplepool.workers.weights.checkpoint import refuse_unread
from samplepool.workers.weights.source import WeightSource, check_weight

# Heads that training puts beside the language model's own: TRL's for values, and GPT-2's second.
_SIDE_HEADS = ("v_head.", "multiple_choice_head.")


class WeightStore(ABC):
    """One shard's weights, in its device's memory and in the layout that its kernels read.

    A back end declares the weights that its forward pass needs, and then calls `fill`. `stages`
    is the length of the pipeline, whose other stages hold the layers that this store does not.
    """

    def __init__(self, model: Architecture, stages: int) -> None:
        self._ignored_suffixes = model.ignored_suffixes
        self._has_every_layer = stages == 1
        self._declared: list[Weight] = []

    @property
    def names(self) -> frozenset[str]:
        """The tensors of which it holds a slice."""
        return frozenset(weight.name for weight in self._declared)

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The memory that the weights take, over all of the shard's devices."""

    def fill(self, source: WeightSource) -> None:
        """Read every declared weight from `source`, in place of any that the store holds.

        Call it only between steps. It compiles nothing, and never holds two copies of the model.
        The KV cache is left as it is, so its blocks still come from the earlier weights.

        Raises InvalidParameterError, before it changes anything, if the source's tensors are not
        the model's. If a read fails, the shard is unusable until another `fill` has succeeded.
        """
        for weight in self._declared:
            check_weight(source, weight)
        if self._has_every_layer:  # Otherwise the pool checks this, over all the stages.
            refuse_unread(self.unread(source))
        self._place(source)

    def unread(self, source: WeightSource) -> frozenset[str]:
        """The source's tensors that some stage has to read, and that this one does not."""
        others = (name for name in source.names - self.names if not name.startswith(_SIDE_HEADS))
        return frozenset(name for name in others if not name.endswith(self._ignored_suffixes))

    def _declare(self, weights: Iterable[Weight]) -> None:
        self._declared += weights

    @abstractmethod
    def _place(self, source: WeightSource) -> None:
        """Read the declared weights into the device's memory. `fill` has checked the source."""
