"""Jobs with adapters, on a pool whose weights change, and `samplepool verify`."""

import json
import shutil
import subprocess
from contextlib import nullcontext

import pytest
from chat_templates import TEMPLATES, say
from job_runs import responses, run_job, saved_numbers, write_lines
from processes import SAMPLEPOOL
from trainers import retrained, trained_adapter
from typer.testing import CliRunner

from samplepool import InvalidParameterError, Pool, PoolError, SamplingParams, cli
from samplepool.cluster.jobs import job as job_module
from samplepool.cluster.jobs.inputs.input_file import InputSpec
from samplepool.cluster.jobs.verify.verifier import Verifier
from samplepool.cluster.model import chat_dates
from samplepool.cluster.pool import client_of
from samplepool.cluster.sharing import overview
from samplepool.commands import verify as verify_command
from samplepool.testing import make_tiny_model

FLAGS = {"max_tokens": 8, "ignore_eos": True, "logit_bias": {7: 1.5}}
REQUESTS = [
    {"prompt": "Café", "custom_id": "first"},
    {"prompt": "Twins", "n": 2, "logprobs": 2, "seed": 4},
    {"messages": [say("user", "Hi")], "logprobs": True, "top_logprobs": 1},
    {"prompt": "Echo", "echo": True, "logprobs": 1, "n": 2},
    {"prompt": "Score", "echo": True, "logprobs": 1, "max_tokens": 0},
    {"prompt": "Form", "structured_outputs": {"choice": ["yes", "no"]}, "ignore_eos": False},
    {"prompt": "Stop", "stop": list("aeiou"), "max_tokens": 200, "lora": "sql"},
    {"prompt": [5, 6], "top_k": 3, "return_sampling_mask": True, "repetition_penalty": 1.3},
    {"prompt": "Bad", "top_p": 7},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = make_tiny_model(tmp_path_factory.mktemp("model"))
    (folder / "chat_template.jinja").write_text(TEMPLATES["llama"])  # It reads the date.
    return folder


@pytest.fixture(scope="module")
def adapter(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    trained_adapter(model, seed=1).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def pool(model, adapter):
    with Pool(model, lora_modules={"sql": adapter}, max_num_seqs=4) as pool:
        yield pool


@pytest.fixture(scope="module")
def finished(pool, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    source = write_lines(folder / "in.jsonl", REQUESTS)
    assert run_job(pool, source, folder / "out.jsonl", FLAGS, seed=3).failed == 1
    return folder


@pytest.fixture
def job(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "job")


def verify(pool, job, flags=None, seed=None):
    source = InputSpec(str(job / "in.jsonl"))
    with Verifier(source, str(job / "out.jsonl"), flags or {}, seed) as verifier:
        findings = filter(None, verifier.run(client_of(pool)))
        return sorted(map(str, findings)), verifier.tally


def read_output(job):
    return [json.loads(line) for line in (job / "out.jsonl").read_bytes().splitlines()]


def body(line):
    return line["response"]["body"]


def test_a_line_picks_an_adapter_by_lora_or_by_model(pool, model, tmp_path):
    plain = {"prompt": "a", "seed": 1, "logprobs": 0}
    lines = [
        plain,
        plain | {"model": str(model)},
        plain | {"lora": "sql"},
        {"url": "/v1/completions", "body": plain | {"model": "sql"}},
        plain | {"lora": "sq1"},
        plain | {"lora": ["sql"]},
        plain | {"model": "sq1"},
        plain | {"model": "sql", "lora": "other"},
    ]
    source = write_lines(tmp_path / "in", lines)
    run_job(pool, source, tmp_path / "out.jsonl", FLAGS)
    output = read_output(tmp_path)
    for line, lora in zip(output, [None, None, "sql", "sql"], strict=False):
        [result] = pool.generate("a", SamplingParams(**FLAGS, seed=1, logprobs=0, lora=lora))
        logprobs = body(line)["choices"][0]["logprobs"]["token_logprobs"]
        assert sum(logprobs) == pytest.approx(result.outputs[0].cumulative_logprob, abs=1e-9)
        assert body(line)["system_fingerprint"] == result.system_fingerprint
        assert body(line)["model"] == (lora or str(model))
    assert body(output[0])["choices"] != body(output[2])["choices"]
    assert [line["error"]["param"] for line in output[4:]] == ["lora", "lora", "model", "lora"]

    with pytest.raises(InvalidParameterError, match="no adapter is named 'sq1'; the job has 'sql'"):
        run_job(pool, source, tmp_path / "other", {"lora": "sq1"})


@pytest.mark.parametrize("change", ["adapter", "unload", "weights"])
def test_a_job_stops_at_other_weights_and_resumes_with_its_own(
    change, pool, model, adapter, tmp_path, monkeypatch
):
    lines = [{"prompt": "a", "lora": "sql" if number % 2 else None} for number in range(60)]
    source = write_lines(tmp_path / "in", lines)
    pool.update_weights(model, version="start")
    run_job(pool, source, tmp_path / "expected", FLAGS, seed=1)
    monkeypatch.setattr(job_module, "_REPORT_SECONDS", 0)
    changes = {
        "adapter": lambda: pool.load_lora("sql", trained_adapter(model, seed=2)),
        "unload": lambda: pool.unload_lora("sql"),
        "weights": lambda: pool.update_weights(retrained(model, seed=2), in_flight="continue"),
    }

    def change_once(progress):
        if progress.done >= 5:
            changes.pop(change, lambda: None)()

    target = tmp_path / "out"
    try:
        with pytest.raises(PoolError, match=r"weights have changed|adapter"):
            run_job(pool, source, target, FLAGS, seed=1, on_progress=change_once)
        assert 5 <= len(saved_numbers(target)) < 60
        setting = "model" if change == "weights" else "lora_modules.sql"
        with pytest.raises(InvalidParameterError, match=f"^{setting}: the job in .* began with"):
            run_job(pool, source, target, FLAGS)
    finally:
        pool.update_weights(model, version="start")
        pool.load_lora("sql", shutil.copytree(adapter, tmp_path / "moved"))
    run_job(pool, source, target, FLAGS)
    assert responses(target.read_bytes()) == responses((tmp_path / "expected").read_bytes())


def test_status_shows_the_version_the_adapters_and_sleep(pool, model):
    pool.update_weights(model, version="step 7")
    pool.sleep()
    try:
        first, weights, adapter, *_ = overview.describe(pool.status())
    finally:
        pool.wake_up()
    assert ", asleep" in first
    assert weights == "  weights: version step 7"
    assert adapter == f"  adapter sql: version {pool.status().loras['sql']}"


def test_honest_output_passes_on_a_later_day_with_its_folder_or_without(pool, job, monkeypatch):
    monkeypatch.setattr(chat_dates, "today", lambda: "2099-01-01")
    tokens = sum(body(line)["usage"]["completion_tokens"] for line in read_output(job)[:-1])
    files = sorted(job.rglob("*"))
    findings, tally = verify(pool, job)
    assert (findings, tally.verified, tally.refused, tally.tokens) == ([], 8, 1, tokens)
    assert sorted(job.rglob("*")) == files

    shutil.rmtree(job / "out.jsonl.job")
    findings, tally = verify(pool, job, FLAGS, seed=3)
    assert (findings, tally.unchecked_seeds) == ([], 0)
    findings, tally = verify(pool, job, FLAGS)
    assert (findings, tally.unchecked_seeds) == ([], 7)


@pytest.mark.parametrize(
    ("line", "path", "change", "expected"),
    [
        (1, "choices 0 token_ids 5", lambda token: token ^ 1, "id 'first', token 5: it is "),
        (2, "choices 1 token_ids 7", lambda token: token ^ 1, "choice 1, token 7: it is "),
        (1, "choices 0 token_ids 2", lambda _: 10**30, "token 2: it is 1000"),
        (1, "choices 0 token_ids", lambda ids: ids[:4], "token 4: the line ends there"),
        (1, "choices 0 token_ids", lambda _: [], "token 0: the line ends there"),
        (1, "choices 0 token_ids", lambda ids: [*ids, 9], "token 8: this pool stops before it"),
        (7, "choices 0 token_ids", lambda ids: [*ids, 9], "this pool stops before it"),
        (1, "choices 0 token_ids", lambda _: None, "token_ids"),
        (2, "choices", lambda choices: choices[:1], "n=2"),
        (1, "choices 0 text", lambda text: f" {text}", "choices[0].text is "),
        (3, "choices 0 message content", lambda _: "Yes", "message.content is 'Yes'"),
        (1, "choices 0 finish_reason", lambda _: "abort", "finish_reason is 'abort'"),
        (2, "choices 1 logprobs token_logprobs 3", lambda x: x + 1e-9, "token_logprobs[3] is"),
        (5, "choices 0 logprobs token_logprobs 1", lambda x: x / 2, "token_logprobs[1] is"),
        (1, "seed", lambda _: 12, "its seed is 12, and its request's is "),
        (1, "usage completion_tokens", lambda _: 80, "usage.completion_tokens is 80"),
        (1, "system_fingerprint", lambda _: "other", "system_fingerprint is 'other'"),
    ],
)
def test_one_changed_value_is_found(pool, job, line, path, change, expected):
    lines = read_output(job)
    holder = body(lines[line - 1])
    *outer, last = (int(key) if key.isdigit() else key for key in path.split())
    for key in outer:
        holder = holder[key]
    holder[last] = change(holder[last])
    write_lines(job / "out.jsonl", lines)
    [finding], tally = verify(pool, job)
    assert finding.startswith(f"line {line}, id ")
    assert expected in finding
    assert tally.verified == 7


def test_lines_that_are_missing_extra_moved_or_made_errors_are_found(pool, job):
    one, two, three, four, five, _, seven, eight, error = read_output(job)
    lines = [
        one | {"custom_id": "other"},
        three,
        two,
        four,
        four,
        five,
        error | {"id": seven["id"]},
        eight,
        eight | {"id": error["id"]},
        one | {"id": "batch_req_10"},
        "junk",
    ]
    write_lines(job / "out.jsonl", lines)
    findings, tally = verify(pool, job)
    starts = [
        "line 1, id 'first': custom_id is 'other'",
        "line 10, id 'first': the input has no request 10",
        "line 11: it is not a line of a job's output",
        "line 3, id '2': it is out of order",
        "line 5, id '4': line 4 answers request 4 already",
        "line 7, id '7': it has an error for a valid request",
        "line 9, id '9': this pool refuses its request",
        "missing, id '6': line 6 of the input has no answer",
    ]
    assert [found[: len(start)] for found, start in zip(findings, starts, strict=True)] == starts
    assert (tally.verified, tally.refused) == (4, 0)


def test_another_prompt_seed_or_weights_are_found(pool, model, job):
    findings, _ = verify(pool, job, seed=4)
    assert ["its seed is" in finding for finding in findings] == [True] * 7

    try:
        pool.update_weights(retrained(model, seed=2))
        findings, _ = verify(pool, job)
    finally:
        pool.update_weights(model)
    assert ["fingerprint is" in finding for finding in findings] == [True] * 8

    write_lines(job / "in.jsonl", [REQUESTS[0], REQUESTS[1] | {"prompt": "Twine"}, *REQUESTS[2:]])
    [finding], _ = verify(pool, job)
    assert finding.startswith("line 2, ")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_output_that_windows_saved_again_passes(pool, job, encoding):
    target = job / "out.jsonl"
    target.write_text(f"{target.read_text()}\n", encoding, newline="\r\n")
    assert verify(pool, job)[0] == []


def test_the_command_names_lines_and_refuses_a_file_that_is_no_output(pool, job, monkeypatch):
    monkeypatch.setattr(verify_command, "open_client", lambda *_: nullcontext(client_of(pool)))
    monkeypatch.chdir(job)

    def run(*flags):
        return CliRunner().invoke(cli.app, ["verify", "model", "-i", "in.jsonl", *flags])

    honest = run("-o", "out.jsonl")
    assert (honest.exit_code, honest.stdout) == (0, "")
    assert "9 requests: 8 verified, 1 invalid, 0 findings" in honest.stderr
    other = run("-o", "out.jsonl", "--max-tokens", "9")
    assert "line 1, id 'first', token 8: the line ends there" in other.stdout
    assert isinstance(other.exception, PoolError)
    assert "not those that the job read" not in honest.stderr
    (job / "in.jsonl").write_text((job / "in.jsonl").read_text(), newline="\r\n")
    saved_again = run("-o", "out.jsonl")
    assert saved_again.exit_code == 0
    assert "The bytes of in.jsonl are not those that the job read" in saved_again.stderr
    for name, problem in [("in.jsonl", "none of the 9 lines"), ("absent", "cannot read absent")]:
        error = run("-o", name).exception
        assert isinstance(error, InvalidParameterError)
        assert problem in str(error)


@pytest.mark.long
def test_run_and_verify_as_commands_on_other_splits(model, adapter, tmp_path):
    write_lines(tmp_path / "in.jsonl", REQUESTS[:-1])
    shutil.copytree(adapter, tmp_path / "adapter")

    def command(name, *flags):
        files = ["-i", "in.jsonl", "-o", "out.jsonl", "--lora-modules", "sql=adapter"]
        words = [*SAMPLEPOOL, name, str(model), *files, *flags]
        return subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)

    assert command("run", "--lora", "sql", "--max-tokens", "8").returncode == 0
    assert {body(line)["model"] for line in read_output(tmp_path)} == {"sql"}
    assert command("verify", "--tensor-parallel-size", "2").returncode == 0
    trained_adapter(model, seed=2).save_pretrained(tmp_path / "adapter")
    other = command("verify")
    assert (other.returncode, len(other.stdout.splitlines())) == (1, 8)
