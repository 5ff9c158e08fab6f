"""Updates, adapters and sleep on real Ray actors, with a real model."""

import psutil
import torch
from models import SMOL
from processes import wait_until
from trainers import bits, trained_adapter
from transformers import AutoModelForCausalLM

from samplepool import Pool, SamplingParams
from samplepool.testing import kill_shard

PROMPTS = ["The capital of France is", "Count to ten, slowly and with care: " * 6]
PARAMS = SamplingParams(seed=3, max_tokens=8, logprobs=1)


def resident(pool):
    return sum(psutil.Process(shard.pid).memory_info().rss for shard in pool.status().shards)


def test_a_real_model_is_updated_adapted_and_put_to_sleep(pool):
    """The shared pool has the first weights, on another split."""
    expected = bits(pool.generate(PROMPTS, PARAMS))
    model = AutoModelForCausalLM.from_pretrained(SMOL)
    name = "model.layers.3.mlp.down_proj.weight"
    with Pool(SMOL, max_loras=1, check_recompilation=True) as trained:
        trained.update_weights({name: -model.state_dict()[name]}, version="broken")
        assert bits(trained.generate(PROMPTS, PARAMS)) != expected
        trained.update_weights(SMOL, version="mended")
        assert bits(trained.generate(PROMPTS, PARAMS)) == expected

        adapter = trained_adapter(model, 0, r=16, lora_alpha=2)
        trained.load_lora("one", adapter)
        [adapted] = trained.generate(PROMPTS[0], PARAMS.model_copy(update={"lora": "one"}))
        tokens = adapted.outputs[0].token_ids
        with torch.no_grad():
            logits = adapter(torch.tensor([adapted.prompt_token_ids + tokens])).logits[0]
        reference = logits[-len(tokens) - 1 : -1].log_softmax(-1)[range(len(tokens)), tokens]
        found = [row[x].logprob for x, row in zip(tokens, adapted.outputs[0].logprobs, strict=True)]
        torch.testing.assert_close(torch.tensor(found), reference, atol=1e-3, rtol=0)

        awake = resident(trained)
        trained.sleep()
        assert awake - resident(trained) > trained.status().shards[0].weight_bytes
        trained.wake_up()
        assert bits(trained.generate(PROMPTS, PARAMS)) == expected
        kill_shard(trained)
        assert trained.verify(adapted)[0].ok
        wait_until(lambda: trained.status().replicas[0].restarts == 1)
        assert bits(trained.generate(PROMPTS, PARAMS)) == expected
