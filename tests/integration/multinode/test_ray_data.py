"""The Ray Data stage, beside a job and `Pool.generate`."""

import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pyarrow as pa
import pytest
import ray
from job_runs import run_job
from processes import reserved, wait_until
from pyarrow import parquet

from samplepool import InvalidParameterError, Pool, SamplingParams
from samplepool.ray_data import generate

pytestmark = pytest.mark.usefixtures("cluster")

ROWS = 60
FIELDS = {"max_tokens": 20, "top_p": 0.9}
OPTIONS = {"max_num_seqs": 4, "kv_cache_tokens": 2048, "cpus_per_shard": 1}
TABLE = pa.table(
    {
        "custom_id": [f"id-{row}" for row in range(ROWS)],
        "prompt": [{7: None, 9: "long " * 9000}.get(row, f"Row {row % 10}") for row in range(ROWS)],
        "n": pa.array([1 + row % 2 for row in range(ROWS)], pa.int16()),
        "score": pa.array([row / 4 for row in range(ROWS)], pa.float32()),
    }
)


@pytest.fixture(scope="module")
def pool(cluster, model):
    plugins = {"slowly": lambda *_: time.sleep(0.01)}
    with Pool(model, seed=5, logits_processors=plugins, **OPTIONS) as pool:
        yield pool


def by_id(table):
    """Errors are worded by their place in a job's file."""
    rows = [row | {"error": bool(row["error"])} for row in table.to_pylist()]
    return sorted(rows, key=lambda row: row["custom_id"])


def collected(dataset):
    return pa.concat_tables(dataset.iter_batches(batch_format="pyarrow", batch_size=None))


def stage_pids():
    actors = ray._private.state.actors().values()
    return [
        x["Pid"] for x in actors if "SamplingStage" in x["ActorClassName"] and x["State"] == "ALIVE"
    ]


def test_a_job_the_stage_and_generate_agree_even_when_a_worker_is_killed(pool, tmp_path):
    parquet.write_table(TABLE, tmp_path / "in.parquet")
    run_job(pool, tmp_path / "in.parquet", tmp_path / "job.parquet", FIELDS, seed=5)
    by_job = parquet.read_table(tmp_path / "job.parquet")

    params = SamplingParams(logits_processors=["slowly"], **FIELDS)
    dataset = ray.data.read_parquet(str(tmp_path / "in.parquet"), override_num_blocks=7)
    answered = generate(dataset, pool, params=params, seed=5)
    with ThreadPoolExecutor(1) as thread:
        writing = thread.submit(answered.write_parquet, str(tmp_path / "stage"))
        wait_until(lambda: pool.status().running or writing.done(), 120)
        time.sleep(0.5)
        [pid] = stage_pids()
        psutil.Process(pid).kill()
        writing.result()
    by_stage = parquet.read_table(tmp_path / "stage")
    assert by_stage.schema == by_job.schema
    assert by_id(by_stage) == by_id(by_job)
    errors = {row["custom_id"]: row["error"] for row in by_stage.to_pylist() if row["error"]}
    assert (sorted(errors), "max_model_len" in errors["id-9"]) == (["id-7", "id-9"], True)

    good = [row for row in TABLE.to_pylist() if row["custom_id"] not in errors]
    results = pool.generate(
        [row["prompt"] for row in good],
        [SamplingParams(n=row["n"], **FIELDS) for row in good],
        request_ids=[row["custom_id"] for row in good],
    )
    texts = [output.text for result in results for output in result.outputs]
    assert by_job["generated_text"].drop_null().to_pylist() == texts


def test_with_a_model_of_its_own_rows_do_not_depend_on_blocks_or_order(pool, model):
    chats = [{"chat": [{"role": "user", "content": "Hi"}], "number": number} for number in range(9)]
    options = {"prompt_column": "chat", "params": SamplingParams(logprobs=0, **FIELDS), "seed": 1}
    before = reserved()[0]
    first = generate(ray.data.from_items(chats, override_num_blocks=9), model, **options, **OPTIONS)
    first = collected(first).sort_by("number")
    wait_until(lambda: reserved()[0] == before)  # Its pool has ended.
    second = generate(ray.data.from_items(chats[::-1], override_num_blocks=1), pool, **options)
    assert collected(second).sort_by("number").equals(first)
    assert len(set(first["seed"].to_pylist())) == 9
    row = first.to_pylist()[0]
    [result] = pool.chat(row["chat"], SamplingParams(seed=row["seed"], logprobs=0, **FIELDS))
    assert sum(row["generated_logprobs"]) == pytest.approx(result.outputs[0].cumulative_logprob)
    assert row["generated_tokens"] == result.outputs[0].token_ids


def test_mistakes_are_named(pool):
    dataset = ray.data.from_items([{"text": "Hi"}])
    with pytest.raises(InvalidParameterError, match="max_num_seqs: cannot go with a pool"):
        generate(dataset, pool, max_num_seqs=2)
    with pytest.raises(InvalidParameterError, match="did you mean max_num_seqs"):
        generate(dataset, "model", max_num_seq=2)
    with pytest.raises(InvalidParameterError, match="dataset: should be"):
        generate([{"prompt": "Hi"}], pool)
    with pytest.raises(Exception, match="has no column 'prompt', only text"):
        generate(dataset, pool).materialize()
