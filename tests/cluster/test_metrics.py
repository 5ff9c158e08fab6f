import numpy as np
import pytest

from samplepool.cluster import metrics, recent


@pytest.mark.parametrize("median", [0.02, 0.3, 1.2, 9])
def test_prometheus_reads_the_p99_of_first_tokens_within_a_tenth(median):
    """`histogram_quantile` interpolates within the bucket."""
    times = np.random.default_rng(0).lognormal(np.log(median), 0.2, 300)
    bounds = metrics._FINE_BUCKETS
    below = [np.mean(times <= bound) for bound in bounds]
    index = np.searchsorted(below, 0.99)
    read = np.interp(0.99, below[index - 1 : index + 1], bounds[index - 1 : index + 1])
    assert read == pytest.approx(np.quantile(times, 0.99), rel=0.1)
    assert set(metrics._BUCKETS) < set(bounds)  # Users' queries name these.


def test_recent_activity_covers_the_last_minute(monkeypatch):
    clock = [1000.0]
    monkeypatch.setattr(recent.time, "monotonic", lambda: clock[0])
    activity = recent.RecentActivity()
    for second in range(200):
        activity.add(50 if second >= 100 else 7, [second / 100])
        clock[0] += 1
    assert activity.tokens_per_second() == 50
    assert [activity.time_to_first_token(share) for share in (0.5, 0.99)] == [1.69, 1.99]
    clock[0] += 61
    assert (activity.tokens_per_second(), activity.time_to_first_token(0.5)) == (0, None)
