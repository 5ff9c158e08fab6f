"""A job ends with the same responses, whatever happens to it on the way."""

import errno
import json
import math
import os
import random
import shutil
import subprocess

import fsspec
import pytest
from job_runs import responses, run_job, saved_numbers, stored_seed, write_lines
from processes import SAMPLEPOOL, wait_until

from samplepool import InvalidParameterError, Pool, PoolError, SamplingParams
from samplepool.cluster.jobs import job as job_module
from samplepool.cluster.jobs.file_store import LocalFileStore
from samplepool.cluster.jobs.inputs.input_file import InputSpec
from samplepool.cluster.jobs.job import Job
from samplepool.cluster.pool import client_of
from samplepool.cluster.requests import admission
from samplepool.testing import kill_shard, make_tiny_model

FLAGS = {"max_tokens": 6, "ignore_eos": True}
# Two are refused: the fourth from the end, and the last, which repeats the first one's id.
ENTRIES = [
    {"custom_id": "twin", "prompt": "first", "max_tokens": 90},
    *({"prompt": f"row {number}", "max_tokens": 1 + number * 7 % 23} for number in range(40)),
    {"prompt": ""},
    {"prompt": "asks for no seed", "seed": -1},
    {"messages": [{"role": "user", "content": "Hi"}], "n": 2},
    {"custom_id": "twin", "prompt": "last"},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def pool(model):
    with Pool(model, max_num_seqs=4, seed=5) as pool:
        yield pool


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("input") / "in.jsonl", ENTRIES)


@pytest.fixture(scope="module")
def expected(pool, source):
    run_job(pool, source, source.with_name("expected"), FLAGS, seed=5)
    return responses(source.with_name("expected").read_bytes())


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(job_module, "PART_BYTES", 3000)
    monkeypatch.setattr(job_module, "_REPORT_SECONDS", 0)


def at(done, action):
    """A progress callback that acts once, when this many lines are done."""
    actions = [action]
    return lambda tally: actions and tally.done >= done and actions.pop()()


def press_ctrl_c():
    raise KeyboardInterrupt


@pytest.fixture
def halfway(pool, source, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run_job(pool, source, tmp_path / "out", FLAGS, 5, at(20, press_ctrl_c))
    assert len(saved_numbers(tmp_path / "out")) == 20
    return tmp_path / "out"


def tokens_beyond(saved, entries):
    bodies = (x["response"]["body"] for n, x in enumerate(entries, 1) if n not in saved)
    return sum(body["usage"]["completion_tokens"] for body in bodies if "usage" in body)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_seeds_are_those_that_a_pool_derives_from_the_ids(pool, expected):
    params = SamplingParams(**FLAGS)
    results = pool.generate(["first", "row 0"], params, request_ids=["twin", "2"])
    assert [x["response"]["body"]["seed"] for x in expected[:2]] == [x.seed for x in results]
    assert [x["id"] for x in expected] == [f"batch_req_{n + 1}" for n in range(len(ENTRIES))]
    assert [x["error"]["line"] for x in expected if x["error"]] == [42, 45]


@pytest.mark.parametrize("seed", range(2))
def test_a_job_resumes_from_whatever_a_kill_leaves(pool, source, tmp_path, monkeypatch, seed):
    """A copy of the folder between two file operations is what kill -9 there would leave."""
    rng, folder = random.Random(seed), tmp_path / "0"
    folder.mkdir()

    def run_and_copy(folder):
        copies = []

        def copying(operation):
            def wrapped(*arguments):
                copies.append(shutil.copytree(folder, f"{folder}-{len(copies)}"))
                return operation(*arguments)

            return wrapped

        with monkeypatch.context() as patch:
            for name in ("_make_durable", "_rename", "remove"):
                patch.setattr(LocalFileStore, name, copying(getattr(LocalFileStore, name)))
            run_job(pool, source, folder / "out", FLAGS)
        return [tmp_path / copy for copy in copies]

    first_life = run_and_copy(folder)
    drawn = stored_seed(folder / "out")
    run_job(pool, source, tmp_path / "whole", FLAGS, drawn)
    whole = responses((tmp_path / "whole").read_bytes())
    begun = [copy for copy in first_life if (copy / "out.job" / "job.json").exists()]
    second_life = run_and_copy(begun.pop(rng.randrange(len(begun) // 2)))
    ended = next(n for n, copy in enumerate(begun) if (copy / "out").exists())
    edges = {begun[0], *begun[ended - 5 : ended + 3]}
    for copy in sorted({*edges, *rng.sample(begun + second_life, 10)}):
        out = copy / "out"
        missing = 0 if out.exists() else tokens_beyond(saved_numbers(out), whole)
        tally = run_job(pool, source, out, FLAGS)
        assert (tally.done, tally.failed, tally.tokens) == (len(ENTRIES), 2, missing)
        assert responses(out.read_bytes()) == whole
        assert {path.name[:4] for path in (copy / "out.job").iterdir()} == {"job.", "done"}
    for copy in first_life[: first_life.index(begun[0]) : 2]:
        assert run_job(pool, source, copy / "out", FLAGS).done == len(ENTRIES)


def test_the_command_is_killed_and_resumed_on_a_pool_of_another_size(pool, model, tmp_path):
    """The gate holds the first request back, so the kill finds later ones done before it."""
    held = {"prompt": "held", "max_tokens": 510}
    entries = [held | {"logits_processors": ["gate"]}, *ENTRIES[1:]]
    source, out = write_lines(tmp_path / "in.jsonl", entries), tmp_path / "out"
    (tmp_path / "gate.py").write_text(
        "import os, time\n"
        "def gate(logits, rows):\n"
        "    while len(rows[0].output_token_ids) == 500 and not os.path.exists(__file__[:-3]):\n"
        "        time.sleep(0.05)\n"
    )
    command = [*SAMPLEPOOL, "run", model, "-o", out, "--max-tokens=6", "--ignore-eos"]
    command += [f"--register-logits-processors=gate={tmp_path / 'gate.py'}:gate"]
    with subprocess.Popen([*command, "-i", source, "--kv-cache-tokens=1024"]) as first:
        try:
            wait_until(lambda: len(saved_numbers(out)) == 44 or first.poll(), 120)
            with pytest.raises(InvalidParameterError, match="another run is writing"):
                run_job(pool, source, out)
        finally:
            first.kill()
    saved = saved_numbers(out)
    assert (saved, out.exists()) == ({*range(2, 46)}, False)

    (tmp_path / "gate").touch()
    command += ["-i", "/dev/stdin", "--tensor-parallel-size=2", "--max-num-seqs=3"]
    second = subprocess.run(command, input=source.read_text(), capture_output=True, text=True)
    assert second.returncode == 1, second.stderr
    write_lines(source, [held, *entries[1:]])
    run_job(pool, source, tmp_path / "whole", FLAGS, stored_seed(out))
    whole = responses((tmp_path / "whole").read_bytes())
    assert responses(out.read_bytes()) == whole
    assert "Sampling: 44/45 done, 1 failed\n" in second.stderr
    assert "45 requests, 1 failed, 44 from earlier runs; 510 tokens" in second.stderr


def test_requests_that_a_dying_pool_failed_are_run_again(pool, model, source, expected, tmp_path):
    out, entries = tmp_path / "out", [*ENTRIES, {"prompt": "long", "max_tokens": 2000}]
    source, elsewhere = write_lines(tmp_path / "in", entries), tmp_path / "same weights"
    with (
        Pool(shutil.copytree(model, elsewhere), max_restarts=0) as doomed,
        pytest.raises(PoolError, match=r"of 46 requests are not done .* run again"),
    ):
        run_job(doomed, source, out, FLAGS, 5, at(10, lambda: kill_shard(doomed)))
    assert 10 <= len(saved_numbers(out)) < len(entries)
    assert run_job(pool, source, out, FLAGS).failed == 2
    *found, _ = responses(out.read_bytes().replace(bytes(elsewhere), bytes(model)))
    assert found == expected
    assert bytes(model) not in out.read_bytes()


def test_an_aborted_request_is_left_for_the_next_run(pool, tmp_path):
    source = write_lines(tmp_path / "in", [{"prompt": "a", "max_tokens": 2000}, {"prompt": "b"}])
    with pytest.raises(PoolError, match=r"1 of 2 requests are not done \(line 1: it was aborted"):
        run_job(pool, source, tmp_path / "out", FLAGS, 5, at(1, lambda: pool.abort("1")))
    assert saved_numbers(tmp_path / "out") == {2}


@pytest.mark.parametrize(
    ("field", "change"),
    [
        ("seed", {"seed": 6}),
        ("max_tokens", {"defaults": FLAGS | {"max_tokens": 7}}),
        ("top_p", {"defaults": FLAGS | {"top_p": 0.5}}),
        ("ignore_eos", {"defaults": {"max_tokens": 6}}),
        ("input_format", {"format": "text"}),
        ("input", {"more": "{}"}),
    ],
)
def test_another_input_or_flag_is_refused_before_a_model_loads(source, halfway, field, change):
    copy = halfway.with_name("in.jsonl")
    copy.write_text(source.read_text() + change.get("more", ""))
    before, given = files(halfway.parent), InputSpec(str(copy), change.get("format"))
    with pytest.raises(InvalidParameterError, match="began with") as refusal:
        Job(given, halfway, change.get("defaults", FLAGS), change.get("seed"))
    assert (refusal.value.field, files(halfway.parent)) == (field, before)


def test_another_model_is_refused_with_all_that_differs(source, halfway, tmp_path):
    other = make_tiny_model(tmp_path / "other", seed=1)
    (other / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (other / "generation_config.json").write_text('{"top_k": 3}')
    others = "tokenizer, generation_config, max_model_len, register_observers changed too"
    with (
        Pool(other, kv_cache_tokens=256, observers={"a": lambda *_: None}) as pool,
        pytest.raises(InvalidParameterError, match=f"^model: .*{others}"),
    ):
        run_job(pool, source, halfway, FLAGS)


def test_a_job_keeps_its_max_model_len_and_device_on_any_cluster(model, source, halfway):
    with Job(InputSpec(str(source)), halfway, FLAGS) as job:
        kept = {"max_model_len": 2048, "device": "cpu"}
        assert job.open_pool({"max_num_seqs": 9}, dict) == {"max_num_seqs": 9, **kept}
        assert job.open_pool({"max_model_len": "2048"}, dict) == kept
        with pytest.raises(InvalidParameterError, match="began with 2048, and now has 100"):
            job.open_pool({"max_model_len": 100}, dict)
        with pytest.raises(InvalidParameterError, match=r"raise kv_cache_tokens \(the job in"):
            job.open_pool({"kv_cache_tokens": 256}, lambda options: Pool(model, **options))


def test_another_grammar_library_matters_only_to_a_job_that_used_one(
    pool, source, halfway, tmp_path, monkeypatch
):
    choices = write_lines(tmp_path / "choices", ENTRIES[1:3])
    defaults = {"structured_outputs": {"choice": ["yes", "no"]}}
    with pytest.raises(KeyboardInterrupt):
        run_job(pool, choices, tmp_path / "chosen", defaults, 5, at(1, press_ctrl_c))
    for module in (admission, job_module):
        monkeypatch.setattr(module, "grammar_library", lambda: "llguidance99")
    with pytest.raises(InvalidParameterError, match=r"^llguidance"):
        run_job(pool, choices, tmp_path / "chosen", defaults)
    assert run_job(pool, source, halfway, FLAGS).done == len(ENTRIES)


def test_a_finished_job_is_left_alone_until_its_output_is_taken_away(pool, source, tmp_path):
    first, before = run_job(pool, source, out := tmp_path / "out", FLAGS), files(tmp_path)
    again = run_job(pool, source, out, FLAGS)
    assert (again.done, again.tokens, again.first_error) == (45, 0, first.first_error)
    with pytest.raises(InvalidParameterError, match="max_tokens"):
        run_job(pool, source, out, {"ignore_eos": True})
    assert files(tmp_path) == before
    out.write_bytes(edited := before[out].replace(b"twin", b"mine"))
    with pytest.raises(InvalidParameterError, match="never overwritten"):
        run_job(pool, source, out, FLAGS)
    assert out.rename(tmp_path / "kept").read_bytes() == edited
    assert run_job(pool, source, out, {"max_tokens": 1}).tokens > 0


def test_files_of_others_survive_and_a_damaged_part_is_run_again(pool, source, expected, halfway):
    part, notes = min(halfway.parent.glob("out.job/part-*")), halfway.parent / "out.job" / "notes"
    part.write_bytes(part.read_bytes()[:-40])
    notes.write_text("mine")
    with pytest.raises(InvalidParameterError, match="appeared meanwhile"):
        run_job(pool, source, halfway, FLAGS, 5, at(30, lambda: halfway.write_text("precious")))
    assert halfway.rename(halfway.with_name("moved")).read_text() == "precious"
    assert run_job(pool, source, halfway, FLAGS).tokens == 0
    assert responses(halfway.read_bytes()) == expected
    assert (notes.read_text(), part.exists()) == ("mine", True)


def test_an_input_that_changes_under_a_job_stops_it(pool, tmp_path):
    source = write_lines(tmp_path / "in", ENTRIES)
    change = at(1, lambda: write_lines(source, ENTRIES[5:]))
    with pytest.raises(InvalidParameterError, match="changed while the job ran"):
        run_job(pool, source, tmp_path / "out", FLAGS, 5, change)
    assert os.listdir(tmp_path) == ["in"]


@pytest.mark.parametrize("room", [4000, 20_000])
def test_a_full_disk_loses_nothing(pool, source, expected, tmp_path, monkeypatch, room):
    """With the larger room, only the joining of the parts fails."""
    out, usual, written = tmp_path / "out", os.fsync, []

    def fsync(descriptor):
        written.append(os.fstat(descriptor).st_size)
        if written[-1] > room or (room < 10_000 and len(saved_numbers(out)) > 10):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        usual(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(OSError, match=r"cannot write .*out.*: No space left .* run again"):
            run_job(pool, source, out, FLAGS, 5)
    saved = saved_numbers(out)
    assert (len(saved) == len(ENTRIES), out.exists()) == (room > 10_000, False)
    assert not list(tmp_path.glob("out.job/draft-*"))
    assert run_job(pool, source, out, FLAGS).tokens == tokens_beyond(saved, expected)
    assert responses(out.read_bytes()) == expected


def test_runs_that_overlap_on_a_store_without_locks_agree(pool, source, expected, tmp_path):
    store, out = fsspec.filesystem("memory"), f"memory://{tmp_path}/out"
    store.mkdir(str(tmp_path))
    overtake = at(20, lambda: run_job(pool, source, out, FLAGS))
    assert run_job(pool, source, out, FLAGS, 5, overtake).done == len(ENTRIES)
    assert responses(store.cat_file(out)) == expected
    assert len(store.ls(f"{out}.job")) == 2

    # Here both begin at once, and so each draws a seed.
    out = f"{out}2"
    with pytest.raises(InvalidParameterError, match="another run began"):
        run_job(pool, source, out, FLAGS, None, at(0, lambda: run_job(pool, source, out, FLAGS, 5)))
    assert responses(store.cat_file(out)) == expected


def test_progress_reaches_prometheus_and_counts_earlier_runs(pool, model, source, halfway):
    def gauges():
        labels = {"model_name": str(model), "pool": "default"}
        value, name = client_of(pool)._metrics.registry.get_sample_value, "samplepool:job_requests"
        return [value(name, labels | {"state": x}) for x in ("expected", "done", "failed")]

    seen = []
    run_job(pool, source, halfway, FLAGS, on_progress=lambda _: seen.append(gauges()))
    assert (seen[0][:2], seen[-1]) == ([45, 20], [45, 45, 2])


def test_an_empty_input_gives_an_empty_output(pool, tmp_path):
    for _ in range(2):
        assert run_job(pool, write_lines(tmp_path / "in", []), tmp_path / "out").done == 0
        assert (tmp_path / "out").read_bytes() == b""


NAMES = [*SamplingParams.model_fields, "prompt", "prompt_token_ids", "messages", "custom_id"]
NAMES += ["body", "url", "method", "echo", "response_format", "top_logprobs", "stream", "tools"]
NAMES += ["chat_template_kwargs", "max_completion_tokens", "suffix", "best_of"]
INNER = ["role", "content", "text", "type", "name", "args", "json", "regex", "choice", "5"]
INNER += ["json_schema", "schema", "prompt", "continue_final_message", "documents", "tools"]
ATOMS = [None, True, False, -1, 0, 1, 2, 0.5, -(2**64), 1e39, math.nan, "", "a", "3", "(", "\ud800"]
ATOMS += ["user", "/v1/completions", "json_schema"]
# Lines made of these alone get past validation, and reach the workers in odd combinations.
PLAUSIBLE = {name: [1, 2, 3] for name in ("n", "top_k", "logprobs", "prompt_logprobs", "seed")}
PLAUSIBLE |= {name: [1e-30, 0.5, 1] for name in ("temperature", "top_p", "repetition_penalty")}
PLAUSIBLE |= {name: [True, False] for name in ("echo", "return_sampling_mask", "ignore_eos")}
PLAUSIBLE |= {name: [[0], [5, 256]] for name in ("allowed_token_ids", "stop_token_ids")}
PLAUSIBLE |= {"max_tokens": [0, 3], "stop": ["a", "\ufffd"], "logit_bias": [{"0": 100}]}
BASES = [{"prompt": "a"}, {"messages": [{"role": "user", "content": "a"}]}]


def fuzzed_value(rng, depth=3):
    size = range(rng.randrange(3))
    match rng.randrange(6) if depth else None:
        case 0:
            return [fuzzed_value(rng, depth - 1) for _ in size]
        case 1:
            return {rng.choice(INNER): fuzzed_value(rng, depth - 1) for _ in size}
    return rng.choice(ATOMS)


def fuzzed_line(rng):
    fields = {name: rng.choice(PLAUSIBLE[name]) for name in rng.sample(list(PLAUSIBLE), 2)}
    fields |= {name: fuzzed_value(rng) for name in rng.sample(NAMES, rng.choice([0, 1, 1, 1, 2]))}
    entry = rng.choice(BASES) | fields
    if rng.random() < 0.2:
        entry = {"url": rng.choice(["/v1/completions", "/v1/chat/completions"]), "body": entry}
    line = bytearray(json.dumps(entry).encode())
    if rng.random() < 0.2:
        line[rng.randrange(len(line))] = rng.choice([*range(10), *range(14, 256)])
    return line


def test_fuzzed_lines_are_answered_or_refused_and_harm_nobody(pool, expected, tmp_path):
    """SAMPLEPOOL_CHAOS=long runs 100,000 lines."""
    rng, count = random.Random(0), 100_000 if os.environ.get("SAMPLEPOOL_CHAOS") == "long" else 3000
    lines = [*(fuzzed_line(rng) for _ in range(count)), json.dumps(ENTRIES[0]).encode()]
    (tmp_path / "in").write_bytes(b"\n".join(lines))
    tally = run_job(pool, tmp_path / "in", tmp_path / "out", FLAGS | {"max_tokens": 2}, 5)
    *fuzzed, last = responses((tmp_path / "out").read_bytes())
    for line, entry in zip(lines, fuzzed, strict=False):
        if entry["response"]["status_code"] not in (200, 400):  # Its own masks may leave no token.
            assert (entry["error"]["code"], b"allowed_token_ids" in line) == ("bad_logits", True)
    assert len(fuzzed) == count
    assert count / 10 < tally.failed < count * 0.9
    assert last["response"]["body"]["choices"] == expected[0]["response"]["body"]["choices"]
    assert pool.status().replicas[0].restarts == 0
