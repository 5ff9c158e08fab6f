"""Each key of a generation config is applied as transformers' `generate` does, or is named."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from local_shards import LocalShards
from model_folders import describe, edit_json, warnings_for

from samplepool import InvalidParameterError, SamplingParams
from samplepool.cluster.driver.limits import SchedulerLimits
from samplepool.cluster.driver.loop import Driver
from samplepool.cluster.driver.scheduler import Scheduler
from samplepool.cluster.driver.speculation import PromptLookup
from samplepool.cluster.messages import Admit
from samplepool.cluster.model.fingerprints import Fingerprints
from samplepool.cluster.model.identity import identify
from samplepool.cluster.requests.admission import Admission
from samplepool.cluster.requests.rules import AdmissionRules
from samplepool.sampling import SamplingBatch, SamplingRequest, create_sampler
from samplepool.sampling.reference import allowed_tokens
from samplepool.testing import make_tiny_model

PROMPT = [17, 130, 44, 9]
LENGTH = 10


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model("llama-biased"), tmp_path / "model")


def configure(folder, **keys):
    edit_json(folder / "generation_config.json", **keys)


def fingerprints_of(model):
    return Fingerprints([("cpu", model.group_configs["0"])], model.fingerprint)


def admit(model, prompt, params=None, **fields):
    admission = Admission(
        AdmissionRules.of(model, model.max_model_len, fingerprints_of(model), seed=0)
    )
    params = params or admission.sampling_params(**fields)
    request = admission.admit({"prompt_token_ids": prompt}, params, None)
    admission.close()
    return request


def ours(folder, params=None, **options):
    """Greedy tokens, by way of admission, the scheduler with drafts, and a real shard."""
    model = describe(folder, **options)
    request = admit(model, PROMPT, params, temperature=0, max_tokens=LENGTH)
    shards = LocalShards(folder, vocabulary=model.vocabulary.without_encoder(), max_num_seqs=1)
    limits = SchedulerLimits(
        max_rows=1,
        max_tokens=64,
        max_logits=shards.spec.max_logits,
        block_size=32,
        num_blocks=9,
        prefix_caching=False,
        speculation=PromptLookup(3, 1, 3),
    )
    driver = Driver(Scheduler(limits), shards, 2)
    row = SamplingRequest(request.shard_params, PROMPT)
    reports = [driver.step([Admit(0, row, request.max_tokens, request.end_token_ids, None)])]
    while reports[-1].busy:
        reports.append(driver.step([]))
    return [token for report in reports for news in report.progress for token in news.token_ids]


def theirs(folder, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = torch.tensor([PROMPT])
    options = {"do_sample": False, "max_new_tokens": LENGTH, **options}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, 4:].tolist()


# Each makes, from the model's usual output, keys that change it.
APPLIED = {
    "suppress_tokens": lambda usual: {"suppress_tokens": [*usual[1:4], 5000]},
    "begin_suppress_tokens": lambda usual: {"begin_suppress_tokens": usual[:3]},
    "a bad token": lambda usual: {"bad_words_ids": [usual[2:3]]},
    "a bad word": lambda usual: {"bad_words_ids": [usual[1:4], usual[5:7]]},
    "a word from the prompt on": lambda usual: {"bad_words_ids": [PROMPT[-2:] + usual[:2]]},
    "a bad end token": lambda usual: {"eos_token_id": usual[2], "bad_words_ids": [usual[2:3]]},
    "min_new_tokens": lambda usual: {"eos_token_id": usual[1], "min_new_tokens": 6},
    "a minimum past the maximum": lambda usual: {"eos_token_id": usual[1], "min_new_tokens": 900},
    "repetition_penalty": lambda usual: {"repetition_penalty": 0.2},
}


@pytest.mark.filterwarnings("ignore:Unfeasible length")
@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
@pytest.mark.parametrize("case", APPLIED)
def test_an_applied_key_gives_the_tokens_of_transformers(case, file, folder):
    usual = theirs(folder)
    if file == "config.json":
        (folder / "generation_config.json").unlink()
    edit_json(folder / file, **APPLIED[case](usual))
    assert ours(folder) == theirs(folder) != usual


def test_bans_hold_beside_a_requests_own_controls_unless_the_config_is_off(folder):
    usual = theirs(folder)
    configure(folder, suppress_tokens=usual[:1])
    second = theirs(folder)[0]
    params = SamplingParams(
        temperature=0,
        max_tokens=LENGTH,
        logit_bias={usual[0]: 100},
        bad_words_token_ids=[[second]],
    )
    assert ours(folder, params) == theirs(folder, bad_words_ids=[[second]])
    assert ours(folder, generation_config="none") == usual
    with pytest.raises(InvalidParameterError, match=r"allowed_token_ids.*generation config bans"):
        admit(describe(folder), PROMPT, allowed_token_ids=usual[:1])


def test_random_bans_mask_what_the_processors_of_transformers_mask(folder):
    rng = np.random.default_rng(0)
    sampler = create_sampler("cpu", threads=1)

    def tokens(least, most):
        return rng.integers(3, 7, rng.integers(least, most + 1)).tolist()

    for _ in range(60):
        keys = {
            "suppress_tokens": tokens(0, 1),
            "begin_suppress_tokens": tokens(0, 2),
            "bad_words_ids": [tokens(1, 4) for _ in range(6)],
        }
        prompt = tokens(1, 3)
        output = tokens(0, 4)
        processors = transformers.LogitsProcessorList(
            [
                transformers.SuppressTokensLogitsProcessor(keys["suppress_tokens"]),
                transformers.SuppressTokensAtBeginLogitsProcessor(
                    keys["begin_suppress_tokens"], len(prompt)
                ),
                transformers.NoBadWordsLogitsProcessor(keys["bad_words_ids"]),
            ]
        )
        expected = processors(torch.tensor([prompt + output]), torch.zeros(1, 211))[0].isfinite()
        configure(folder, **keys)
        model = describe(folder)
        batch = SamplingBatch.over(model.vocabulary, model.plugins)
        batch.add(SamplingRequest(SamplingParams(), prompt, output))
        np.testing.assert_array_equal(
            sampler.probabilities(np.zeros((1, 211)), batch)[0] > 0, expected
        )
        np.testing.assert_array_equal(allowed_tokens(batch.history(0), tuple(output)), expected)


def test_only_bans_that_are_applied_change_the_fingerprint_and_a_jobs_settings(folder):
    def identity(**options):
        model = describe(folder, **options)
        return identify(model, fingerprints_of(model))

    plain = identity()
    idle = {"suppress_tokens": [], "bad_words_ids": [[2]], "min_new_tokens": 0, "stop_strings": []}
    configure(folder, **idle, typical_p=0.5, do_sample=False)
    assert identity() == plain
    configure(folder, suppress_tokens=[9, 8])
    assert identity(generation_config="none") == plain
    assert identity().fingerprints != plain.fingerprints
    assert identity().sampling_defaults == {"suppress_tokens": (8, 9)}


def test_stop_strings_and_the_minimum_are_defaults_that_refuse_no_request(tmp_path):
    folder = make_tiny_model(tmp_path / "model")
    configure(folder, stop_strings=["END"], min_new_tokens=30)
    model = describe(folder, max_model_len=40)
    params = admit(model, [5] * 35, max_tokens=None).params
    assert (params.stop, params.min_tokens) == (("END",), 30)
    params = admit(model, [5], stop="x", min_tokens=0).params
    assert (params.stop, params.min_tokens) == (("x",), 0)


UNSUPPORTED = {
    "do_sample": False,
    "max_length": 9,
    "min_length": 9,
    "max_time": 0.5,
    "num_return_sequences": 2,
    "num_beams": 3,
    "num_beam_groups": 3,
    "constraints": ["x"],
    "force_words_ids": [[5]],
    "penalty_alpha": 0.6,
    "dola_layers": "high",
    "top_h": 0.4,
    "typical_p": 0.5,
    "epsilon_cutoff": 0.01,
    "eta_cutoff": 0.01,
    "no_repeat_ngram_size": 2,
    "encoder_no_repeat_ngram_size": 1,
    "encoder_repetition_penalty": 2.0,
    "exponential_decay_length_penalty": [2, 1.5],
    "sequence_bias": [[[5], 9.0]],
    "forced_bos_token_id": 0,
    "forced_eos_token_id": 0,
    "remove_invalid_values": True,
    "token_healing": True,
    "guidance_scale": 2.0,
    "watermarking_config": {"bias": 2.0},
}


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_a_key_that_is_not_applied_is_named(file, folder, caplog):
    if file == "config.json":
        (folder / "generation_config.json").unlink()
    assert warnings_for(folder, caplog) == ""
    edit_json(folder / file, **UNSUPPORTED)
    warnings = warnings_for(folder, caplog).splitlines()
    assert [warning.partition("=")[0] for warning in warnings] == list(UNSUPPORTED)
    assert warnings_for(folder, caplog, generation_config="none") == ""


def test_the_keys_of_transformers_are_quiet_at_values_that_do_nothing(folder, caplog):
    keys = transformers.GenerationConfig().to_dict()
    keys |= transformers.GenerationConfig._get_default_generation_params()
    configure(folder, **keys | {"do_sample": True, "max_length": 256})
    assert warnings_for(folder, caplog) == ""


def test_what_no_one_reads_is_named_too(folder, caplog):
    configure(folder, presence_penalty=1.5, stop_strings="x")
    edit_json(folder / "config.json", suppress_tokens=[5], top_k=50, num_beams=1)
    warnings = warnings_for(folder, caplog).splitlines()
    assert len(warnings) == 3
    for named in ("presence_penalty", "suppress_tokens=[5] in config.json", "stop_strings"):
        assert any(named in warning for warning in warnings)


@pytest.mark.parametrize(
    "keys",
    [
        {"suppress_tokens": 5},
        {"begin_suppress_tokens": ["5"]},
        {"bad_words_ids": [5]},
        {"bad_words_ids": "x"},
    ],
)
def test_a_malformed_ban_is_refused_by_name(keys, folder):
    configure(folder, **keys)
    with pytest.raises(InvalidParameterError, match=next(iter(keys))):
        describe(folder)
    describe(folder, generation_config="none")


def test_a_broken_link_is_not_taken_for_a_model_without_settings(folder):
    (folder / "generation_config.json").unlink()
    (folder / "generation_config.json").symlink_to("gone")
    with pytest.raises(InvalidParameterError, match=r"cannot read .*generation_config"):
        describe(folder)
