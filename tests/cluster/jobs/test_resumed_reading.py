"""A job's saved lines are tied to its entries' numbers, so it keeps the reading it began with."""

import hashlib
import json
from pathlib import Path

import pytest

from samplepool.cluster.jobs.input_file import InputSpec
from samplepool.cluster.jobs.job import Job

RELEASED = Path(__file__).parents[2] / "release/a2035fb/half_done_job/out.jsonl.job/job.json"
CONTENT = b'{\n  "prompt": "a"\n}\n{"prompt": "b"}\n'


@pytest.mark.parametrize(
    ("stored", "numbers"), [({}, [1, 2, 3, 4]), ({"input_reading": 2}, [1, 2])]
)
def test_a_stored_job_resumes_with_the_numbers_that_it_began_with(tmp_path, stored, numbers):
    manifest = json.loads(RELEASED.read_text())
    digest = hashlib.sha256(CONTENT).hexdigest()
    manifest["request_settings"] |= {"input": f"sha256:{digest}", **stored}
    (tmp_path / "in.jsonl").write_bytes(CONTENT)
    (tmp_path / "out.job").mkdir()
    (tmp_path / "out.job/job.json").write_text(json.dumps(manifest))
    flags = {"top_p": 0.9, "logprobs": 1}
    with Job(InputSpec(str(tmp_path / "in.jsonl")), tmp_path / "out", flags) as job:
        assert [entry.number for entry in job.input.entries()] == numbers
