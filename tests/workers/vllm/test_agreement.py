from concurrent.futures import ThreadPoolExecutor

import numpy as np
from local_shards import connect

from samplepool.sampling import SamplingBatch, SamplingParams, SamplingRequest, create_sampler
from samplepool.workers.vllm.agreement import Follower, Leader


def test_a_follower_takes_the_leaders_tokens_and_failures_whatever_its_own_logits():
    logits = np.random.default_rng(0).normal(size=(4, 50)).astype(np.float32)
    logits[2, 7] = np.nan
    requests = [SamplingRequest(SamplingParams(seed=seed)) for seed in range(4)]
    batch, reference = SamplingBatch.from_requests(requests, 50), create_sampler("reference")

    def step(sampler, own):
        scores = sampler.score(own, [1, 2, 3, 4], [0] * 4)
        result = sampler.sample(own, batch.snapshot())
        return [x is None for x in scores], result.token_ids.tolist(), dict(result.errors)

    first, *others = connect(3)
    samplers = [Leader(reference, first), *map(Follower, others)]
    with ThreadPoolExecutor(3) as threads:
        outcomes = list(threads.map(step, samplers, [logits, logits * 0, -logits]))
    assert outcomes == [step(reference, logits)] * 3
    assert list(outcomes[0][2]) == [2]
