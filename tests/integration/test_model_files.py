"""A running pool and its model's files."""

import shutil

import pytest
from model_folders import edit_json

from samplepool import Pool, PoolError, SamplingParams
from samplepool.testing import kill_shard, make_tiny_model

pytestmark = pytest.mark.usefixtures("pool")  # For its Ray.


def test_a_pool_keeps_its_models_bans_and_says_when_the_files_have_changed(tmp_path, caplog):
    folder = make_tiny_model(tmp_path / "model")
    newer = make_tiny_model(tmp_path / "newer", seed=1)
    edit_json(folder / "generation_config.json", suppress_tokens=[252])
    params = SamplingParams(seed=1, ignore_eos=True, logit_bias={252: 100, 70: 50})
    with Pool(folder) as pool:
        shutil.copy(newer / "model.safetensors", folder)
        assert pool.generate("Hi", params)[0].outputs[0].token_ids == [70] * 16

        kill_shard(pool)
        [result] = pool.generate("Hi", params)
        assert f"{folder / 'model.safetensors'} on this node is not" in result.error.message
        assert result.error.code == "worker_died"
        assert str(folder / "model.safetensors") in pool.status().error
        assert caplog.text.count("cannot start") <= 2
        with pytest.raises(PoolError, match="its content differs"):
            pool.generate("Hi", params)
