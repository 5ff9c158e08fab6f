"""However a model was saved, it gives the logits of transformers or an error that says why not."""

import shutil

import numpy as np
import psutil
import pytest
import torch
import transformers
from local_shards import LocalShards
from model_folders import describe, edit_json
from models import oracle, oracle_logits
from safetensors.torch import load_file, save_file, save_model

from samplepool import InvalidParameterError
from samplepool.workers.weights.checkpoint import read_json
from samplepool.workers.weights.digests import digest_files
from samplepool.workers.weights.source import FolderSource

TOKENS = np.random.default_rng(0).integers(211, size=70).tolist()
SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"


def assert_logits(folder, expected_from=None, **layout):
    ours = LocalShards(folder, **layout).prefill(TOKENS)
    expected = oracle_logits(expected_from or folder, TOKENS)
    np.testing.assert_allclose(ours, expected, atol=1e-4, rtol=0)


def rewrite(folder, model, change):
    model.config.save_pretrained(folder)
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    save_file(change(tensors), folder / SINGLE, {"format": "pt"})


def renamed(rename):
    def save(model, folder):
        rewrite(folder, model, lambda tensors: {rename(k, model): v for k, v in tensors.items()})

    return save


def sharded(model, folder, **options):
    model.save_pretrained(folder, max_shard_size="100KB", **options)
    return sorted(path.name for path in folder.glob("*.safetensors"))


def with_safetensors(model, folder):
    model.config.save_pretrained(folder)
    save_model(model, folder / SINGLE, {"format": "pt"})


def in_mixed_dtypes(model, folder):
    dtypes = [torch.float64, torch.bfloat16, torch.float32, torch.float16, torch.float64]

    def convert(tensors):
        return {name: tensors[name].to(dtypes[n % 5]) for n, name in enumerate(tensors)}

    rewrite(folder, model, convert)


def with_extra_tensors(model, folder):
    names = ["model.layers.0.self_attn.rotary_emb.cos_cached", "rotary_emb.inv_freq"]
    if model.config.model_type == "gpt2":
        names = ["transformer.h.0.attn.masked_bias", "multiple_choice_head.summary.weight"]
    extra = {name: torch.ones(3) for name in [*names, "v_head.summary.weight"]}
    rewrite(folder, model, lambda tensors: tensors | extra)


def with_another_head(model, folder):
    rewrite(folder, model, lambda t: t | {"lm_head.weight": t["lm_head.weight"].flip(0)})


def beside_stale_shards(model, folder):
    for name in sharded(model, folder):
        save_file({k: -v for k, v in load_file(folder / name).items()}, folder / name)
    rewrite(folder, model, dict)


def under_a_configured_name(model, folder):
    with_another_head(model, folder)
    (folder / SINGLE).rename(folder / "ema.safetensors")
    rewrite(folder, model, dict)
    edit_json(folder / "config.json", transformers_weights="ema.safetensors")


def in_subfolders(model, folder):
    names = sharded(model, folder)
    moved = {name: f"part{number}/weights.safetensors" for number, name in enumerate(names)}
    for name, target in moved.items():
        (folder / target).parent.mkdir()
        (folder / name).rename(folder / target)
    weight_map = read_json(folder / INDEX)["weight_map"]
    edit_json(folder / INDEX, weight_map={key: moved[name] for key, name in weight_map.items()})


def as_links(model, folder):
    sharded(model, folder / "elsewhere")
    for path in (folder / "elsewhere").iterdir():
        (folder / path.name).symlink_to(path)


def without_architectures(model, folder):
    model.save_pretrained(folder)
    edit_json(folder / "config.json", without=["architectures"])


def from_fsdp(model, folder):
    model.save_pretrained(folder)
    edit_json(folder / "config.json", architectures=[f"FSDP{type(model).__name__}"])


LOADED_BY_TRANSFORMERS = {
    "sharded": sharded,
    "with_safetensors": with_safetensors,
    "every_tensor": renamed(lambda name, model: name),
    "no_prefix": renamed(lambda name, model: name.removeprefix(f"{model.base_model_prefix}.")),
    "two_prefixes": renamed(lambda name, model: f"{model.base_model_prefix}.{name}"),
    "in_mixed_dtypes": in_mixed_dtypes,
    "with_extra_tensors": with_extra_tensors,
    "with_another_head": with_another_head,
    "beside_stale_shards": beside_stale_shards,
    "under_a_configured_name": under_a_configured_name,
    "in_subfolders": in_subfolders,
    "as_links": as_links,
    "without_architectures": without_architectures,
    "from_fsdp": from_fsdp,
}
# transformers needs an argument for these, or starts from random weights.
LOADED_BY_US = {
    "compiled": renamed(lambda name, model: f"_orig_mod.{name}"),
    "distributed": renamed(lambda name, model: f"module._orig_mod.{name}"),
    "layers_compiled": renamed(lambda name, model: name.replace(".1.", ".1._orig_mod.")),
    "merged_by_peft": renamed(lambda name, model: f"base_model.model.{name}"),
    "variant": lambda model, folder: model.save_pretrained(folder, variant="fp32"),
    "sharded_variant": lambda model, folder: sharded(model, folder, variant="fp32"),
}


@pytest.mark.parametrize("name", ["llama", "llama-biased", "gpt2"])
@pytest.mark.parametrize("way", LOADED_BY_TRANSFORMERS)
def test_a_checkpoint_gives_the_logits_that_transformers_gets_from_it(
    way, name, tiny_model, tmp_path
):
    LOADED_BY_TRANSFORMERS[way](oracle(tiny_model(name)), tmp_path)
    describe(tmp_path)
    assert_logits(tmp_path)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_base_model_with_tied_embeddings_is_a_whole_model(name, tiny_model, tmp_path):
    oracle(tiny_model(name)).base_model.save_pretrained(tmp_path)
    assert_logits(tmp_path, shards=2)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("way", LOADED_BY_US)
def test_wrappers_and_a_lone_variant_change_no_logit(way, name, tiny_model, tmp_path):
    LOADED_BY_US[way](oracle(tiny_model(name)), tmp_path)
    assert_logits(tmp_path, expected_from=tiny_model(name))


def test_the_digest_covers_shards_of_one_name_in_several_subfolders(tiny_model, tmp_path):
    in_subfolders(oracle(tiny_model("llama")), tmp_path)
    before = describe(tmp_path).weights_digest
    path = tmp_path / "part0/weights.safetensors"
    save_file({name: -tensor for name, tensor in load_file(path).items()}, path)
    assert describe(tmp_path).weights_digest != before


def test_gpt2_takes_the_other_names_of_its_sizes(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("gpt2"), tmp_path / "model")
    sizes = {"hidden_size": 60, "num_attention_heads": 5, "num_hidden_layers": 2}
    usual = ["n_embd", "n_head", "n_layer", "n_positions"]
    edit_json(folder / "config.json", usual, **sizes, max_position_embeddings=256)
    assert_logits(folder)


@pytest.mark.parametrize("activation", ["gelu_fast", "gelu_python_tanh", "gelu_accurate"])
def test_the_other_names_of_gelu_mean_the_same(activation, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("gpt2"), tmp_path / "model")
    edit_json(folder / "config.json", activation_function=activation)
    assert_logits(folder)


def replace_with(make):
    def damage(path):
        path.unlink()
        make(path)

    return damage


DAMAGE = {
    "missing": (lambda path: path.unlink(), "lacks"),
    "broken_link": (replace_with(lambda path: path.symlink_to("gone")), "lacks"),
    "folder": (replace_with(lambda path: path.mkdir()), "lacks"),
    "empty": (lambda path: path.write_bytes(b""), "cannot read"),
    "cut_short": (lambda path: path.write_bytes(path.read_bytes()[:-9]), "cannot read"),
    "pointer": (
        lambda path: path.write_text("version https://git-lfs.github.com/"),
        "git lfs pull",
    ),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_shard_is_named(kind, tiny_model, tmp_path):
    damage, cause = DAMAGE[kind]
    name = sharded(oracle(tiny_model("llama")), tmp_path)[1]
    damage(tmp_path / name)
    with pytest.raises(InvalidParameterError, match=cause) as refusal:
        LocalShards(tmp_path, file_digests=digest_files(tmp_path))
    assert name in str(refusal.value)


@pytest.mark.parametrize(
    ("names", "named"),
    [
        (["pytorch_model.bin"], "has pytorch_model.bin; only safetensors"),
        (["consolidated.safetensors"], "has consolidated.safetensors"),
        (["model-00001-of-00002.safetensors"], "no .*index.json, but has model-00001"),
        (["model.a.safetensors", "model.b.safetensors"], "variants.*transformers_weights"),
    ],
)
def test_weights_that_are_not_read_are_named_in_the_refusal(names, named, tmp_path):
    transformers.LlamaConfig().save_pretrained(tmp_path)
    for name in names:
        (tmp_path / name).touch()
    with pytest.raises(InvalidParameterError, match=named):
        describe(tmp_path)


def test_an_adapter_inside_the_checkpoint_is_named(tiny_model, tmp_path):
    def adapt(tensors):
        adapted = {k.replace("q_proj.", "q_proj.base_layer."): v for k, v in tensors.items()}
        return adapted | {"model.layers.0.self_attn.q_proj.lora_A.default.weight": torch.ones(2)}

    rewrite(tmp_path, oracle(tiny_model("llama")), adapt)
    with pytest.raises(InvalidParameterError, match="LoRA adapter"):
        LocalShards(tmp_path)


def test_one_tensor_under_two_names_is_refused(tiny_model, tmp_path):
    again = {"module.model.norm.weight": torch.ones(108)}
    rewrite(tmp_path, oracle(tiny_model("llama")), lambda tensors: tensors | again)
    with pytest.raises(InvalidParameterError, match="one tensor twice"):
        LocalShards(tmp_path)


def test_what_has_been_read_of_a_checkpoint_leaves_the_process(tmp_path):
    save_file({str(number): torch.ones(4 << 20) for number in range(4)}, tmp_path / SINGLE)
    source = FolderSource(tmp_path, [SINGLE])
    assert [source.read_whole(name).sum() for name in source.names] == [4 << 20] * 4
    maps = psutil.Process().memory_maps()
    [resident] = [one.rss for one in maps if one.path == str(tmp_path / SINGLE)]
    assert resident < 16 << 20  # One tensor of the four.
