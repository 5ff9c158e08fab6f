"""What users stored with a release opens whole. tests/release/record.py made the recordings."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from job_runs import responses, saved_numbers
from processes import SAMPLEPOOL
from pyarrow import parquet
from release_samples import JOB_FLAGS, MODEL, sample

RELEASES = sorted(path.parent for path in Path(__file__).parents[1].glob("release/*/names.txt"))

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def test_a_seed_keeps_its_tokens_logprobs_and_fingerprint(release, pool):
    recorded = json.loads((release / "samples.json").read_text())
    assert "readme" in recorded
    assert {name: sample(pool, name) for name in recorded} == recorded


def test_a_half_done_job_resumes_to_the_releases_own_output(release, tmp_path):
    folder = shutil.copytree(release / "half_done_job", tmp_path / "job")
    expected = responses((release / "finished_job.jsonl").read_bytes())
    saved = len(saved_numbers(folder / "out.jsonl"))
    assert 0 < saved < len(expected)

    command = [*SAMPLEPOOL, "run", MODEL, *JOB_FLAGS, "-i", "in.jsonl", "-o", "out.jsonl"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert f"12 requests, 1 failed, {saved} from earlier runs" in done.stderr
    assert responses((folder / "out.jsonl").read_bytes()) == expected


def test_a_half_done_job_that_was_named_as_a_table_ends_as_one(release, tmp_path):
    folder = shutil.copytree(release / "half_done_job", tmp_path / "job")
    (folder / "out.jsonl.job").rename(folder / "out.parquet.job")
    command = [*SAMPLEPOOL, "run", MODEL, *JOB_FLAGS, "-i", "in.jsonl", "-o", "out.parquet"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert "from earlier runs" in done.stderr
    bodies = [
        x["response"]["body"] for x in responses((release / "finished_job.jsonl").read_bytes())
    ]
    choices = [choice for body in bodies for choice in body.get("choices", [{}])]
    found = parquet.read_table(folder / "out.parquet")["generated_tokens"].to_pylist()
    assert found == [choice.get("token_ids") for choice in choices]
