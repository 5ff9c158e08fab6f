"""Whole CUDA and JAX pools, dense and MoE, against transformers and in every split."""

import pytest
import torch
from family_folders import save_with_tokenizer
from models import oracle, oracle_greedy
from trainers import bits

from samplepool import Pool, SamplingParams

# The longer one leaves the first block of a sliding layer behind.
PROMPTS = [{"prompt_token_ids": [5, 9, 200, 31, 7] * times} for times in (17, 1)]
LIMITS = {"max_model_len": 128, "max_num_seqs": 4, "max_num_batched_tokens": 48}
two_gpus_or_none = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs")


def assert_as_in_transformers(folder, result):
    [output] = result.outputs
    prompt = tuple(result.prompt_token_ids)
    assert list(output.token_ids) == oracle_greedy(folder, prompt, 3)
    history = torch.tensor([[*prompt, *output.token_ids[:-1]]])
    is_moe = result.params.return_routed_experts
    with torch.no_grad():
        theirs = oracle(folder)(history, **({"output_router_logits": True} if is_moe else {}))
    expected = theirs.logits[0, -3:].log_softmax(1).amax(1).tolist()
    found = [own[x].logprob for x, own in zip(output.token_ids, output.logprobs, strict=True)]
    assert found == pytest.approx(expected, abs=1e-4)
    if is_moe:
        experts = torch.stack(theirs.router_logits, 1).topk(2).indices.sort().values
        assert output.routed_experts.tolist() == experts.tolist()


@pytest.mark.long
@pytest.mark.parametrize("name", ["smollm3", "gpt_oss"])
@pytest.mark.parametrize(
    "device",
    [
        pytest.param({"device": "cuda"}, id="cuda", marks=two_gpus_or_none),
        pytest.param({"backend": "jax", "device": "cpu"}, id="jax"),
    ],
)
def test_a_pool_has_the_logprobs_of_transformers_and_the_same_bits(device, name, tmp_path):
    folder = save_with_tokenizer(name, tmp_path / "model")
    is_moe = name == "gpt_oss"
    greedy = SamplingParams(temperature=0, max_tokens=3, logprobs=1, return_routed_experts=is_moe)
    answers = []
    for split in ({}, {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}):
        with Pool(str(folder), dtype="float32", **device, **LIMITS, **split) as pool:
            results = pool.generate(PROMPTS, greedy)
        answers.append(bits(results))
        for result in results:
            assert_as_in_transformers(folder, result)
    assert answers[0] == answers[1] == answers[2]
