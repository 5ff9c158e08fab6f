"""A job never mixes lines that ignored a model's generation settings with lines that did not."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from model_folders import describe, edit_json

from samplepool import InvalidParameterError
from samplepool.cluster.jobs.inputs.input_file import InputSpec
from samplepool.cluster.jobs.job import Job
from samplepool.cluster.model.fingerprints import Fingerprints
from samplepool.cluster.model.identity import identify
from samplepool.testing import make_tiny_model

SAMPLE = Path(__file__).with_name("version_1")
FLAGS = {"max_tokens": 2, "stop": ["."], "logit_bias": {7: 1.5}}


@pytest.mark.parametrize("keys", [{"suppress_tokens": [252]}, {"min_new_tokens": 2}])
def test_a_setting_that_was_ignored_when_the_job_began_is_named(keys, tmp_path):
    folder = make_tiny_model(tmp_path / "model")
    edit_json(folder / "generation_config.json", **keys)
    model = describe(folder)
    pool = SimpleNamespace(
        identity=lambda: identify(model, Fingerprints([], str)), info=model, tokenizer=None
    )
    stored = shutil.copytree(SAMPLE, tmp_path / "job")
    with (
        Job(InputSpec(str(stored / "in.jsonl")), stored / "out.jsonl", FLAGS) as job,
        pytest.raises(InvalidParameterError, match=f"began without the model's {next(iter(keys))}"),
    ):
        job.run(pool, print)
