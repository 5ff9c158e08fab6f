"""A pool on the Triton kernels: on two GPUs, or under the interpreter."""

import pytest
import torch
from models import oracle_greedy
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
