from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from sampling_cases import split_sampler

from samplepool.sampling import SamplingParams, create_sampler
from samplepool.sampling.conformance import golden, suite
from samplepool.sampling.conformance.cases import CASES
from samplepool.sampling.cpu.sampler import CpuSampler
from samplepool.sampling.cpu.team import Team


def failed(sampler):
    verdicts = list(suite.check(sampler))
    assert len(verdicts) == len(CASES)
    return {verdict.case: verdict.problem for verdict in verdicts if verdict.problem}


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_a_sampler_conforms(device):
    assert failed(create_sampler(device)) == {}


@pytest.mark.slow
@pytest.mark.parametrize("slices", [2, 8])
def test_a_split_sampler_conforms(slices):
    assert failed(split_sampler(slices)) == {}


@pytest.mark.slow
def test_the_golden_vectors_are_the_references_and_hold_no_near_tie():
    assert golden.as_text() + "\n" == Path(golden.__file__).with_suffix(".json").read_text()


class Forgetful(CpuSampler):
    """Ignores one parameter."""

    def __init__(self, name):
        super().__init__(Team(1))
        self.name = name

    def _sample(self, logits, step):
        default = {self.name: 0 if self.name == "seed" else getattr(SamplingParams(), self.name)}
        batch = type(step.batch).over(step.histories[0].controls.vocabulary, suite.PLUGINS)
        for row, history in enumerate(step.histories):
            params = history.request.params.model_copy(update=default)
            batch.add(replace(history.request, params=params, output_token_ids=step.output(row)))
        return super()._sample(logits, batch.snapshot())


NOT_FOR_SAMPLERS = {"n", "max_tokens", "stop", "ignore_eos", "bad_words", "prompt_logprobs"}
NOT_FOR_SAMPLERS |= {"include_stop_str_in_output", "skip_special_tokens", "device_kind", "lora"}
NOT_FOR_SAMPLERS |= {"repetition_detection", "truncate_prompt_tokens", "truncation_side"}
NOT_FOR_SAMPLERS |= {"return_routed_experts", "routed_experts_prompt_start", "priority"}
NOT_FOR_SAMPLERS |= {"cache_salt"}
NOT_FOR_SAMPLERS |= {"thinking_token_budget", "answer_format"}  # Admission makes a grammar of them.


@pytest.mark.parametrize("name", SamplingParams.model_fields)
def test_a_sampler_that_ignores_a_parameter_fails(name):
    verdicts = suite.check(Forgetful(name))
    problem = next((verdict.problem for verdict in verdicts if verdict.problem), "")
    assert problem.startswith("row ") == (name not in NOT_FOR_SAMPLERS)


def test_a_sampler_with_too_little_precision_fails():
    class Halved(CpuSampler):
        def _sample(self, logits, step):
            return super()._sample(logits.astype(np.float16).astype(np.float32), step)

    assert "penalties and bias" in failed(Halved(Team(1)))
