"""Weights from a connected client. It keeps them in a spool of its own, which the pool reads.

So no tensor passes over its link to the pool, and a sender that dies fails its update at once.
"""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from samplepool.cluster.weights.sources import Incoming, arrays_of
from samplepool.cluster.weights.spool import KeptTensor, Spool
from samplepool.cluster.weights.tensors import refusal
from samplepool.workers.weights.spooled import SpooledSource, SpooledWeights


class OfferedWeights(NamedTuple):
    tensors: SpooledWeights
    config: Mapping[str, Any] | None

    def incoming(self) -> Incoming:
        return Incoming(arrays_of(SpooledSource(self.tensors)), self.config)


@contextmanager
def offering(incoming: Incoming, host: str) -> Iterator[OfferedWeights]:
    with closing(Spool(host)) as spool:
        kept: dict[str, KeptTensor] = {}
        for name, values in incoming.arrays:
            tensor = spool.add(values)
            if kept.setdefault(name, tensor).tensor != tensor.tensor:
                raise refusal(name, "is given twice, with other values")
        tensors = {name: one.tensor for name, one in kept.items()}
        offered = SpooledWeights(digest="", spool=spool.address, tensors=tensors)
        yield OfferedWeights(offered, incoming.config)
