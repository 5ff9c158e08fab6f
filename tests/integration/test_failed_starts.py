"""A start that cannot succeed ends soon, and says why."""

import shutil
import time
import traceback

import pytest

from samplepool import Pool, PoolError, SamplingParams
from samplepool.testing import kill_shard, make_tiny_model

pytestmark = pytest.mark.usefixtures("pool")


class OnArrival:
    """A plugin that makes this call in each shard that unpickles it."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __call__(self, logits, rows):
        pass

    def __reduce__(self):
        return self.call


def test_a_folder_that_was_overwritten_is_named_at_the_first_restart(tmp_path, caplog):
    model = make_tiny_model(tmp_path / "model")
    newer = make_tiny_model(tmp_path / "newer", seed=1)
    params = SamplingParams(seed=1, max_tokens=4)
    with Pool(model) as pool:
        [before] = pool.generate("Hi", params)
        shutil.copyfile(newer / "model.safetensors", model / "model.safetensors")
        assert pool.generate("Hi", params)[0].outputs == before.outputs
        kill_shard(pool)
        [after] = pool.generate("Hi", params)
        assert after.error.code == "worker_died"
        assert str(model / "model.safetensors") in after.error.message
        assert str(model / "model.safetensors") in pool.status().error
    assert caplog.text.count("cannot start") == 1


def test_a_shard_that_hangs_while_it_loads_is_given_up(tmp_path):
    plugins = {"hang": OnArrival(time.sleep, 120)}
    with pytest.raises(PoolError, match=r"no progress within load_timeout \(5 s\)"):
        Pool(make_tiny_model(tmp_path), observers=plugins, load_timeout=5)


def test_a_shard_that_raises_while_it_loads_shows_where(tmp_path):
    plugins = {"fail": OnArrival(divmod, 1, 0)}
    with pytest.raises(PoolError, match=r"^shard 0 failed: ZeroDivisionError") as raised:
        Pool(make_tiny_model(tmp_path), observers=plugins)
    assert 'workers/assembly.py", line' in "".join(traceback.format_exception_only(raised.value))
