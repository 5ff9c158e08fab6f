"""`Pool`'s calls have the limits that the server and jobs have."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from admitting_pool import AdmittingPool
from processes import wait_until

from samplepool import InvalidParameterError, Pool, SamplingParams
from samplepool.testing import make_tiny_model

PROMPT = {"prompt_token_ids": [1] * 300}
HELLO = [{"role": "user", "content": "a" * 300}]


@pytest.fixture
def client(tmp_path):
    client = AdmittingPool(make_tiny_model(tmp_path), max_model_len=131_072)
    return client


@pytest.fixture
def pool(client):
    pool = Pool.__new__(Pool)
    pool._client = client
    return pool


def test_a_result_that_could_not_be_held_is_refused_before_any_work(pool, client):
    client.submit = None
    scores = SamplingParams(n=1024, prompt_logprobs=256, logprobs=256)
    outputs = SamplingParams(n=1024, max_tokens=2000, logprobs=20)
    for call, field in [
        (lambda: pool.generate(PROMPT, scores), "prompt_logprobs"),
        (lambda: pool.stream(PROMPT, scores), "prompt_logprobs"),
        (lambda: asyncio.run(anext(pool.stream_async(PROMPT, scores))), "prompt_logprobs"),
        (lambda: asyncio.run(pool.generate_async("a", outputs)), "max_tokens"),
        (lambda: next(pool.generate_iter(["a"], outputs)), "max_tokens"),
        (lambda: pool.chat(HELLO, outputs), "max_tokens"),
    ]:
        with pytest.raises(InvalidParameterError, match=f"^{field}: .* over 8388608 logprobs"):
            call()
    with pytest.raises(InvalidParameterError, match="index 1"):
        pool.generate(["a", "b"], [None, outputs])


def test_long_outputs_streams_and_a_chats_scores_are_not_refused(pool):
    assert pool.generate("a", SamplingParams(n=16, logprobs=20, max_tokens=None))
    assert next(pool.stream("a", SamplingParams(n=1024, max_tokens=2000, logprobs=20)))
    assert pool.chat(HELLO, SamplingParams(n=1024, prompt_logprobs=256))


@pytest.mark.parametrize(("logprobs", "ahead"), [(256, 4), (0, 20)])
def test_a_lazy_call_starts_only_as_many_requests_as_it_can_hold(pool, client, logprobs, ahead):
    client.holds = True
    params = SamplingParams(n=4, max_tokens=2000, logprobs=logprobs)
    most = 0
    with ThreadPoolExecutor(1) as thread:
        results = thread.submit(list, pool.generate_iter(["a"] * 20, params))
        for _ in range(20 // ahead):
            wait_until(lambda: len(client.running) >= ahead, 10)
            running = list(client.running)
            most = max(most, len(running))
            client.holds = len(running) == ahead  # Or a failure would hang here.
            for request in reversed(running):
                client.finish(request)
            if not client.holds:
                break
    assert (most, len(results.result())) == (ahead, 20)
