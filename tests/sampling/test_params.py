import math
import pickle

import numpy as np
import pytest

from samplepool import InvalidParameterError, SamplingParams
from samplepool.sampling import SamplingRequest, create_sampler

INVALID = {
    "temperature": [-0.1, math.nan, math.inf, "hot", None, True],
    "top_k": [-2, 1.5, True],
    "top_p": [0, 1.01, math.nan],
    "min_p": [-0.1, 1.1, math.nan],
    "repetition_penalty": [0, math.inf, math.nan],
    "presence_penalty": [2.1, -2.1, math.nan],
    "frequency_penalty": [2.1, math.nan],
    "seed": [10**20, 2**64, -(2**63) - 1, 0.5],
    "n": [0, 1025],
    "max_tokens": [-1, 0],
    "stop": ["", [""], [1], ["x"] * 65, "x" * 1025],
    "stop_token_ids": [[-1], ["a"], 3],
    "ignore_eos": ["perhaps"],
    "temprature": [1],
    "logit_bias": [{1: 2}],
    "allowed_token_ids": [[1], []],
    "bad_words": [["no"]],
    "min_tokens": [1],
    "logprobs": [0, 1_000_000],
    "prompt_logprobs": [1],
    "structured_outputs": [{"regex": "a"}],
    "logits_processors": [["mine"]],
    "return_sampling_mask": [True],
    "convention": ["vllm"],
}


@pytest.mark.parametrize(("name", "value"), [(n, v) for n, vs in INVALID.items() for v in vs])
def test_a_bad_or_unsupported_value_is_refused_by_name_in_one_line(name, value):
    with pytest.raises(InvalidParameterError, match=f"^{name}: [^\n]+$") as raised:
        SamplingParams(**{name: value})
    assert isinstance(raised.value, ValueError)
    assert pickle.loads(pickle.dumps(raised.value)).field == name


def test_a_misspelled_name_gets_a_suggestion():
    with pytest.raises(InvalidParameterError, match="did you mean top_p"):
        SamplingParams(topp=0.5)


def test_an_unsupported_field_that_asks_for_nothing_is_accepted():
    assert SamplingParams(logprobs=None, min_tokens=0, bad_words=[]) == SamplingParams()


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


@pytest.mark.parametrize("device", ["cuda", "xla", "abacus"])
def test_a_missing_sampler_is_refused_by_name(device):
    with pytest.raises(InvalidParameterError, match=device):
        create_sampler(device)


def test_vllms_own_params_are_accepted_as_far_as_we_can_apply_them():
    vllm = pytest.importorskip("vllm")
    fields = {"top_k": 5, "top_p": 0.5, "seed": 3, "stop": ["x"], "n": 2, "stop_token_ids": [4]}
    assert SamplingParams.coerce(vllm.SamplingParams(**fields)) == SamplingParams(**fields)
    assert SamplingParams.coerce(vllm.SamplingParams()) == SamplingParams()
    with pytest.raises(InvalidParameterError, match="logprobs"):
        SamplingParams.coerce(vllm.SamplingParams(logprobs=2))
