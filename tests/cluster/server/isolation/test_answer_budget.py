"""Large answers of several tenants."""

import asyncio

import pytest

from samplepool.cluster.limits import SMALL_ANSWER_VALUES
from samplepool.cluster.requests.state import Tenant
from samplepool.cluster.server.errors import ApiError
from samplepool.cluster.server.isolation.memory import AnswerBudget

LARGE = SMALL_ANSWER_VALUES + 1


def order_of_starts(tenants):
    """They arrive in this order, and there is room for one at a time."""
    order = []

    async def answer(budget, tenant):
        async with budget.reserve(LARGE, tenant):
            order.append(tenant.name)
            await asyncio.sleep(0.001)

    async def answer_all():
        budget = AnswerBudget(LARGE)
        await asyncio.gather(*(answer(budget, tenant) for tenant in tenants))

    asyncio.run(answer_all())
    return "".join(order)


def test_tenants_take_turns():
    assert order_of_starts(map(Tenant, "aaaaaabb")) == "aababaaa"


def test_a_tenant_has_no_more_waiting_than_its_limit():
    assert order_of_starts([Tenant("a", max_calls=2)] * 3) == "aaa"
    with pytest.raises(ApiError, match="max_concurrent_requests is 2") as refused:
        order_of_starts([Tenant("a", max_calls=2)] * 4)
    assert (refused.value.status, refused.value.refusal) == (429, "tenant_limit")
