"""Real checkpoints of the families beyond Llama's and GPT-2's, on Ray."""

import pytest
from models import GRANITE, OLMO, PYTHIA, SMOL3, oracle, oracle_greedy, tokenizer

from samplepool import Pool, SamplingParams

PROMPTS = ["The capital of France is", "def fibonacci(n):", "Bees make honey because " * 12]
LARGE = [pytest.param(name, marks=pytest.mark.long) for name in (GRANITE, OLMO, SMOL3)]


@pytest.mark.parametrize("model", [PYTHIA, *LARGE])
def test_greedy_text_is_that_of_transformers_alone_or_in_a_batch(model):
    params = SamplingParams(temperature=0, max_tokens=24, logprobs=0)
    with Pool(model, tensor_parallel_size=2, max_model_len=512) as pool:
        together = pool.generate(PROMPTS, params)
        pool.reset_prefix_cache()
        alone = [pool.generate(prompt, params)[0] for prompt in PROMPTS]
    try:
        for result, single in zip(together, alone, strict=True):
            output = result.outputs[0]
            expected = oracle_greedy(model, tuple(result.prompt_token_ids), 24)
            assert list(output.token_ids) == expected
            assert output.text == tokenizer(model).decode(expected, skip_special_tokens=True)
            assert output.logprobs == single.outputs[0].logprobs
    finally:
        oracle.cache_clear()  # In float32 it takes up to 12 GB.
