"""Adapters give PEFT's logits, and a row's bits depend on its own adapter alone."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from model_folders import edit_json
from peft import PeftModel, get_peft_model_state_dict
from processes import wait_until
from threaded_pool import ThreadedPool
from trainers import bits, retrained, trained_adapter

from samplepool import InvalidParameterError, SamplingParams

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TOKENS = np.random.default_rng(0).integers(211, size=45).tolist()
PROMPT = {"prompt_token_ids": TOKENS}
PATTERNS = {"rank_pattern": {"k_proj": 17, r"1\.mlp\.up_proj": 1}, "alpha_pattern": {"v_proj": 3}}
VARIANTS = {
    "plain": ("llama-biased", {}),
    "rslora": ("qwen3", {"use_rslora": True, "r": 16}),
    "patterns": ("deep", PATTERNS),
    "some layers": ("qwen2", {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": 1}),
    "conv1d": ("gpt2", {"modules_to_save": ["ln_1", "wpe"]}),
    "tables": ("deep", {"target_modules": ["embed_tokens", "lm_head", "o_proj"]}),
    "tied table": ("llama", {"target_modules": ["embed_tokens", "q_proj"]}),
    "tied head": ("llama", {"modules_to_save": ["lm_head", "norm"]}),
    "tied embedding": ("llama", {"modules_to_save": ["embed_tokens"]}),
    "kept tied": ("llama", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied factors": (
        "llama",
        {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True},
    ),
    "fused part": (
        "llama-biased",
        {"target_modules": ["q_proj"], "modules_to_save": ["k_proj", "gate_proj"]},
    ),
}


def params(lora=None, **fields):
    return SamplingParams(**{"seed": 1, "logprobs": 1, "ignore_eos": True, "lora": lora} | fields)


def assert_matches_peft(pool, name, model):
    [result] = pool.generate(PROMPT, params(name, max_tokens=0, prompt_logprobs=211))
    found = [[row[token].logprob for token in range(211)] for row in result.prompt_logprobs[1:]]
    with torch.no_grad():
        expected = model(torch.tensor([TOKENS])).logits[0, :-1].log_softmax(-1)
        with model.disable_adapter():
            without = model(torch.tensor([TOKENS])).logits[0, :-1].log_softmax(-1)
    assert (expected - without).abs().max() > 0.05
    np.testing.assert_allclose(found, expected, atol=2e-4)


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_adapter_gives_pefts_logits_from_a_folder_a_model_or_tensors(
    variant, tiny_model, tmp_path
):
    name, options = VARIANTS[variant]
    model = trained_adapter(tiny_model(name), 0, **options)
    model.save_pretrained(tmp_path)
    tensors = get_peft_model_state_dict(model)
    with ThreadedPool(
        tiny_model(name), tensor_parallel_size=2, max_loras=1, max_lora_rank=17
    ) as pool:
        for source, config in [
            (tmp_path, None),
            (model, None),
            (tensors, model.active_peft_config),
        ]:
            pool.load_lora("one", source, config=config)
            assert_matches_peft(pool, "one", model)


@pytest.mark.parametrize("seed", range(4))
def test_a_rows_bits_depend_on_neither_its_neighbours_nor_its_slot_nor_the_split(seed, tiny_model):
    rng, folder = np.random.default_rng(seed), tiny_model("deep")
    recipes = [{}, PATTERNS, {"modules_to_save": ["lm_head", "norm"]}, VARIANTS["tables"][1]]
    adapters = {str(n): trained_adapter(folder, n, **own) for n, own in enumerate(recipes)}
    prompts = [{"prompt_token_ids": TOKENS[: rng.choice([1, 7, 40, 45])]} for _ in range(24)]
    names = [None, *adapters]
    each = [params(names[rng.integers(5)], seed=row, prompt_logprobs=0) for row in range(24)]
    each[::2] = [own.model_copy(update={"prompt_logprobs": None}) for own in each[::2]]

    expected = {}
    with ThreadedPool(folder) as plain, ThreadedPool(folder, max_loras=1, max_lora_rank=17) as one:
        for name in names:
            if name:
                one.load_lora(name, adapters[name])
            for row in (row for row in range(24) if each[row].lora == name):
                [expected[row]] = (one if name else plain).generate(prompts[row], each[row])
            if name:
                one.unload_lora(name)
    options = {
        "threads": 1 + seed % 2,
        "tensor_parallel_size": 1 + seed % 3,
        "pipeline_parallel_size": 1 + seed // 3,
        "max_num_batched_tokens": [512, 13, 100, 50][seed],
        "speculative_config": {"prompt_lookup_min": 1} if seed == 2 else None,
    }
    with ThreadedPool(folder, max_loras=5, max_lora_rank=64, **options) as pool:
        for name in rng.permutation(list(adapters)):
            pool.load_lora(str(name), adapters[name])
        for _ in range(2):  # The second time, prompts come from the cache.
            for row, result in enumerate(pool.generate(prompts, each)):
                assert bits([result]) == bits([expected[row]])
                assert result.prompt_logprobs == expected[row].prompt_logprobs
                assert result.system_fingerprint == expected[row].system_fingerprint
        assert pool.metric("prefix_cache_hits_total") > 0
    assert len({result.system_fingerprint for result in expected.values()}) == len(
        {own.lora for own in each}
    )


def test_an_adapter_outlasts_an_update_a_sleep_and_a_kill(tiny_model):
    base = retrained(tiny_model("llama-biased"), 1)
    options = {"target_modules": ["embed_tokens", "q_proj"], "modules_to_save": ["k_proj"]}
    model = trained_adapter(base, 0, **options)
    with ThreadedPool(tiny_model("llama-biased"), max_loras=2) as pool:
        pool.load_lora("one", model, version="v1")
        pool.update_weights(base, version="w1")
        assert_matches_peft(pool, "one", model)
        pool.sleep()
        pool.load_lora("two", model)
        pool.wake_up()
        assert_matches_peft(pool, "two", model)
        pool.living[0].is_dead = True
        assert_matches_peft(pool, "one", model)
        [result] = pool.generate(PROMPT, params("one"))
        assert (result.weight_version, result.lora_version) == ("w1", "v1")
        assert pool.verify(result)[0]


def test_a_table_that_peft_saves_unchanged_follows_an_update(tiny_model, tmp_path):
    folder, options = tiny_model("deep"), {"target_modules": ["lm_head", "embed_tokens"]}
    trained_adapter(folder, 0, **options).save_pretrained(tmp_path, save_embedding_layers=True)
    base = retrained(folder, 1)
    with ThreadedPool(folder, max_loras=1) as pool:
        pool.load_lora("one", tmp_path)
        pool.update_weights(base)
        assert_matches_peft(pool, "one", trained_adapter(base, 0, **options))
        pool.load_lora("one", tmp_path)  # Now its tables differ, and PEFT would use them.
        assert_matches_peft(pool, "one", PeftModel.from_pretrained(base.float(), tmp_path))


def test_an_adapter_loads_from_the_parameters_that_are_trained(tiny_model):
    model = trained_adapter(tiny_model("llama"), 0, modules_to_save=["norm"])
    trained = ((name, x) for name, x in model.named_parameters() if x.requires_grad)
    with ThreadedPool(tiny_model("llama"), max_loras=1) as pool:
        pool.load_lora("one", trained, config=model.active_peft_config)
        assert_matches_peft(pool, "one", model)


def test_replacing_an_adapter_waits_for_its_own_requests_and_for_no_others(tiny_model):
    old, new = (trained_adapter(tiny_model("llama"), seed) for seed in range(2))
    long = params("one", max_tokens=100)
    with ThreadedPool(tiny_model("llama"), max_loras=1) as pool, ThreadPoolExecutor() as threads:
        expected = {}
        for version, model in [("new", new), ("old", old)]:
            pool.load_lora("one", model, version=version)
            expected[version] = bits(pool.generate(PROMPT, long))
        pool.before_step = lambda _: time.sleep(0.01)
        running = threads.submit(pool.generate, PROMPT, long)
        wait_until(lambda: pool.status().running)
        loading = threads.submit(pool.load_lora, "one", new, version="new")
        wait_until(lambda: pool._client._engine._dispatcher.is_holding)
        later = threads.submit(pool.generate, PROMPT, long)
        wait_until(lambda: pool.status().waiting)
        pool.generate(PROMPT, params(max_tokens=2))
        assert not loading.done()
        pool.before_step = lambda _: None
        loading.result(60)
        pool.unload_lora("one")
        for call, version in [(running, "old"), (later, "new")]:
            assert (bits(call.result()), call.result()[0].lora_version) == (
                expected[version],
                version,
            )
        with pytest.raises(InvalidParameterError, match="lora: no adapter is named 'one'"):
            pool.generate(PROMPT, long)


def test_a_bad_adapter_is_refused_by_name_and_the_loaded_one_stays(tiny_model, tmp_path):
    folder = tiny_model("llama")
    model = trained_adapter(folder, 0)
    model.save_pretrained(tmp_path / "good")
    tensors, config = get_peft_model_state_dict(model), model.active_peft_config.to_dict()
    first = next(iter(tensors))

    def edited(**changes):
        copy = shutil.copytree(tmp_path / "good", tmp_path / str(len(list(tmp_path.iterdir()))))
        edit_json(copy / "adapter_config.json", **changes)
        return copy

    cases = [
        (trained_adapter(folder, 0, use_dora=True), "use_dora=True is not supported"),
        (trained_adapter(folder, 0, bias="all"), "bias='all' is not supported"),
        (trained_adapter(folder, 0, trainable_token_indices=[3]), "trainable_token_indices"),
        (trained_adapter(folder, 0, r=17), "rank 17, and the pool's max_lora_rank is 16"),
        (trained_adapter(tiny_model("deep"), 0), "do not fit|no part of the model"),
        (edited(peft_type="IA3"), "peft_type='IA3'"),
        (edited(init_lora_weights="pissa"), "init_lora_weights='pissa'"),
        (edited(lora_bias=True), "lora_bias"),
        (edited(alora_invocation_tokens=[1]), "alora_invocation_tokens"),
        (edited(from_the_future=1), "from_the_future"),
        (edited(r=8), "rank 4, and the adapter's config says 8"),
        (edited(lora_alpha="8"), "lora_alpha='8' should be a number"),
        (edited(use_rslora="false"), "use_rslora"),
        (edited(alpha_pattern={"(": 1}), "alpha_pattern"),
        (folder, "has no adapter_config.json"),
        ({key: x for key, x in tensors.items() if key != first}, "lacks its lora_A"),
        (tensors | {first: tensors[first] * torch.inf}, "NaN"),
        ({}, "no lora_A and lora_B"),
        (dict(list(tensors.items())[:14]), "lacks model.layers.1.self_attn.q_proj.lora_A"),
        (edited(modules_to_save=["norm"]), "lacks model.norm.weight"),
        (edited(target_modules="(", layers_to_transform=0), "target_modules"),
        (model.state_dict(), "is the model's own, and not in the adapter's modules_to_save"),
    ]
    with ThreadedPool(folder, lora_modules={"one": tmp_path / "good"}) as pool:
        loaded = pool.status().loras
        for source, message in cases:
            with pytest.raises(InvalidParameterError, match=message):
                pool.load_lora("one", source, config=config if isinstance(source, dict) else None)
        with pytest.raises(InvalidParameterError, match="config: is needed with bare tensors"):
            pool.load_lora("one", tensors)
        with pytest.raises(InvalidParameterError, match="max_loras: is 1, so 'two' has no room"):
            pool.load_lora("two", model)
        with pytest.raises(InvalidParameterError, match="no adapter is named 'two'; loaded: 'one'"):
            pool.unload_lora("two")
        with pytest.raises(InvalidParameterError, match="name: is the model's own"):
            pool.load_lora(str(folder), model)
        assert pool.status().loras == loaded
        assert_matches_peft(pool, "one", model)
