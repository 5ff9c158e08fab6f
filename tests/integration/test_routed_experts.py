"""Routed experts cross a real pipeline, a restart and `Pool.connect` unchanged."""

import numpy as np
import pytest
from threaded_pool import ThreadedPool

from samplepool import Pool, SamplingParams
from samplepool.testing import kill_shard

PROMPT = {"prompt_token_ids": list(range(3, 50))}
PARAMS = SamplingParams(seed=1, max_tokens=200, ignore_eos=True, return_routed_experts=True)


@pytest.mark.long
def test_a_connected_pool_streams_them_through_the_loss_of_a_stage(tiny_model):
    folder = tiny_model("deepseek_v3")  # Its first layer has no experts.
    with ThreadedPool(folder) as plain:
        [expected] = plain.generate(PROMPT, PARAMS)[0].outputs
    options = {"pipeline_parallel_size": 2, "kv_cache_tokens": 512, "max_num_batched_tokens": 20}
    with Pool(folder, name="routed", **options) as pool, Pool.connect("routed") as connected:
        chunks = connected.stream(PROMPT, PARAMS)
        next(chunks)
        pool.pause()
        assert pool.status().running
        kill_shard(pool, shard=1)
        pool.resume()
        [last] = list(chunks)[-1].outputs
        assert pool.status().replicas[0].restarts == 1
    assert expected.routed_experts.shape == (246, 3, 3)
    np.testing.assert_array_equal(last.routed_experts, expected.routed_experts, strict=True)
