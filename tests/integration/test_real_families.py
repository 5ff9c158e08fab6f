"""Real checkpoints of the families beyond Llama's and GPT-2's, on Ray."""

import numpy as np
import pytest
import torch
import transformers
from models import GRANITE, OLMO, PYTHIA, SMOL3, oracle, oracle_greedy, tokenizer
from torch.nn.utils.parametrize import register_parametrization

from samplepool import Pool, SamplingParams

PROMPTS = ["The capital of France is", "def fibonacci(n):", "Bees make honey because " * 12]
LARGE = [pytest.param(name, marks=pytest.mark.long) for name in (GRANITE, OLMO)]


def greedy_results(model):
    """It checks that each prompt has the same bits alone as in the batch."""
    params = SamplingParams(temperature=0, max_tokens=24, logprobs=0)
    with Pool(model, tensor_parallel_size=2, max_model_len=512) as pool:
        together = pool.generate(PROMPTS, params)
        pool.reset_prefix_cache()
        for prompt, result in zip(PROMPTS, together, strict=True):
            [alone] = pool.generate(prompt, params)
            assert alone.outputs[0].logprobs == result.outputs[0].logprobs
    return together


@pytest.mark.parametrize("model", [PYTHIA, *LARGE])
def test_greedy_text_is_that_of_transformers_alone_or_in_a_batch(model):
    try:
        for result in greedy_results(model):
            [output] = result.outputs
            expected = oracle_greedy(model, tuple(result.prompt_token_ids), 24)
            assert list(output.token_ids) == expected
            assert output.text == tokenizer(model).decode(expected, skip_special_tokens=True)
    finally:
        oracle.cache_clear()  # In float32 it takes up to 6 GB.


class Widened(torch.nn.Module):
    def forward(self, weight):
        return weight.float()


def widening_oracle(model):
    """It computes in float32, but holds its weights as they are stored, in half the memory."""
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="auto")
    for module in list(loaded.modules()):
        if hasattr(module, "weight"):
            register_parametrization(module, "weight", Widened(), unsafe=True)
    return loaded.eval()


@pytest.mark.long
@torch.no_grad()
def test_each_greedy_token_of_smollm3_is_the_first_choice_of_transformers():
    """One pass over a whole output, since `generate` would widen 3B weights for each token."""
    results = greedy_results(SMOL3)
    model = widening_oracle(SMOL3)
    for result in results:
        [output] = result.outputs
        history = torch.tensor([result.prompt_token_ids + output.token_ids[:-1]])
        logits = model(history, logits_to_keep=len(output.token_ids)).logits[0]
        best = logits.log_softmax(-1).max(-1)
        assert output.token_ids == best.indices.tolist()
        pairs = zip(output.logprobs, output.token_ids, strict=True)
        np.testing.assert_allclose(
            [own[token].logprob for own, token in pairs], best.values, atol=1e-3, rtol=0
        )
