"""The JAX back end on real Ray actors, with XLA's CPU devices in the place of chips."""

from functools import partial
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
import torch
from models import SMOL, oracle_greedy, tokenizer
from prometheus_client.parser import text_string_to_metric_families
from sampling_cases import random_request
from trainers import bits, retrained, trained_adapter

from samplepool import Pool, PoolError, SamplingParams
from samplepool.sampling.conformance.cases import PLUGINS
from samplepool.testing import make_tiny_model

pytestmark = pytest.mark.usefixtures("pool")

PROMPTS = ["Hello, my name is", "def fibonacci(n):", "The river rose. " * 9 + "By dawn"]
SEEDED = SamplingParams(top_p=0.95, frequency_penalty=0.3, seed=7, max_tokens=24, logprobs=2)
LIMITS = {"max_model_len": 256, "max_num_seqs": 16, "max_num_batched_tokens": 32}
CHECKED = {"backend": "jax", "device": "cpu", "check_recompilation": True, **LIMITS}


def compile_something(logits, rows):
    import jax

    jax.jit(lambda x: x + 1)(logits)


def favour(logits, rows):
    for values, row in zip(logits, rows, strict=True):
        values[len(row.output_token_ids) + row.args["after"]] += 9


def compilations(pool):
    address = f"http://127.0.0.1:{pool.status().metrics_port}/metrics"
    with build_opener(ProxyHandler({})).open(address, timeout=10) as reply:
        families = text_string_to_metric_families(reply.read().decode())
    name = "samplepool:compilations_after_warmup_total"
    [value] = [x.value for family in families for x in family.samples if x.name == name]
    return value


def scored(results):
    return [
        ([(x.token_ids, x.logprobs) for x in result.outputs], result.prompt_logprobs)
        for result in results
    ]


def assert_greedy_equals_transformers(pool):
    prompts = [tuple(tokenizer(pool.model).encode(prompt)) for prompt in PROMPTS]
    for penalty in (1.0, 1.3):
        params = SamplingParams(temperature=0, repetition_penalty=penalty, max_tokens=32)
        found = [result.outputs[0].token_ids for result in pool.generate(PROMPTS, params)]
        assert found == [oracle_greedy(pool.model, prompt, 32, penalty) for prompt in prompts]


def random_requests(count, vocab=257):
    rng, requests = np.random.default_rng(0), []
    for _ in range(count):
        params = random_request(rng, vocab, plugins=True, grammars=True).params
        length, most = int(rng.integers(1, rng.choice([8, 8, 30, 120]))), int(rng.integers(1, 7))
        changes = {
            "max_tokens": most,
            "min_tokens": min(params.min_tokens, most),
            "logprobs": params.logprobs and min(params.logprobs, 20),
            "prompt_logprobs": [None, None, None, 0, 3][rng.integers(5)],
        }
        prompt = {"prompt_token_ids": rng.integers(vocab, size=length).tolist()}
        requests.append((prompt, params.model_copy(update=changes)))
    return tuple(zip(*requests, strict=True))


@pytest.fixture(scope="module")
def two_devices(pool, tmp_path_factory):
    processors = {**PLUGINS.logits_processors, "favour": favour, "compile": compile_something}
    plugins = {"logits_processors": processors, "observers": dict(PLUGINS.observers)}
    folder = make_tiny_model(tmp_path_factory.mktemp("jax"))
    return partial(Pool, folder, tensor_parallel_size=2, metrics_port=0, **CHECKED, **plugins)


@pytest.fixture(scope="module")
def mesh(two_devices):
    with two_devices(devices_per_shard=2) as one_actor:
        yield one_actor


def test_500_random_requests_compile_nothing_and_do_not_disturb_each_other(mesh):
    prompts, params = random_requests(500)
    results = mesh.generate(prompts, params)
    assert sum(result.error is None for result in results) > 450
    alone = [mesh.generate(prompts[at], params[at])[0] for at in range(0, 500, 25)]
    assert scored(alone) == scored(results[::25])
    assert compilations(mesh) == 0


def test_two_actors_give_transformers_greedy_tokens_and_the_bits_of_one(two_devices, mesh):
    requests = random_requests(30)
    with two_devices() as actors:
        assert len({shard.pid for shard in actors.status().shards}) == 2
        assert_greedy_equals_transformers(actors)
        assert scored(actors.generate(*requests)) == scored(mesh.generate(*requests))

        # The actors update while they serve, and the mesh while it sleeps.
        before = bits(mesh.generate(PROMPTS, SEEDED))
        second = retrained(mesh.model, seed=1)
        actors.update_weights(second)
        mesh.sleep(level=2)
        mesh.update_weights(second)
        mesh.wake_up()
        assert bits(actors.generate(PROMPTS, SEEDED)) == bits(mesh.generate(PROMPTS, SEEDED))
        assert bits(mesh.generate(PROMPTS, SEEDED)) != before
        for updated in (actors, mesh):
            updated.update_weights(mesh.model)
            updated.sleep(level=1)
            updated.wake_up()
            assert bits(updated.generate(PROMPTS, SEEDED)) == before
        assert compilations(actors) == compilations(mesh) == 0


@pytest.mark.long
def test_two_actors_serve_an_adapter_beside_the_model_as_peft_does(two_devices, mesh):
    adapter = trained_adapter(mesh.model, seed=2, modules_to_save=["norm", "lm_head"])
    ids = tokenizer(mesh.model).encode(PROMPTS[0])
    tuned = SamplingParams(lora="tuned", temperature=0, max_tokens=8, ignore_eos=True)
    with two_devices(max_loras=2) as actors:
        actors.load_lora("tuned", adapter)
        for _ in range(2):
            adapted, *plain = actors.generate([PROMPTS[0], *PROMPTS], [tuned, *[SEEDED] * 3])
            tokens = list(adapted.outputs[0].token_ids)
            logits = adapter(torch.tensor([ids + tokens])).logits[0, len(ids) - 1 : -1]
            assert tokens == logits.argmax(1).tolist()
            assert bits(plain) == bits(mesh.generate(PROMPTS, SEEDED))
            actors.sleep()
            actors.wake_up()
        assert compilations(actors) == 0


def test_a_compilation_while_serving_fails_a_checked_pool(mesh):
    """It ends the pool, and so comes last."""
    [result] = mesh.generate("Hi", SamplingParams(logits_processors=["compile"], ignore_eos=True))
    assert "compiled after warm-up" in result.error.message
    with pytest.raises(PoolError, match="compiled after warm-up"):
        mesh.generate("Hi")
    assert compilations(mesh) > 0


@pytest.mark.long
def test_a_real_model_gives_transformers_tokens_and_the_same_bits_on_every_layout():
    seeded, fingerprints = [], set()
    # Devices, devices for each actor, and stages.
    for devices, own, stages in [(1, 1, 1), (3, 3, 1), (2, 1, 1), (4, 2, 1), (1, 1, 2)]:
        sizes = {"tensor_parallel_size": devices, "pipeline_parallel_size": stages}
        with Pool(SMOL, devices_per_shard=own, kv_cache_tokens=2048, **sizes, **CHECKED) as pool:
            assert len(pool.status().shards) == devices // own * stages
            assert_greedy_equals_transformers(pool)
            results = pool.generate(PROMPTS, SEEDED)
        seeded.append(scored(results))
        fingerprints.add(results[0].system_fingerprint)
    assert seeded == [seeded[0]] * len(seeded)
    assert len(fingerprints) == 1
