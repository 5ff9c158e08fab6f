"""Updates and adapters for the families whose tensors have several names and forms."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from families import FAMILIES
from family_folders import MULTIMODAL, multimodal_model, save_as_in_memory
from models import load
from peft import LoraConfig, get_peft_model_state_dict
from safetensors.torch import load_file, save_file
from threaded_pool import ThreadedPool
from trainers import bits, retrained, save_like, trained_adapter

from samplepool import InvalidParameterError, SamplingParams

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TOKENS = np.random.default_rng(0).integers(3, 211, size=50).tolist()
PROMPT = {"prompt_token_ids": TOKENS}
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def some_long(cases, usual):
    return [pytest.param(one, marks=() if one in usual else pytest.mark.long) for one in cases]


def answer(pool):
    params = SamplingParams(seed=1, max_tokens=4, logprobs=1, ignore_eos=True)
    return bits(pool.generate(PROMPT, params))


def fresh_answer(folder):
    with ThreadedPool(folder) as pool:
        return answer(pool)


def assert_all_give(expected, pool, old, sources):
    """Each source is a list of updates, which together replace the weights in `old`."""
    versions = set()
    for updates in sources:
        pool.update_weights(old)
        assert answer(pool) != expected
        for update in updates:
            version = pool.update_weights(update, complete=len(updates) == 1)
        assert answer(pool) == expected
        versions.add(version)
    assert len(versions) == 1


@pytest.mark.parametrize("name", some_long(FAMILIES, ["mixtral", "granitemoe", "gpt_neox"]))
def test_an_update_in_any_form_gives_a_fresh_pools_bits(name, tiny_model, tmp_path):
    old = tiny_model(name)
    model = retrained(old, 1)
    new = save_like(model, old, tmp_path / "new")
    tensors = list(model.state_dict().items())
    sources = [[model], [new], [save_as_in_memory(new, tmp_path / "fused")]]
    sources.append([tensors[::2], tensors[1::2]])
    with ThreadedPool(old, tensor_parallel_size=2) as pool:
        assert_all_give(fresh_answer(new), pool, old, sources)


@pytest.mark.parametrize("name", some_long(["mixtral", "qwen3_5_moe_text"], ["mixtral"]))
def test_a_checkpoint_with_fused_experts_takes_separate_ones(name, tiny_model, tmp_path):
    old = save_as_in_memory(tiny_model(name), tmp_path / "old")
    model = retrained(tiny_model(name), 1)
    new = save_like(model, old, tmp_path / "new")
    tensors = load_file(new / "model.safetensors")
    one = next(key for key in tensors if ".experts.1." in key)
    fused = next(key for key in model.state_dict() if key.endswith("gate_up_proj"))
    with ThreadedPool(old) as pool:
        assert_all_give(fresh_answer(new), pool, old, [[new], [model]])
        for source, problem in [
            ({one: tensors[one]}, "have to come together"),
            ({one: tensors[one][1:]}, "has the shape"),
            ({one.replace(".experts.1.", ".experts.99."): tensors[one]}, "no tensor"),
            (tensors | {one: tensors[one].float()}, "need one dtype"),
        ]:
            with pytest.raises(InvalidParameterError, match=problem):
                pool.update_weights(source)
    with (
        ThreadedPool(new) as pool,
        pytest.raises(InvalidParameterError, match=r"gate_up_proj.* has the shape"),
    ):
        pool.update_weights({fused: model.state_dict()[fused][1:]})


@pytest.mark.parametrize("name", some_long(MULTIMODAL, ["gemma3_text"]))
def test_a_multimodal_class_and_its_text_class_update_each_other(name, tmp_path):
    model = multimodal_model(name)
    model.save_pretrained(tmp_path / "old")
    text = transformers.AutoModelForCausalLM.from_config(model.config.text_config)
    text.model, text.lm_head = model.model.language_model, model.lm_head
    text.save_pretrained(tmp_path / "old text")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter *= 1.25
    model.save_pretrained(tmp_path / "new")
    text.save_pretrained(tmp_path / "new text")
    expected = fresh_answer(tmp_path / "new")
    sources = [[model], [text], [tmp_path / "new"], [tmp_path / "new text"]]
    for old in (tmp_path / "old", tmp_path / "old text"):
        with ThreadedPool(old) as pool:
            assert_all_give(expected, pool, old, sources)


@torch.no_grad()
def logprobs_of(model):
    return model(input_ids=torch.tensor([TOKENS])).logits[0, :-1].log_softmax(-1)


def assert_matches(pool, expected, without):
    params = SamplingParams(lora="one", max_tokens=0, prompt_logprobs=211)
    [result] = pool.generate(PROMPT, params)
    found = [[row[token].logprob for token in range(211)] for row in result.prompt_logprobs[1:]]
    assert (expected - without).abs().max() > 0.02
    np.testing.assert_allclose(found, expected, atol=3e-4)


def assert_matches_peft(folder, model, tmp_path):
    model.save_pretrained(tmp_path / "adapter")
    with model.disable_adapter():
        without = logprobs_of(model)
    with ThreadedPool(folder, tensor_parallel_size=2, max_loras=1, max_model_len=64) as pool:
        version = pool.load_lora("one", tmp_path / "adapter")
        assert_matches(pool, logprobs_of(model), without)
        assert pool.load_lora("one", model) == version


ADAPTERS = {
    **{name: (name, {}) for name in FAMILIES},
    **{
        f"{name} parameters": (name, {"target_modules": [], "target_parameters": EXPERTS + router})
        for name, router in {
            "granitemoe": ["router.weight"],
            "gpt_oss": ["router.weight"],
            "gemma4_text-moe": [],
            "qwen3_5_moe_text": ["gate.weight"],
            "deepseek_v3": ["gate.weight"],
        }.items()
    },
    "old names": ("mixtral", {"target_modules": ["w1", "w2", "w3", "gate"], "use_rslora": True}),
    "shared experts": ("deepseek_v3", {"target_modules": ["down_proj", "kv_b_proj"]}),
    "no routed experts": ("qwen3_5_moe_text", {"target_modules": ["down_proj", "in_proj_qkv"]}),
    "patterns": (
        "qwen3_moe",
        {
            "target_modules": ["q_proj"],
            "target_parameters": ["2.mlp.experts.down_proj", "gate.weight"],
            "rank_pattern": {"experts.down_proj": 3},
            "alpha_pattern": {"gate.weight": 20},
        },
    ),
    "saved experts": ("mixtral", {"target_modules": ["q_proj"], "modules_to_save": ["mlp"]}),
    "saved norms": ("gemma3_text", {"modules_to_save": ["q_norm", "input_layernorm"]}),
    "tables": ("gemma4_text", {"target_modules": ["embed_tokens", "embed_tokens_per_layer"]}),
    "head": ("gpt_neox", {"target_modules": ["lm_head", "query_key_value"]}),
}
USUAL_ADAPTERS = ["deepseek_v3", "gpt_oss parameters", "patterns", "head"]


@pytest.mark.parametrize("variant", some_long(ADAPTERS, USUAL_ADAPTERS))
def test_an_adapter_gives_pefts_logprobs(variant, tiny_model, tmp_path):
    name, options = ADAPTERS[variant]
    assert_matches_peft(tiny_model(name), trained_adapter(tiny_model(name), 0, **options), tmp_path)


@pytest.mark.parametrize("name", some_long(MULTIMODAL, ["gemma3_text"]))
def test_an_adapter_of_a_multimodal_class_may_have_factors_for_its_tower(name, tmp_path):
    base = multimodal_model(name)
    base.save_pretrained(tmp_path / "model")
    targets = r".*(language_model.*\.(q|o)_proj|vis.*\.(qkv|out_proj|linear))"
    model = trained_adapter(base, 0, target_modules=targets)
    assert any("vis" in key for key in get_peft_model_state_dict(model))
    assert_matches_peft(tmp_path / "model", model, tmp_path)


@pytest.mark.parametrize("is_fused", [False, True])
def test_an_adapter_for_each_expert_as_under_transformers_4_equals_its_merged_weights(
    is_fused, tiny_model, tmp_path
):
    folder = tiny_model("mixtral")
    config = LoraConfig(r=3, lora_alpha=6, target_modules=["w1", "w2", "w3", "gate"])
    weights = {key: one.float() for key, one in load_file(folder / "model.safetensors").items()}
    generator = torch.Generator().manual_seed(0)
    factors = {}
    for key, weight in weights.items():
        if "block_sparse_moe" in key:
            down = 0.08 * torch.randn(3, weight.shape[1], generator=generator)
            up = 0.08 * torch.randn(len(weight), 3, generator=generator)
            module = f"base_model.model.{key.removesuffix('.weight')}"
            factors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
            weight += 2 * up @ down
    merged = shutil.copytree(folder, tmp_path / "merged")
    save_file(weights, merged / "model.safetensors")
    expected, without = (logprobs_of(load(own, dtype=torch.float32)) for own in (merged, folder))

    if is_fused:
        folder = save_as_in_memory(folder, tmp_path / "fused")
    with ThreadedPool(folder, max_loras=1) as pool:
        pool.load_lora("one", factors, config=config)
        assert_matches(pool, expected, without)
        cut_short = {
            key: one for key, one in factors.items() if "1.block_sparse_moe.experts.4" not in key
        }
        with pytest.raises(InvalidParameterError, match=r"experts\.4"):
            pool.load_lora("one", cut_short, config=config)


def test_an_adapter_of_experts_that_is_not_whole_or_does_not_fit_is_refused(tiny_model):
    model = trained_adapter(tiny_model("qwen3_moe"), 0, r=8)
    tensors = get_peft_model_state_dict(model)
    down = "base_model.model.model.layers.2.mlp.experts.lora_A.weight"

    def without(part):
        return {key: one for key, one in tensors.items() if part not in key}

    with ThreadedPool(tiny_model("qwen3_moe"), max_loras=1, max_lora_rank=16) as pool:
        for source, problem in [
            (without("2.mlp.experts.base_layer"), r"lacks model.layers.2.mlp.experts.0.gate_proj"),
            (without("mlp.gate."), r"lacks model.layers.0.mlp.gate.lora_A"),
            (without(down), "lacks its lora_A"),
            (tensors | {down: tensors[down][:, 1:]}, r"do not fit its \(7, 74, 108\) or"),
        ]:
            with pytest.raises(InvalidParameterError, match=problem):
                pool.load_lora("one", source, config=model.active_peft_config)
        # PEFT doubles the rank where a gate and an up are fused.
        with pytest.raises(InvalidParameterError, match="has the rank 18"):
            pool.load_lora("one", trained_adapter(tiny_model("qwen3_moe"), 0, r=9))
