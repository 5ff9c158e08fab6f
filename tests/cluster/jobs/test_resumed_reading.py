"""A job's saved lines are tied to its entries' numbers, so it keeps the reading it began with."""

import hashlib
import json
from contextlib import ExitStack
from pathlib import Path

import pytest

from samplepool.cluster.jobs.inputs.input_file import InputFile, InputSpec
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


@pytest.mark.parametrize(
    ("begun_with", "is_field"),
    [(None, True), ({"input_reading": 3}, True), ({"input_reading": 2}, False), ({}, False)],
)
def test_a_column_that_a_stored_job_ignored_stays_ignored(tmp_path, begun_with, is_field):
    (tmp_path / "in.csv").write_text("prompt,Typical-P\na,0.5\n")
    with ExitStack() as cleanup:
        table = InputFile(InputSpec(str(tmp_path / "in.csv")), cleanup, begun_with)
        [entry] = table.entries()
    assert entry.content == {"prompt": "a"} | ({"typical_p": "0.5"} if is_field else {})
    assert table.identity.get("input_reading") == (3 if is_field else None)


@pytest.mark.parametrize(
    ("first", "fields"),
    [("messages", {"messages", "tools", "tool_choice"}), ("prompt", {"prompt"})],
)
def test_only_a_table_of_chats_has_tools_and_none_has_an_answer_format(tmp_path, first, fields):
    (tmp_path / "in.csv").write_text(f"{first},Tools,Tool Choice,Answer Format\n[1],[2],none,a\n")
    with ExitStack() as cleanup:
        [entry] = InputFile(InputSpec(str(tmp_path / "in.csv")), cleanup, None).entries()
    assert entry.content.keys() == fields
