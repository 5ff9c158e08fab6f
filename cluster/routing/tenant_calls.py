"""How many calls each tenant has under way, through all front ends."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from samplepool.cluster.errors import TenantBusyError
from samplepool.cluster.requests.state import RequestState


class TenantCalls:
    def __init__(self) -> None:
        # By tenant, the unfinished requests of each of its calls.
        self._calls: dict[str, Counter[int]] = defaultdict(Counter)

    def refusal(self, requests: Sequence[RequestState]) -> TenantBusyError | None:
        """`requests` are those of one new call."""
        tenant = requests[0].tenant if requests else None
        if not (tenant and tenant.max_calls) or len(self._calls[tenant.name]) < tenant.max_calls:
            return None
        return tenant.refusal()

    def add(self, request: RequestState) -> None:
        if request.tenant:
            self._calls[request.tenant.name][request.call] += 1

    def remove(self, request: RequestState) -> None:
        if request.tenant:
            calls = self._calls[request.tenant.name]
            calls[request.call] -= 1
            if not calls[request.call]:
                del calls[request.call]
