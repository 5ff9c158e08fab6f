"""A quantized model sleeps, takes adapters and is updated as its float32 copy is."""

import shutil

import pytest
import torch
from model_folders import describe, edit_json, warnings_for
from models import save_tiny
from quantized_models import EXPERTS, RECIPES, USUAL, BlockFp8, Mxfp4, int4, quantize
from safetensors.torch import load_file
from threaded_pool import ThreadedPool
from trainers import bits, retrained, save_like, trained_adapter

from samplepool import InvalidParameterError, SamplingParams
from samplepool.workers.vllm.description import Vllm

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

PROMPTS = [{"prompt_token_ids": list(range(3, 3 + length))} for length in (5, 40)]
QUERY = "model.layers.0.self_attn.q_proj.weight"
NORM = "model.norm.weight"
INT4 = int4(strategy="channel", symmetric=False)
CASES = {
    "fp8": ("llama", {USUAL: BlockFp8(16, 12)}),
    "int4": ("llama", {"": INT4}),
    "int4 experts": ("granitemoe", {USUAL: INT4}),
    "mxfp4": ("gpt_oss", {EXPERTS: Mxfp4()}),
}


def answers(pool, lora=None):
    params = SamplingParams(seed=1, max_tokens=6, logprobs=1, ignore_eos=True, lora=lora)
    return bits(pool.generate(PROMPTS, params))


def fresh_answers(folder):
    with ThreadedPool(folder) as pool:
        return answers(pool)


@pytest.fixture(scope="module")
def versions(tiny_model, tmp_path_factory):
    """(case, seed) gives a quantized folder and its float32 copy."""
    root = tmp_path_factory.mktemp("quantized")

    def version(case, seed=0):
        name, quantizers = CASES[case]
        own = root / f"{case}-{seed}"
        if not own.exists():
            original = tiny_model(name)
            if case == "mxfp4":
                original = own / "whole groups"
                save_tiny(name, original, RECIPES)
            trained = save_like(retrained(original, seed), original, own / "original")
            quantize(trained, own, quantizers)
        return own / "quantized", own / "floats"

    return version


@pytest.mark.parametrize("case", CASES)
def test_a_new_folder_gives_the_bits_of_its_floats_also_after_a_sleep_and_a_kill(case, versions):
    folder, floats = versions(case, 1)
    expected = fresh_answers(floats)
    with ThreadedPool(versions(case)[0], tensor_parallel_size=2, pipeline_parallel_size=2) as pool:
        before = answers(pool)
        held = [runner._backend.weights.nbytes for runner in pool.living[0].local.all_runners]
        pool.sleep(2)
        pool.wake_up()
        assert answers(pool) == before
        assert held == [x._backend.weights.nbytes for x in pool.living[0].local.all_runners]
        pool.update_weights(folder)
        assert answers(pool) == expected != before
        pool.sleep(1)
        pool.wake_up()
        assert answers(pool) == expected
        pool.living[0].is_dead = True
        assert answers(pool) == expected


@pytest.mark.parametrize("case", ["fp8", "int4"])
def test_one_matrix_and_a_norm_are_updated_from_memory(case, versions):
    new, new_floats = (load_file(folder / "model.safetensors") for folder in versions(case, 1))
    folder, floats = versions(case)
    with ThreadedPool(folder) as pool, ThreadedPool(floats) as float_pool:
        before = answers(pool)
        for own, tensors in ((pool, new), (float_pool, new_floats)):
            part = {name: x for name, x in tensors.items() if name.startswith((QUERY, NORM))}
            own.update_weights(part, complete=False)
        assert answers(pool) == answers(float_pool) != before


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("fp8", {}),
        ("int4", {"target_modules": ["embed_tokens", "lm_head"], "modules_to_save": ["k_proj"]}),
        ("int4 experts", {"target_modules": [], "target_parameters": ["experts.gate_up_proj"]}),
    ],
)
def test_an_adapter_gives_the_bits_that_it_does_on_the_floats(case, options, versions):
    adapter = trained_adapter(versions(case)[1], 0, **options)
    found = []
    for folder, shards in zip(versions(case), (2, 1), strict=True):
        with ThreadedPool(folder, max_loras=1, tensor_parallel_size=shards) as pool:
            pool.load_lora("tuned", adapter)
            found.append((answers(pool, "tuned"), answers(pool)))
    assert found[0] == found[1]
    assert found[0][0] != found[0][1]


def spoiled(tensor, value):
    tensor = tensor.clone()
    tensor.view(-1)[-1] = value
    return tensor


@pytest.mark.parametrize("case", ["fp8", "int4"])
def test_an_update_that_is_not_in_the_stored_form_is_refused_and_changes_nothing(
    case, versions, tmp_path
):
    folder, floats = versions(case, 1)
    good = load_file(folder / "model.safetensors")
    codes, scales = (QUERY, f"{QUERY}_scale_inv")
    if case == "int4":
        codes, scales = f"{QUERY}_packed", f"{QUERY}_scale"
    other_scheme = shutil.copytree(folder, tmp_path / "other")
    edit_json(other_scheme / "config.json", quantization_config=BlockFp8(16, 13).config)
    refused = [
        (retrained(floats, 2), "has it quantized; send model"),
        (floats, "differs in quantization_config"),
        (other_scheme, "differs in quantization_config"),
        ({codes: good[codes]}, f"has to come with {scales}"),
        ({scales: good[scales]}, f"has to come with {codes}"),
        (good | {codes: good[codes].view(torch.uint8)}, "has the (dtype|shape)"),
        (good | {scales: spoiled(good[scales], torch.nan)}, "has a NaN"),
        (good | {scales: spoiled(good[scales], 1e35)}, r"a scale of 2\*\*100 or more"),
    ]
    if case == "fp8":
        refused.append((good | {codes: spoiled(good[codes], torch.nan)}, "weight has a NaN"))
    else:
        refused.append((good | {f"{QUERY}_shape": torch.tensor([108, 107])}, r"says \[108, 107\]"))
    with ThreadedPool(versions(case)[0]) as pool:
        before = answers(pool)
        pool.sleep(1)  # So no shard reads the update, and the pool alone has to refuse it.
        for source, message in refused:
            with pytest.raises(InvalidParameterError, match=message):
                pool.update_weights(source, complete=False)
        pool.wake_up()
        assert answers(pool) == before


def test_a_pool_warns_once_that_activations_are_not_quantized(versions, caplog):
    warnings = warnings_for(versions("fp8")[0], caplog, device="cpu")
    assert warnings.count("activation_scheme is not applied: activations and the KV") == 1
    assert "quantiz" not in warnings_for(versions("int4")[0], caplog, device="cpu")


def test_auto_leaves_to_vllm_only_what_it_has_to(versions, tmp_path, monkeypatch):
    monkeypatch.setattr(Vllm, "install_problem", lambda *_: None)
    folder = shutil.copytree(versions("int4")[0], tmp_path / "model")
    [config] = describe(folder, device="cpu").group_configs.values()
    assert config.backend != "vllm"
    edit_json(folder / "config.json", quantization_config={"quant_method": "awq"})
    [config] = describe(folder, device="cpu").group_configs.values()
    assert config.backend == "vllm"
