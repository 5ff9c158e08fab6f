from dataclasses import replace

import pytest
from fake_pool import FakeReplica, assert_whole

from samplepool.cluster.routing import request_table
from samplepool.sampling.results import Logprobs
from samplepool.workers.messages import TokenDetails

TEN_VALUES = TokenDetails(Logprobs(-1.0, 1, list(range(9)), [-1.0] * 9, [1] * 9), None, None)


@pytest.fixture(autouse=True)
def _every_token_has_logprobs(monkeypatch):
    step = FakeReplica.run_step

    def with_details(replica, commands):
        report = step(replica, commands)
        rows = [row._replace(details=[TEN_VALUES] * len(row.token_ids)) for row in report.progress]
        return replace(report, progress=rows)

    monkeypatch.setattr(FakeReplica, "run_step", with_details)
    monkeypatch.setattr(request_table, "MAX_HELD_VALUES", 300)


def test_a_request_that_comes_to_hold_too_much_fails_alone(world):
    pool = world()
    large = pool.send([1, 2], count=100, n=2)
    small = pool.send([3, 4], count=30)
    result = large()
    assert (result.error.code, result.error.retryable) == ("too_large", False)
    assert sum(len(output.token_ids) for output in result.outputs) in (31, 32)
    assert_whole(small(), count=30)
    assert pool.total("request_failures_total") == 1
