"""The fingerprint of each device kind in a pool, and how a request names one of them."""

from collections.abc import Callable, Iterable, Mapping

from samplepool.cluster.config import PoolConfig
from samplepool.cluster.model.served import Provenance
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.registry import canonical_name, find_backend


class Fingerprints:
    """`groups` gives each group's device kind and config, and `fingerprint` maps a kind to its."""

    def __init__(
        self, groups: Iterable[tuple[str, PoolConfig]], fingerprint: Callable[[str], str]
    ) -> None:
        self.by_kind: dict[str, str] = {}
        self._by_name: dict[str, dict[str, str]] = {}  # By a device, a back end or a kind.
        self._backends: dict[str, tuple[str, str]] = {}  # With the device, by kind.
        for kind, config in groups:
            self._backends[kind] = config.backend, config.device
            self.by_kind[kind] = fingerprint(kind)
            for name in (config.device, config.backend, kind):
                self._by_name.setdefault(name, {})[kind] = self.by_kind[kind]

    def reporting_experts(self, allowed: Mapping[str, str]) -> dict[str, str]:
        """Those of the `allowed` kinds whose back end tells where it has routed each token."""
        able = {}
        for kind, fingerprint in allowed.items():
            backend = find_backend(*self._backends[kind])
            if backend.reports_experts:
                able[kind] = fingerprint
        if not able:
            problem = f"backend {backend.name} does not report its experts"
            raise InvalidParameterError("return_routed_experts", problem)
        return able

    def named_by(self, device_kind: str | None, weights: Provenance | None) -> str | None:
        """The kind whose whole fingerprint a request's `device_kind` is, with these weights."""
        for kind, own in self.by_kind.items():
            # A result's own fingerprint may go on with the version of the grammar library.
            if f"{device_kind}-".startswith(f"{weights.stamp(own) if weights else own}-"):
                return kind
        return None

    def matching(
        self, device_kind: str | None, weights: Provenance | None = None
    ) -> Mapping[str, str]:
        """The kinds that a request's `device_kind` allows, each with its first fingerprint."""
        if device_kind is None:
            return self.by_kind
        if kind := self.named_by(device_kind, weights):
            return {kind: self.by_kind[kind]}
        if self.named_by(device_kind, Provenance(device_kind.partition("-")[0])):
            problem = f"no replica is {device_kind!r}: the pool serves other weights than it names"
            raise InvalidParameterError("device_kind", problem)
        name = canonical_name(device_kind)
        if name not in self._by_name:
            problem = f"no replica is {device_kind!r}; choose {' or '.join(self._by_name)}"
            raise InvalidParameterError("device_kind", problem)
        return self._by_name[name]
