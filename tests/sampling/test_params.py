import json
import math
import pickle
import sys

import numpy as np
import pydantic
import pytest

from samplepool import InvalidParameterError, SamplingParams, StructuredOutputsParams
from samplepool.sampling import SamplingRequest, create_sampler

ENDLESS = {}
ENDLESS["left"] = ENDLESS["right"] = ENDLESS
INVALID = {
    "temperature": [-0.1, math.nan, math.inf, "hot", None, True],
    "top_k": [-2, 1.5, True],
    "top_p": [0, 1.01, math.nan],
    "min_p": [-0.1, 1.1, math.nan],
    "top_n_sigma": [-0.1, math.inf, math.nan],
    "typical_p": [0, 1.01, math.nan],
    "epsilon_cutoff": [-0.1, 1, math.nan],
    "eta_cutoff": [-0.1, 1, True],
    "no_repeat_ngram_size": [-1, 257, 1.5],
    "logprob_token_ids": [[-1], 3, range(129)],
    "truncate_prompt_tokens": [0, -2, True],
    "truncation_side": ["middle"],
    "repetition_detection": [
        3,
        {"max_pattern_size": 3},
        {"max_pattern_size": 4097, "min_count": 2},
        {"max_pattern_size": 3, "min_pattern_size": 4, "min_count": 2},
        {"max_pattern": 3},
    ],
    "repetition_penalty": [0, math.inf, math.nan],
    "presence_penalty": [2.1, -2.1, math.nan],
    "frequency_penalty": [2.1, math.nan],
    "seed": [10**20, 2**64, -(2**63) - 1, 0.5],
    "n": [0, 1025],
    "max_tokens": [-1],
    "stop": ["", [""], [1], ["x"] * 65, "x" * 1025],
    "stop_token_ids": [[-1], ["a"], 3],
    "ignore_eos": ["perhaps"],
    "temprature": [1],
    "logit_bias": [
        {1: 101},
        {1: math.nan},
        {-1: 1},
        {"one": 1},
        {1: True},
        [1],
        dict.fromkeys(range(2**18 + 1), 1),
    ],
    "allowed_token_ids": [[], [-1], [0.5], 3, "12", [0] * (2**18 + 1)],
    "bad_words": [[""], [1], ["x" * 129], ["\ud800"], ["x"] * 4097],
    "bad_words_token_ids": [[[]], [1], [[-1]], [[0] * 129]],
    "min_tokens": [-1, 17, math.nan],
    "logprobs": [-1, 257, 1_000_000, True],
    "prompt_logprobs": [-1, 257],
    "logprobs_mode": ["raw_logits"],
    "structured_outputs": [
        {},
        "a+",
        {"regex": "a", "choice": ["a"]},
        {"json_object": False},
        {"choice": []},
        {"choice": "yes"},
        {"choice": ["x" * 2**17] * 3},
        {"regx": "a"},
        {1: 2},
        {"regex": "a" * (2**18 + 1)},
        {"regex": "a", "disable_any_whitespace": True},
        {"json": "{"},
        {"json": "[" * 100_000},
        {"json": {"maximum": math.nan}},
        {"json": {"const": object()}},
        {"json": {"const": json.loads("[" * 70 + "]" * 70)}},
        {"json": ENDLESS},
    ],
    "logits_processors": [
        [print],
        [{1: 2}],
        [{"args": {}}],
        [{"name": "a", "args": {"f": print}}],
        ["a", "a"],
    ],
    "observers": [[{"name": "a", "args": {"x": math.nan}}], [{"name": "a", "arg": {}}]],
    "return_sampling_mask": ["perhaps"],
    "convention": ["tgi"],
}


@pytest.mark.parametrize(("name", "value"), [(n, v) for n, vs in INVALID.items() for v in vs])
def test_a_bad_value_is_refused_by_name_in_one_line(name, value):
    with pytest.raises(InvalidParameterError, match=f"^{name}: [^\n]+$") as raised:
        SamplingParams(**{name: value})
    assert isinstance(raised.value, ValueError)
    assert pickle.loads(pickle.dumps(raised.value)).field == name


def test_a_misspelled_name_gets_a_suggestion():
    with pytest.raises(InvalidParameterError, match="did you mean top_p"):
        SamplingParams(topp=0.5)


def test_a_field_that_asks_for_nothing_is_the_default():
    empty = {"logit_bias": {}, "bad_words": [], "bad_words_token_ids": (), "logits_processors": {}}
    assert SamplingParams(**empty) == SamplingParams()
    later = ("min_tokens", "logprobs", "logprobs_mode", "return_sampling_mask", "convention")
    assert SamplingParams(**dict.fromkeys([*empty, *later])) == SamplingParams()


def test_params_survive_json_and_pickle():
    class Pet(pydantic.BaseModel):
        name: str

    params = SamplingParams(
        logit_bias={"7": 1},
        structured_outputs=StructuredOutputsParams(json=Pet),
        logits_processors=["plain", {"name": "fancy", "args": {"ids": (1, 2)}}],
    )
    assert params.logit_bias == {7: 1.0}
    assert params.structured_outputs.json == Pet.model_json_schema()
    copies = (
        SamplingParams(**json.loads(params.model_dump_json())),
        pickle.loads(pickle.dumps(params)),
    )
    assert {params, *copies} == {params}


def test_values_are_normalised():
    params = SamplingParams(stop="end", stop_token_ids=None, seed=-1, top_k=np.int64(3))
    assert (params.stop, params.stop_token_ids, params.seed, params.top_k) == (
        ("end",),
        (),
        None,
        3,
    )
    assert SamplingRequest(SamplingParams(seed=-2)).seed == 2**64 - 2


def test_params_cannot_be_made_invalid_afterwards():
    params = SamplingParams()
    with pytest.raises(ValueError, match="frozen"):
        params.top_p = 7
    with pytest.raises(InvalidParameterError, match="top_p"):
        params.model_copy(update={"top_p": 7})
    with pytest.raises(TypeError, match="frozen"):
        SamplingParams(logit_bias={1: 1}).logit_bias[10**9] = 1


def test_an_unknown_sampler_is_refused_by_name():
    with pytest.raises(InvalidParameterError, match="abacus"):
        create_sampler("abacus")


@pytest.mark.parametrize(
    ("device", "package", "extra"), [("cuda", "triton", "cuda"), ("xla", "jax", "jax")]
)
def test_a_sampler_whose_package_is_missing_names_the_extra(monkeypatch, device, package, extra):
    for name in [name for name in sys.modules if name.startswith(f"samplepool.sampling.{device}")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InvalidParameterError, match=rf"needs {package} .*\[{extra}\]"):
        create_sampler(device)
