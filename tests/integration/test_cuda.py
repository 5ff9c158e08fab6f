"""A pool on the Triton kernels: on two GPUs, or under the interpreter."""

import pytest
import torch
from models import oracle_greedy

from samplepool import Pool, SamplingParams
from samplepool.cluster.testing.tiny_model import make_tiny_model

PROMPT = (5, 9, 200, 31, 7)


@pytest.mark.long
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")
def test_two_shards_give_the_greedy_tokens_of_transformers(tmp_path):
    folder = make_tiny_model(tmp_path)
    greedy = SamplingParams(temperature=0, max_tokens=3, logprobs=1)
    seeded = SamplingParams(seed=1, top_k=20, top_p=0.9, max_tokens=2, logprobs=1)
    with Pool(str(folder), device="cuda", dtype="float32", tensor_parallel_size=2) as pool:
        prompt = {"prompt_token_ids": list(PROMPT)}
        first, beside = pool.generate([prompt, prompt], [greedy, seeded])
        [alone] = pool.generate([prompt], seeded)
        [replica] = pool.status().replicas
    assert list(first.outputs[0].token_ids) == oracle_greedy(folder, PROMPT, 3)
    assert (alone.error, alone.outputs) == (None, beside.outputs)
    assert (replica.device_kind.split("-")[0], len(replica.shards)) == ("cuda", 2)
