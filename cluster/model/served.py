"""Which weights and adapters a pool serves, and how a result names them."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, get_args

from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.weights.spooled import SpooledWeights

FINGERPRINT_DIGITS = 16  # A fingerprint starts with this much of its weights' digest.

InFlight = Literal["finish", "abort", "continue"]  # What a change does to running requests.
# A stream may learn its name only at its end, so a function is called once the source is read.
VersionName = str | Callable[[], str | None] | None


def check_in_flight(in_flight: object) -> None:
    if in_flight not in get_args(InFlight):
        raise InvalidParameterError("in_flight", f"should be {' or '.join(get_args(InFlight))}")


@dataclass(frozen=True, kw_only=True)
class WeightVersion:
    """A model's tensors, or an adapter's. The pool keeps their values while this object lives."""

    digest: str
    version: str | None = None  # None for those that the pool started with.
    spooled: SpooledWeights | None = None
    kept: Mapping[str, Any] = field(default_factory=dict)  # By name, each `spool.KeptTensor`.


class LoadedAdapter(NamedTuple):
    slot: int
    weights: WeightVersion


class Provenance(NamedTuple):
    """The weights that compute a request: the model's, with the request's adapter if it has one."""

    digest: str
    weight_version: str | None = None
    lora_version: str | None = None
    adapter_slot: int = 0

    def stamp(self, fingerprint: str) -> str:
        """The fingerprint with these weights in place of those that it names."""
        _, _, rest = fingerprint.partition("-")
        return f"{self.digest[:FINGERPRINT_DIGITS]}-{rest}"


@dataclass(frozen=True)
class Served:
    """Each change makes a new one."""

    weights: WeightVersion
    adapters: Mapping[str, LoadedAdapter] = field(default_factory=dict)

    @cached_property
    def provenances(self) -> dict[str | None, Provenance]:
        """By the `lora` of a request."""
        base = self.weights
        found: dict[str | None, Provenance] = {None: Provenance(base.digest, base.version)}
        for name, (slot, adapter) in self.adapters.items():
            found[name] = Provenance(
                digest=hashlib.sha256(f"{base.digest} {adapter.digest}".encode()).hexdigest(),
                weight_version=base.version,
                lora_version=adapter.version,
                adapter_slot=slot,
            )
        return found

    def without_tensors(self) -> "Served":
        """All that a front end in another process needs."""

        def bare(weights: WeightVersion) -> WeightVersion:
            return WeightVersion(digest=weights.digest, version=weights.version)

        adapters = {
            name: LoadedAdapter(x.slot, bare(x.weights)) for name, x in self.adapters.items()
        }
        return Served(bare(self.weights), adapters)

    def require(self, lora: str | None, field: str = "lora") -> Provenance:
        if lora not in self.provenances:
            loaded = ", ".join(map(repr, self.adapters)) or "none"
            raise InvalidParameterError(field, f"no adapter is named {lora!r}; loaded: {loaded}")
        return self.provenances[lora]
