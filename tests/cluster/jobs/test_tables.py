"""Jobs that write Parquet and CSV, and that read folders, on a real tiny model with no Ray."""

import csv
import datetime
import decimal
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from job_runs import responses, run_job, saved_numbers, write_lines
from pyarrow import parquet
from threaded_pool import ThreadedPool

from samplepool import InvalidParameterError, SamplingParams
from samplepool.cluster.jobs import job as job_module
from samplepool.cluster.jobs.inputs.input_file import InputSpec
from samplepool.cluster.jobs.tables import output_table
from samplepool.cluster.jobs.tables.stage import SamplingStage
from samplepool.cluster.jobs.verify.verifier import Verifier
from samplepool.cluster.pool import client_of
from samplepool.testing import make_tiny_model

pytestmark = pytest.mark.slow

ADDED = ["generated_text", "generated_tokens", "finish_reason", "seed", "error"]
SHORT = {"max_tokens": 6}
AWKWARD = pa.table(
    {
        "when": pa.array([1, 2, None, 4], pa.timestamp("ns", "Europe/Paris")),
        "prompt": pa.array(["One", "", "Drei ü", "Four"], pa.large_string()),
        "n": pa.array([2, 1, None, 3], pa.int8()),
        "label": pa.array(["a", "b", "a", None]).dictionary_encode(),
        "price": [decimal.Decimal("1.10"), None, decimal.Decimal("-3.00"), None],
        "day": [datetime.date(2026, 1, day) for day in range(1, 5)],
        "image": [b"\x00\xff", b"", None, b"x"],
        "meta": [{"tags": ["x"], "score": None}, None, {"tags": [], "score": 0.5}, None],
        "priority": ["high", "low", None, "low"],
        "nothing": pa.nulls(4),
        "view": pa.array(list("wxyz"), pa.string_view()),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(16).reshape(4, 2, 2)),
    }
)


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    with ThreadedPool(make_tiny_model(tmp_path_factory.mktemp("tiny")), seed=3) as pool:
        yield pool


def saved(table, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(table, path)
    return path


def read_csv(path, **options):
    with path.open(newline="") as file:
        return list(csv.DictReader(file, **options))


def test_parquet_keeps_every_column_and_type_and_has_the_pools_own_answers(pool, tmp_path):
    source = saved(AWKWARD, tmp_path / "in.parquet")
    progress = run_job(pool, source, tmp_path / "out.parquet", SHORT, seed=3)
    table = parquet.read_table(tmp_path / "out.parquet")
    assert (table.column_names, progress.failed) == (AWKWARD.column_names + ADDED, 1)
    rows = pa.concat_tables(parquet.read_table(source).slice(x, 1) for x in [0, 0, 1, 2, 3, 3, 3])
    assert table.select(AWKWARD.column_names).equals(rows)

    params = [SamplingParams(n=n, **SHORT) for n in (2, 1, 3)]
    results = pool.generate(["One", "Drei ü", "Four"], params, request_ids=["1", "3", "4"])
    expected = [
        [x.text, x.token_ids, x.finish_reason, r.seed, None] for r in results for x in r.outputs
    ]
    found = [list(row.values()) for row in table.select(ADDED).to_pylist()]
    assert found.pop(2) == [
        None,
        None,
        "error",
        None,
        "row 2: prompt: give either a prompt or messages",
    ]
    assert found == expected

    run_job(pool, source, tmp_path / "out.csv", SHORT, seed=3)
    first = read_csv(tmp_path / "out.csv")[0]
    assert first["when"] == "1970-01-01 01:00:00.000000001+0100"
    assert [first[name] for name in ("price", "image", "nothing")] == ["1.10", "00ff", ""]
    assert json.loads(first["meta"]) == {"tags": ["x"], "score": None}
    assert json.loads(first["generated_tokens"]) == expected[0][1]


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_an_interrupted_job_resumes_to_the_same_bytes_and_a_finished_one_does_nothing(
    pool, tmp_path, monkeypatch, suffix
):
    monkeypatch.setattr(job_module, "_REPORT_SECONDS", 0)
    monkeypatch.setattr(output_table, "_ROW_GROUP_BYTES", 100)
    monkeypatch.setattr(output_table, "_BLOCK_CHARACTERS", 100)
    table = pa.table({"prompt": [str(n) if n != 7 else "" for n in range(600)], "row": range(600)})
    source = saved(table, tmp_path / "in.parquet")
    whole, resumed = (tmp_path / f"{name}.{suffix}" for name in ("whole", "resumed"))
    run_job(pool, source, whole, {"max_tokens": 1}, seed=1)

    def interrupt(progress):
        if progress.done > 100:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_job(pool, source, resumed, {"max_tokens": 1}, seed=1, on_progress=interrupt)
    assert (resumed.exists(), 100 < len(saved_numbers(resumed)) < 600) == (False, True)
    assert run_job(pool, source, resumed, {"max_tokens": 1, "priority": 5}).tokens < 500
    assert resumed.read_bytes() == whole.read_bytes()
    assert list(getattr(pd, f"read_{suffix}")(resumed)["row"]) == list(range(600))
    again = run_job(pool, source, resumed, {"max_tokens": 1})
    assert (again.done, again.failed, again.tokens) == (600, 1, 0)
    assert again.first_error.startswith("row 8: ")
    with pytest.raises(InvalidParameterError, match="is a table, and only JSON lines"):
        Verifier(InputSpec(str(source)), str(resumed), {})


def test_a_second_pass_keeps_the_first_ones_answers_and_pandas_keeps_its_index(pool, tmp_path):
    frame = pd.DataFrame({"prompt": ["a", "b"]}, pd.Index(["x", "y"], name="key"))
    frame.to_parquet(tmp_path / "0.parquet")
    for number in range(3):
        run_job(pool, tmp_path / f"{number}.parquet", tmp_path / f"{number + 1}.parquet", SHORT)
    first, third = (pd.read_parquet(tmp_path / f"{number}.parquet") for number in (1, 3))
    assert first.index.equals(frame.index)
    assert third.index.equals(frame.index)
    # Each pass takes its seeds from the column that the one before has written.
    for name in ("generated_text", "input_generated_text", "input_input_generated_text"):
        assert list(third[name]) == list(first["generated_text"])


def test_csv_keeps_its_cells_as_they_stand_and_no_text_becomes_a_formula(pool, tmp_path):
    source = tmp_path / "in.csv"
    source.write_text(
        "zip;Prompt;;=note;zip\n007;=1+1;x;@SUM(A1);-5\n;;;;\n"
        '1e3;" +cmd|x";;"a;=b\nc"\n1;b;;;;extra\n'
    )
    run_job(pool, source, tmp_path / "out.tsv", SHORT)
    rows = read_csv(tmp_path / "out.tsv", delimiter="\t")
    assert [list(row.values())[:6] for row in rows] == [
        ["007", "'=1+1", "x", "'@SUM(A1)", "-5", ""],
        ["1e3", "' +cmd|x", "", "a;=b\nc", "", ""],
        ["1", "b", "", "", "", "extra"],
    ]
    assert list(rows[0]) == ["zip", "Prompt", "column_3", "'=note", "zip_5", "column_6", *ADDED]
    assert "is a quote missing" in rows[2]["error"]


@settings(max_examples=300, derandomize=True)
@given(st.text("=+-@ \t\r\n1.eA(\uff1d"))
def test_a_cell_is_a_number_or_starts_with_no_sign_and_loses_nothing(text):
    cell = output_table._as_cell(text)
    assert cell.removeprefix("'") == text
    if cell.lstrip().startswith(tuple("=+-@\uff1d")) or cell.startswith(("\t", "\r")):
        assert abs(float(cell)) >= 0


def test_json_lines_of_every_shape_become_rows(pool, tmp_path):
    chat = [{"role": "user", "content": "Hi"}]
    lines = [
        {"custom_id": 7, "prompt": "Hi", "temperature": 1, "logprobs": 1, "echo": False},
        {
            "custom_id": "b",
            "messages": chat,
            "temperature": 0.5,
            "logprobs": True,
            "seed": 2**64 - 2,
        },
        {"url": "/v1/responses", "body": {"input": "Hi", "top_logprobs": 1}},
        {"prompt": "\ud800"},
    ]
    source = write_lines(tmp_path / "in.jsonl", lines)
    source.write_text(f"{source.read_text()}broken\n")
    for name in ("out.parquet", "out.jsonl"):
        run_job(pool, source, tmp_path / name, SHORT, seed=1)
    table = parquet.read_table(tmp_path / "out.parquet").to_pydict()
    assert table["custom_id"] == ["7", '"b"', None, None, None]
    assert table["temperature"] == [1.0, 0.5, None, None, None]
    assert (table["input_seed"][1], table["seed"][1]) == (str(2**64 - 2), -2)
    assert list(map(bool, table["error"])) == [False, False, False, True, True]
    text, message, response, *_ = (
        line["response"]["body"] for line in responses((tmp_path / "out.jsonl").read_bytes())
    )
    assert table["generated_text"][:3] == [
        text["choices"][0]["text"],
        message["choices"][0]["message"]["content"],
        response["output"][0]["content"][0]["text"],
    ]
    assert table["generated_logprobs"][0] == text["choices"][0]["logprobs"]["token_logprobs"]
    assert list(map(len, table["generated_logprobs"][:3])) == [6] * 3
    [replay] = pool.chat(chat, SamplingParams(seed=-2, temperature=0.5, **SHORT))
    assert replay.outputs[0].token_ids == table["generated_tokens"][1]


@pytest.mark.parametrize("content", ["", "{broken\n{broken\n"])
def test_an_input_without_a_column_still_gives_a_table(pool, tmp_path, content):
    (tmp_path / "in.jsonl").write_text(content)
    run_job(pool, tmp_path / "in.jsonl", tmp_path / "out.parquet")
    table = parquet.read_table(tmp_path / "out.parquet")
    assert (table.column_names, len(table)) == (ADDED, content.count("\n"))


@pytest.mark.parametrize("name", ["data", "data/", "data/**/*.parquet", "file://{}/data"])
def test_a_folder_or_a_glob_is_its_files_joined(pool, tmp_path, name):
    data = tmp_path / "data"
    saved(
        pa.table({"prompt": ["a", "b"], "x": pa.array([1, 2], pa.int32())}),
        data / "lang=de/0.parquet",
    )
    saved(pa.table({"y": [True], "prompt": ["c"], "x": [2**40]}), data / "lang=en%20GB/0.parquet")
    for junk in ("_SUCCESS", "README.md", ".0.parquet.crc", "_temporary/1.parquet"):
        (data / junk).parent.mkdir(exist_ok=True)
        (data / junk).write_text("no data")
    source = name.format(tmp_path) if "://" in name else f"{tmp_path}/{name}"
    for _ in range(2):  # The second time, the output lies among the inputs.
        assert run_job(pool, source, data / "out.parquet", SHORT, seed=3).done == 3
    table = parquet.ParquetFile(data / "out.parquet").read().to_pydict()
    assert [table[name] for name in ("x", "y", "lang")] == [
        [1, 2, 2**40],
        [None, None, True],
        ["de", "de", "en GB"],
    ]
    results = pool.generate(list("abc"), SamplingParams(**SHORT), request_ids=list("123"))
    assert table["generated_text"] == [result.outputs[0].text for result in results]

    saved(pa.table({"prompt": ["d"]}), data / "new.parquet")
    with pytest.raises(InvalidParameterError, match=r"input: the job in .* began with \"2 files"):
        run_job(pool, source, data / "out.parquet", SHORT, seed=3)


def test_an_error_names_its_file_and_a_file_with_brackets_is_no_glob(pool, tmp_path):
    (tmp_path / "in").mkdir()
    write_lines(tmp_path / "in/a[1].jsonl", [{"prompt": "a"}, {"prompt": "b"}])
    write_lines(tmp_path / "in/b.jsonl", [{"prompt": ""}])
    progress = run_job(pool, tmp_path / "in", tmp_path / "out.jsonl", SHORT)
    assert progress.first_error == "line 1 of b.jsonl: prompt: is empty"
    assert [x["custom_id"] for x in responses((tmp_path / "out.jsonl").read_bytes())] == list("123")
    assert run_job(pool, tmp_path / "in/a[1].jsonl", tmp_path / "one.jsonl", SHORT).done == 2


@pytest.mark.parametrize(
    ("source", "target", "problem"),
    [
        ("in/*.csv", "out.csv", r"in/\*.csv has no files of requests"),
        ("in", "out.csv", r"holds parquet \(b.parquet\) and text \(notes.txt\); choose among them"),
        ("in/*.parquet", "out.csv", "its columns make no one table: .*x"),
        ("in/[ac].pq", "out.parquet", "has a cell that cannot go into a table of parquet"),
        ("in/a.pq", "out.csv", "has a cell that cannot go into a table of csv"),
        ("in/a.parquet", "out.csv.gz", "a table is not written with gzip"),
    ],
)
def test_what_cannot_become_a_table_is_refused_before_any_work(tmp_path, source, target, problem):
    saved(pa.table({"prompt": ["a"], "x": [1]}), tmp_path / "in/a.parquet")
    saved(pa.table({"prompt": ["a"], "x": ["one"]}), tmp_path / "in/b.parquet")
    far = pa.array([3_000_000], pa.date32())
    saved(pa.table({"prompt": ["a"], "x": [2**60 + 1], "day": far}), tmp_path / "in/a.pq")
    saved(pa.table({"prompt": ["a"], "x": [0.5]}), tmp_path / "in/c.pq")
    (tmp_path / "in/notes.txt").write_text("These are my prompts.")
    with pytest.raises(InvalidParameterError, match=problem):
        run_job(None, tmp_path / source, tmp_path / target)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_a_relative_glob_works_in_a_folder_with_brackets(pool, tmp_path, monkeypatch):
    saved(pa.table({"prompt": ["a"]}), tmp_path / "run [1]/data/a.parquet")
    monkeypatch.chdir(tmp_path / "run [1]")
    assert run_job(pool, "data/*.parquet", "out.csv", SHORT).done == 1


def test_in_the_ray_data_stage_a_rows_neighbours_change_nothing_and_a_bad_cell_fails_alone(pool):
    stage = SamplingStage(client_of(pool).connector(), "prompt", SamplingParams(**SHORT), seed=1)
    rows = [{"prompt": "a", "meta": {"x": 1}, "w": 1}, {"prompt": "a", "meta": {"y": 1}, "w": 1.5}]
    together = stage._answer(pa.Table.from_pylist(rows))["seed"].to_pylist()
    assert together == [
        stage._answer(pa.Table.from_pylist([row]))["seed"][0].as_py() for row in rows
    ]
    assert len(set(together)) == 2

    prompts = pa.array([b"a", b"\xff"]).view(pa.string())
    table = pa.table({"prompt": prompts, "day": pa.array([3_000_000] * 2, pa.date32())})
    good, bad = stage._answer(table)["error"].to_pylist()
    assert (good, "UnicodeDecodeError" in bad) == (None, True)
    del stage
