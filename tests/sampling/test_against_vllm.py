"""The official wheel's own Sampler, on its PyTorch path. scripts/test installs it."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from oracle_cases import END, VOCAB, assert_equal_to_oracle, mixed_batch

from samplepool import InvalidParameterError, SamplingParams
from samplepool.sampling import SamplingBatch, SamplingRequest, create_sampler

pytestmark = pytest.mark.slow

SAMPLERS = ["reference", "cpu"]
SHARED = ["temperature", "top_k", "top_p", "min_p", "min_tokens", "max_tokens"]
SHARED += ["repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias"]


@pytest.fixture(scope="module")
def vllm():
    import vllm.utils.torch_utils

    vllm.utils.torch_utils.PIN_MEMORY = False
    vllm.utils.torch_utils.is_pin_memory_available = lambda: False
    import vllm.v1.sample.sampler

    vllm.v1.sample.ops.topk_topp_sampler.HAS_TRITON = False
    with torch.compiler.set_stance("force_eager"):
        yield vllm


def vllm_logprobs(vllm, logits, requests, mode="processed_logprobs", count=-1):
    from vllm.v1.sample import logits_processor as processors

    theirs = []
    for params in (request.params for request in requests):
        fields = {name: getattr(params, name) for name in SHARED}
        theirs.append(vllm.SamplingParams(**fields, stop_token_ids=list(params.stop_token_ids)))
        theirs[-1].update_from_generation_config({}, END)
    prompts = [request.prompt_token_ids for request in requests]
    outputs = [request.output_token_ids for request in requests]

    config = SimpleNamespace(scheduler_config=SimpleNamespace(max_num_seqs=len(requests)))
    builtin = [
        kind(config, torch.device("cpu"), False) for kind in processors.BUILTIN_LOGITS_PROCESSORS
    ]
    added = list(zip(range(len(requests)), theirs, prompts, outputs, strict=True))
    for processor in builtin:
        processor.update_state(processors.BatchUpdate(len(requests), [], added, []))
    forbidden = torch.zeros(logits.shape, dtype=torch.bool)
    for row, request in enumerate(requests):
        if request.params.allowed_token_ids:
            forbidden[row] = True
            forbidden[row, request.params.allowed_token_ids] = False

    def column(name):
        return torch.tensor([float(getattr(params, name)) for params in theirs])

    greedy = column("temperature") == 0
    longest = max(map(len, prompts))
    metadata = vllm.v1.sample.metadata.SamplingMetadata(
        temperature=column("temperature"),
        all_greedy=bool(greedy.all()),
        all_random=not greedy.any(),
        top_p=column("top_p") if (column("top_p") < 1).any() else None,
        top_k=torch.tensor([params.top_k or VOCAB for params in theirs]),
        generators={},
        max_num_logprobs=count,
        no_penalties=False,
        prompt_token_ids=torch.tensor([p + [VOCAB] * (longest - len(p)) for p in prompts]),
        frequency_penalties=column("frequency_penalty"),
        presence_penalties=column("presence_penalty"),
        repetition_penalties=column("repetition_penalty"),
        output_token_ids=outputs,
        allowed_token_ids_mask=forbidden,
        bad_words_token_ids={
            row: [list(word) for word in request.params.bad_words_token_ids]
            for row, request in enumerate(requests)
        },
        logitsprocs=processors.LogitsProcessors(builtin),
    )
    return vllm.v1.sample.sampler.Sampler(mode)(torch.tensor(logits), metadata).logprobs_tensors


def assert_equal_to_vllm(vllm, device, logits, requests):
    without_top_p = [replace(r, params=r.params.model_copy(update={"top_p": 1})) for r in requests]
    final, before = (
        vllm_logprobs(vllm, logits, r).logprobs.numpy() for r in (requests, without_top_p)
    )
    assert_equal_to_oracle(create_sampler(device), logits, requests, final, before)


@pytest.mark.parametrize("device", SAMPLERS)
@pytest.mark.parametrize(("rows", "batches"), [(1, 40), (2, 20), (32, 3), (256, 1)])
def test_random_mixed_batches(vllm, device, rows, batches):
    for seed in range(batches):
        assert_equal_to_vllm(vllm, device, *mixed_batch(seed, rows, "vllm"))


@pytest.mark.parametrize("convention", ["transformers", "sglang"])
def test_the_comparison_tells_the_conventions_apart(vllm, convention):
    with pytest.raises(AssertionError):
        assert_equal_to_vllm(vllm, "cpu", *mixed_batch(0, 256, convention))


@pytest.mark.parametrize("device", SAMPLERS)
def test_a_tiny_temperature_is_raised(vllm, device):
    logits = np.random.default_rng(0).normal(size=(2, VOCAB)).astype(np.float32) * 0.02
    fields = {"convention": "vllm", "return_sampling_mask": True}
    requests = [
        SamplingRequest(SamplingParams(temperature=t, **fields), [1], []) for t in (1e-7, 1e-3)
    ]
    assert_equal_to_vllm(vllm, device, logits, requests)


@pytest.mark.parametrize("device", SAMPLERS)
def test_raw_logprobs_ranks_and_alternatives(vllm, device):
    logits, requests = mixed_batch(0, 32, "vllm")
    ids, values, ranks, *_ = vllm_logprobs(vllm, logits, requests, "raw_logprobs", 5)
    scores = create_sampler(device).score(logits, ids[:, 0].tolist(), 5)
    assert [score.rank for score in scores] == ranks.tolist()
    ours = [[score.logprob, *score.top_logprobs] for score in scores]
    np.testing.assert_allclose(ours, values, rtol=0, atol=1e-5)
    best = np.take_along_axis(logits, np.array([score.top_token_ids for score in scores]), 1)
    np.testing.assert_array_equal(best, np.take_along_axis(logits, ids[:, 1:].numpy(), 1))

    asking = [replace(r, params=r.params.model_copy(update={"logprobs": 5})) for r in requests]
    result = create_sampler(device).sample(logits, SamplingBatch.from_requests(asking, VOCAB))
    assert list(result.logprobs.values()) == create_sampler(device).score(
        logits, result.token_ids, 5
    )


def test_vllms_own_params_are_accepted_as_far_as_we_can_apply_them(vllm):
    fields = {"top_k": 5, "top_p": 0.5, "seed": 3, "stop": ["x"], "n": 2, "stop_token_ids": [4]}
    fields |= {"logprobs": 0, "prompt_logprobs": 2, "min_tokens": 3, "logit_bias": {1: 2.0}}
    fields |= {"bad_words": ["no"], "allowed_token_ids": [1, 2]}
    choice = vllm.sampling_params.StructuredOutputsParams(choice=["a", "b"])
    theirs = vllm.SamplingParams(**fields, structured_outputs=choice)
    ours = SamplingParams(**fields, structured_outputs={"choice": ["a", "b"]})
    assert SamplingParams.coerce(theirs) == ours
    assert SamplingParams.coerce(vllm.SamplingParams()) == SamplingParams()
    budget = {"thinking_token_budget": 2}
    assert SamplingParams.coerce(vllm.SamplingParams(**budget)) == SamplingParams(**budget)
    tags = vllm.sampling_params.StructuredOutputsParams(structural_tag="{}")
    with pytest.raises(InvalidParameterError, match="structured_outputs: structural_tag"):
        SamplingParams.coerce(vllm.SamplingParams(structured_outputs=tags))
