"""A pool on the Triton kernels: on two GPUs, or under the interpreter."""

import pytest
import torch
from family_folders import save_with_tokenizer
from models import oracle, oracle_greedy
from trainers import bits, retrained, trained_adapter

from samplepool import Pool, SamplingParams
from samplepool.cluster.testing.tiny_model import make_tiny_model

PROMPT = (5, 9, 200, 31, 7)


@pytest.mark.long
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")
def test_two_shards_give_the_greedy_tokens_of_transformers_through_updates_and_sleep(tmp_path):
    folder = make_tiny_model(tmp_path / "first")
    second = retrained(folder, seed=1)
    adapter = trained_adapter(second, seed=2, modules_to_save=["norm"])
    greedy = SamplingParams(temperature=0, max_tokens=3, logprobs=1)
    seeded = SamplingParams(seed=1, top_k=20, top_p=0.9, max_tokens=2, logprobs=1)
    options = {"device": "cuda", "dtype": "float32", "tensor_parallel_size": 2, "max_loras": 1}
    with Pool(str(folder), **options) as pool:
        prompt = {"prompt_token_ids": list(PROMPT)}
        first, beside = pool.generate([prompt, prompt], [greedy, seeded])
        [alone] = pool.generate([prompt], seeded)
        [replica] = pool.status().replicas

        pool.load_lora("tuned", adapter)
        pool.update_weights(second)
        both = [greedy, greedy.model_copy(update={"lora": "tuned"})]
        updated = pool.generate([prompt, prompt], both)
        pool.sleep(level=1)
        pool.wake_up()
        assert bits(pool.generate([prompt, prompt], both)) == bits(updated)
        pool.sleep(level=2)
        pool.update_weights(folder)
        pool.wake_up()
        assert bits(pool.generate([prompt], greedy)) == bits([first])
        assert [x.pid for x in pool.status().shards] == [x.pid for x in replica.shards]
    for result, model in zip(updated, (second.float(), adapter), strict=True):
        ids = model.generate(input_ids=torch.tensor([PROMPT]), do_sample=False, max_new_tokens=3)
        assert list(result.outputs[0].token_ids) == ids[0, len(PROMPT) :].tolist()
    assert len({repr(bits([result])) for result in (first, *updated)}) == 3
    assert list(first.outputs[0].token_ids) == oracle_greedy(folder, PROMPT, 3)
    assert (alone.error, alone.outputs) == (None, beside.outputs)
    assert (replica.device_kind.split("-")[0], len(replica.shards)) == ("cuda", 2)


@pytest.mark.long
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")
def test_a_moe_has_the_tokens_and_experts_of_transformers_and_the_same_bits_in_any_split(tmp_path):
    folder = save_with_tokenizer("gpt_oss", tmp_path / "model")
    # The longer one leaves the first block of its sliding layer behind.
    prompts = [{"prompt_token_ids": ids} for ids in (PROMPT * 17, PROMPT)]
    greedy = SamplingParams(temperature=0, max_tokens=3, logprobs=1, return_routed_experts=True)
    options = {"device": "cuda", "dtype": "float32", "max_num_batched_tokens": 48}
    answers = []
    for split in ({}, {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}):
        with Pool(str(folder), **options, **split) as pool:
            results = pool.generate(prompts, greedy)
        answers.append(bits(results))
        for result in results:
            [output] = result.outputs
            prompt = tuple(result.prompt_token_ids)
            assert list(output.token_ids) == oracle_greedy(folder, prompt, 3)
            history = torch.tensor([[*prompt, *output.token_ids[:-1]]])
            logits = oracle(folder)(history, output_router_logits=True).router_logits
            experts = torch.stack(logits, 1).topk(2).indices.sort().values
            assert output.routed_experts.tolist() == experts.tolist()
    assert answers[0] == answers[1] == answers[2]
