"""A start that cannot succeed ends soon, and says why."""

import time
import traceback

import pytest

from samplepool import Pool, PoolError
from samplepool.testing import make_tiny_model

pytestmark = pytest.mark.usefixtures("pool")


class OnArrival:
    """A plugin that makes this call in each shard that unpickles it."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __call__(self, logits, rows):
        pass

    def __reduce__(self):
        return self.call


def test_a_shard_that_hangs_while_it_loads_is_given_up(tmp_path):
    plugins = {"hang": OnArrival(time.sleep, 120)}
    with pytest.raises(PoolError, match=r"no progress within load_timeout \(5 s\)"):
        Pool(make_tiny_model(tmp_path), observers=plugins, load_timeout=5)


def test_a_shard_that_raises_while_it_loads_shows_where(tmp_path):
    plugins = {"fail": OnArrival(divmod, 1, 0)}
    with pytest.raises(PoolError, match=r"^shard 0 failed: ZeroDivisionError") as raised:
        Pool(make_tiny_model(tmp_path), observers=plugins)
    assert 'workers/assembly.py", line' in "".join(traceback.format_exception_only(raised.value))
