"""version_1 is a job as it was stored just after its output appeared. Never make it anew."""

import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

from samplepool import InvalidParameterError
from samplepool.cluster.jobs.disk_tables import merge_sorted
from samplepool.cluster.jobs.inputs.input_file import InputSpec
from samplepool.cluster.jobs.job import Job
from samplepool.cluster.jobs.job_folder import JobFolder

SAMPLE = Path(__file__).with_name("version_1")
FLAGS = {"max_tokens": 2, "stop": ["."], "logit_bias": {7: 1.5}}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "job")


def progress(folder):
    with Job(InputSpec(str(folder / "in.jsonl")), folder / "out.jsonl", FLAGS, seed=7) as job:
        return [number for number in range(9) if number in job.progress], job.progress.first_error


def test_a_stored_job_opens_at_each_stage(folder):
    assert progress(folder) == ([1, 2, 3], "line 2: prompt: is empty")
    for pattern in ("out.jsonl", "*/done-*", "*/part-000000000002-*"):
        next(folder.glob(pattern)).unlink()
    assert progress(folder) == ([1], None)


def test_stored_parts_join_into_the_stored_output(folder):
    (folder / "out.jsonl").unlink()
    with ExitStack() as cleanup:
        JobFolder(str(folder / "out.jsonl"), cleanup).publish(3)
    assert (folder / "out.jsonl").read_bytes() == (SAMPLE / "out.jsonl").read_bytes()
    left = sorted(path.name for path in (folder / "out.jsonl.job").iterdir())
    assert left == ["done-67f432437087b87b.json", "job.json"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"format": "samplepool-job", "version": 3}', "has version 3, .* upgrade"),
        ('{"format": "samplepool-job", "version": 2}', "damaged"),
        ('{"format": "samplepool-job", "version": 1}', "damaged"),
        ("someone's notes", "never overwritten"),
    ],
)
def test_a_newer_or_foreign_manifest_is_refused_and_kept(folder, content, cause):
    (folder / "out.jsonl").unlink()
    (folder / "out.jsonl.job" / "job.json").write_text(content)
    with pytest.raises(InvalidParameterError, match=cause):
        progress(folder)
    assert (folder / "out.jsonl.job" / "job.json").read_text() == content
    assert len(list(folder.glob("*/part-*"))) == 2


def test_parts_that_overlap_or_repeat_are_merged_in_order():
    runs = [[(1, b"a"), (5, b"e")], [], [(1, b"?"), (2, b"b")], [(3, b"c"), (5, b"?")], [(4, b"d")]]
    assert b"".join(merge_sorted(runs)) == b"abcde"
