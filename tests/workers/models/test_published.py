"""The families take what their publishers ship, and read it as transformers does."""

import copy
import dataclasses
import functools
import json
import math
import re

import numpy as np
import pytest
import torch
import transformers
from published import PUBLISHED

from samplepool import InvalidParameterError
from samplepool.workers.models.split import Split
from samplepool.workers.models.supported import ARCHITECTURES, architecture_for

each_model = pytest.mark.parametrize("name", PUBLISHED)
FAMILIES = {
    family.model_type: family for family in ARCHITECTURES.values() if family.accounts_for_every_key
}
EXPERT = re.compile(r"experts\.\d+\.(\w+)\.weight")


@functools.cache
def tensor_names(name):
    return frozenset(PUBLISHED[name].read_names() | PUBLISHED[name].unread_names())


def ours(config, names=frozenset()):
    return architecture_for(config)(config, names, Split())


def theirs(config):
    return transformers.CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))


def saved_again(config):
    """With all of transformers' defaults, and in the form that it saves today."""
    return json.loads(json.dumps(theirs(config).to_dict()))


def text_of(config):
    return config.get("text_config", config)


def shortened(name):
    """The published config with few layers, among which are all of its kinds of layer."""
    config = copy.deepcopy(PUBLISHED[name].config)
    text = text_of(config)
    layers = 6 if text["model_type"].startswith("gemma") else 4
    if text.get("num_kv_shared_layers"):
        layers = 10
        text["num_kv_shared_layers"] = 5
    text["num_hidden_layers"] = layers
    if "layer_types" in text:
        text["layer_types"] = text["layer_types"][:layers]
    return config


@functools.cache
def meta_model(name):
    """transformers' text model, which has shapes and no values."""
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(
            theirs(shortened(name)).get_text_config()
        )


def computation(model):
    log = model.log()
    return model.shape, log.calls, log.weights


@each_model
def test_the_config_is_accepted_with_no_warning(name):
    assert ours(PUBLISHED[name].config, tensor_names(name)).config.warnings == []


@each_model
def test_each_tensor_is_either_read_or_ignored(name):
    published = PUBLISHED[name]
    model = ours(published.config, tensor_names(name))
    read = {weight.name: weight.stored_shape for weight in model.log().weights}
    assert read.keys() == published.read_names()
    assert set(filter(model.ignores, tensor_names(name))) == published.unread_names()
    assert published.tensors in (None, len(read))
    assert published.parameters in (None, sum(map(math.prod, read.values())))


@each_model
def test_the_shapes_are_those_of_transformers(name):
    """transformers stacks the experts when it loads them, with each one's gate before its up."""
    log = ours(shortened(name), tensor_names(name)).log()
    shapes = {}
    for tensor, shape in {weight.name: weight.stored_shape for weight in log.weights}.items():
        tensor = tensor.replace(PUBLISHED[name].root, "model.").replace("block_sparse_moe", "mlp")
        if expert := EXPERT.search(tensor):
            is_down = expert[1] in ("down_proj", "w2")
            tensor = EXPERT.sub("experts.down_proj" if is_down else "experts.gate_up_proj", tensor)
            shape = PUBLISHED[name].experts, shape[0] * (1 if is_down else 2), shape[1]
        assert shapes.setdefault(tensor, shape) == shape

    model = meta_model(name)
    expected = {tensor: tuple(value.shape) for tensor, value in model.state_dict().items()}
    if model.config.tie_word_embeddings:
        del expected["lm_head.weight"]
    assert shapes == expected


@each_model
def test_each_layer_has_the_rope_scale_and_window_of_transformers(name):
    model = meta_model(name).model
    config = model.config
    rotary = type(model.rotary_emb)(config)
    kinds = getattr(config, "layer_types", None)
    architecture = ours(shortened(name), tensor_names(name))
    for index, layer in enumerate(model.layers):
        log = architecture.log(range(index, index + 1))
        if not hasattr(layer, "self_attn"):
            assert (log.ropes, log.caches) == ([], {})
            continue
        (rope,) = log.ropes
        (attention,) = log.caches.values()
        prefix = "" if hasattr(rotary, "inv_freq") else f"{kinds[index]}_"
        np.testing.assert_allclose(rope.frequencies, getattr(rotary, f"{prefix}inv_freq"), 1e-5)
        assert rope.amplitude == pytest.approx(getattr(rotary, f"{prefix}attention_scaling"))
        assert rope.interleaved == getattr(config, "rope_interleave", False)
        assert attention.scale == pytest.approx(layer.self_attn.scaling)
        slides = not kinds or kinds[index] == "sliding_attention"
        assert attention.window == (getattr(config, "sliding_window", None) if slides else None)


@pytest.mark.parametrize("name", ["Phi-3.5-mini-instruct", "Phi-4-mini-instruct"])
def test_longrope_changes_its_frequencies_at_the_length_where_transformers_does(name):
    model = meta_model(name).model
    rotary = type(model.rotary_emb)(model.config)
    (rope,) = ours(shortened(name)).log().ropes
    for length in 4096, 4097:
        cosines, _ = rotary(torch.zeros(1), torch.arange(length)[None])
        expected = cosines[0, :100, : len(rope.frequencies)]
        np.testing.assert_allclose(rope.table(length)[:100, 0], expected, atol=1e-4)


@each_model
def test_the_config_means_the_same_once_transformers_has_saved_it(name):
    config = shortened(name)
    again = ours(saved_again(config), tensor_names(name))
    assert again.config.warnings == []
    assert computation(again) == computation(ours(config, tensor_names(name)))


@pytest.mark.long
@each_model
def test_an_option_that_is_left_out_has_the_default_of_transformers_or_is_asked_for(name):
    wrong = []
    for option in text_of(PUBLISHED[name].config).keys() - {"model_type"}:
        config = shortened(name)
        del text_of(config)[option]
        try:
            model = ours(config, tensor_names(name))
        except InvalidParameterError:
            continue
        if computation(model) != computation(ours(saved_again(config), tensor_names(name))):
            wrong.append(option)
    assert wrong == []


def is_unknown(model_type, option):
    """Whether the family neither reads the option, nor refuses it, nor knows it to be harmless."""
    config = transformers.CONFIG_MAPPING[model_type]().to_dict()
    if "enable_moe_block" in config:
        config |= {"enable_moe_block": True, "num_experts": 4}
        config |= {"top_k_experts": 2, "moe_intermediate_size": 8}
    FAMILIES[model_type](config, set(), Split())  # So any refusal below is due to the option.
    try:
        model = FAMILIES[model_type](config | {option: "something new"}, set(), Split())
    except InvalidParameterError:
        return False
    return any("no such option" in warning for warning in model.config.warnings)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_every_option_of_transformers_is_read_or_refused_or_harmless(model_type):
    config = transformers.CONFIG_MAPPING[model_type]()
    options = {field.name for field in dataclasses.fields(config)} | config.to_dict().keys()
    options |= config.attribute_map.keys()
    new = {"new_option", "output_multiplier"}  # As a later transformers might add.
    assert {option for option in options | new if is_unknown(model_type, option)} == new
