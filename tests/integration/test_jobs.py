import hashlib
import json
import subprocess
from pathlib import Path

import pytest
import user_plugins
from job_runs import stored_seed
from models import SMOL
from processes import SAMPLEPOOL

from samplepool import InvalidParameterError, SamplingParams
from samplepool.cluster.jobs import manifest
from samplepool.cluster.jobs.inputs.entries import MAX_LINE_CHARACTERS
from samplepool.cluster.jobs.inputs.input_file import InputSpec
from samplepool.cluster.jobs.job import Job
from samplepool.cluster.pool import client_of

HELLO = [{"role": "user", "content": "Say héllo 🐝"}]
LINES = [
    {"prompt": "Café\u2028 au", "seed": 1, "top_k": 5, "n": 2},
    {"custom_id": "chat", "messages": HELLO, "seed": 2},
    {
        "custom_id": "batch",
        "method": "POST",
        "url": "/v1/chat/completions",
        "body": {"model": "x", "messages": HELLO, "seed": 2, "max_completion_tokens": 4, "n": None},
    },
    {"custom_id": 7, "url": "/v1/completions", "body": {"prompt": [5, 6], "temperature": 0}},
]
TEXT = "".join(f"{json.dumps(line, ensure_ascii=False)}\n" for line in LINES)


def run_job(pool, folder, content):
    folder.mkdir(exist_ok=True)
    (folder / "in").write_bytes(content)
    with Job(InputSpec(str(folder / "in")), folder / "out", {"max_tokens": 4}) as job:
        tally = job.run(client_of(pool), lambda _: None)
    entries = [json.loads(line) for line in (folder / "out").read_text().splitlines()]
    assert job.input.total == tally.done == len(entries)
    assert tally.failed == sum(entry["error"] is not None for entry in entries)
    assert not [*folder.glob("out.partial"), *folder.glob("out.job/part-*")]
    return entries


def choices(entries):
    return [entry["response"]["body"]["choices"] for entry in entries]


def test_a_job_gives_what_generate_and_chat_give(pool, tmp_path):
    entries = run_job(pool, tmp_path, TEXT.encode())
    assert [entry["custom_id"] for entry in entries] == ["1", "chat", "batch", "7"]
    plain, chat, batch, by_ids = choices(entries)
    [result] = pool.generate(LINES[0]["prompt"], SamplingParams(seed=1, top_k=5, n=2, max_tokens=4))
    assert [choice["text"] for choice in plain] == [output.text for output in result.outputs]
    [result] = pool.chat(HELLO, SamplingParams(seed=2, max_tokens=4))
    assert chat == batch
    assert chat[0]["message"] == {"role": "assistant", "content": result.outputs[0].text}
    assert len(by_ids[0]["token_ids"]) == 4
    assert entries[3]["response"]["body"]["usage"]["total_tokens"] == 6


def test_logprobs_and_formats_have_the_shapes_that_openais_client_reads(pool, tmp_path):
    from openai.types import Completion
    from openai.types.chat import ChatCompletion

    certain = {"top_k": 1, "logprobs_mode": "processed_logprobs"}
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": "🐝"}}}
    lines = [
        {"prompt": "Café 🐝", "echo": True, "logprobs": 2, "max_tokens": 0},
        {"prompt": "Café 🐝", "logprobs": 5, "prompt_logprobs": 2, **certain},
        {
            "messages": HELLO,
            "logprobs": True,
            "top_logprobs": 3,
            "response_format": schema,
            "max_tokens": 20,
        },
        {
            "prompt": "a",
            "observers": ["row_start"],
            "return_sampling_mask": True,
            "top_k": 3,
            "ignore_eos": True,
        },
    ]
    entries = run_job(pool, tmp_path, "\n".join(map(json.dumps, lines)).encode())
    json.dumps(entries, allow_nan=False)
    echoed, greedy, chat, observed = (entry["response"]["body"] for entry in entries)

    [choice] = echoed["choices"]
    table, scores = choice["logprobs"], greedy["choices"][0]["prompt_logprobs"]
    assert (choice["text"], choice["finish_reason"]) == ("Café 🐝", "length")
    assert table["token_logprobs"] == [x and next(iter(x.values()))["logprob"] for x in scores]
    assert (table["text_offset"][:2], table["tokens"][-1][:8]) == ([0, 1], "bytes:\\x")
    table = Completion.model_validate(greedy).choices[0].logprobs
    assert table.top_logprobs == [{token: 0.0} for token in table.tokens]

    [choice] = ChatCompletion.model_validate(chat).choices
    assert json.loads(choice.message.content) == "🐝"
    written = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content[:-1])
    assert written.decode() == choice.message.content
    for entry in choice.logprobs.content:
        values = [alternative.logprob for alternative in entry.top_logprobs]
        assert (len(values), values) == (3, sorted(values, reverse=True))

    [choice] = observed["choices"]
    assert [len(ids) for ids in choice["sampling_mask"]["token_ids"]] == [3] * 4
    assert [value[-1] for value in choice["observations"]["row_start"]] == [None] * 4


def test_files_as_people_save_them_give_the_same_result(pool, tmp_path):
    expected = choices(run_job(pool, tmp_path, TEXT.encode()))
    windows = TEXT.replace("\n", "\r\n")
    forms = [windows.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be")]
    forms += [TEXT.replace("\n", "\n \n").strip().encode()]
    for number, content in enumerate(forms):
        assert choices(run_job(pool, tmp_path / str(number), content)) == expected


def test_a_bad_line_becomes_an_error_line_and_the_job_goes_on(pool, tmp_path):
    bad = {
        b'{"prompt": "cut': "not one JSON object",
        b"[1]": "JSON object",
        b'{"prompt": "caf\xe9"}': "not UTF-8",
        b'{"prompt": "\\ud800", "custom_id": "\\ud800"}': "surrogate",
        b"[" * 100_000: "nested",
        b'{"prompt": "' + b"x" * MAX_LINE_CHARACTERS + b'"}': "characters",
        b'{"prompt": "' + b"word " * 9000 + b'"}': "max_model_len",
        b'{"prompt": "a", "prompt": "b"}': "prompt: is given twice",
        b'{"prompt": "a", "top_p": NaN}': "top_p",
        b'{"prompt": "a", "temprature": 1}': "did you mean temperature",
        b'{"prompt": "a", "self": 1}': "self: unknown name",
        b'{"prompt": "a", "logprobs": 1000000}': "logprobs",
        b'{"prompt": "a", "top_logprobs": 3}': "top_logprobs",
        b'{"prompt": "a", "logit_bias": {"49152": 1}}': "logit_bias: 49152 is outside",
        b'{"prompt": "a", "response_format": {"type": "yaml"}}': "response_format",
        b'{"prompt": "a", "structured_outputs": {"regex": "("}}': "unclosed group",
        b'{"prompt": "a", "logits_processors": ["os:system"]}': "not registered",
        b'{"messages": [{"role": "user", "content": "a"}], "echo": true}': "echo",
        b'{"prompt": "a", "tools": [{}]}': "tools: needs messages",
        b'{"prompt": ["a", "b"]}': "one text",
        b'{"messages": []}': "messages",
        b'{"url": "/v1/embeddings", "body": {}}': "url",
        b'{"custom_id": "twin", "prompt": ""}': "empty",
        b'{"custom_id": "twin", "prompt": "a"}': "custom_id: an earlier line",
        b'{"prompt": "a", "max_tokens": 3, "max_completion_tokens": 9}': "differs",
        b"{}": "prompt or messages",
    }
    *failures, last = run_job(pool, tmp_path, b"\n".join([*bad, b'{"prompt": "fine"}']))
    for number, (entry, cause) in enumerate(zip(failures, bad.values(), strict=True), 1):
        assert entry["response"]["status_code"] == 400
        assert entry["error"]["message"].startswith(f"line {number}: ")
        assert cause in entry["error"]["message"]
    assert (last["error"], last["response"]["status_code"]) == (None, 200)


@pytest.mark.parametrize("name", ["out", "out.partial"])
def test_nobodys_file_is_overwritten(tmp_path, name):
    (tmp_path / "in").write_text(TEXT)
    (tmp_path / name).write_text("precious")
    with pytest.raises(InvalidParameterError, match="exists"):
        Job(InputSpec(str(tmp_path / "in")), tmp_path / "out", {})
    assert (tmp_path / name).read_text() == "precious"


def test_the_run_command_shows_progress_and_reports_bad_lines(pool, tmp_path):
    (tmp_path / "in.jsonl").write_text(f"{TEXT}oops\n")
    (tmp_path / "pool.yaml").write_text("tensor-parallel-size: 3\nmax_tokens: 9\nseed: '3'\n")
    flags = ["-i", "in.jsonl", "-o", "out.jsonl", "--config", "pool.yaml", "--max-tokens", "4"]
    command = [*SAMPLEPOOL, "run", SMOL, *flags]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert all(part in done.stderr for part in ("5/5", "5 requests, 1 failed", "line 5"))
    entries = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert stored_seed(tmp_path / "out.jsonl") == 3
    assert choices(entries[:4]) == choices(run_job(pool, tmp_path, TEXT.encode()))


def test_a_model_keeps_the_description_that_stored_jobs_hold(pool):
    """A change here would refuse every job that is under way."""
    described = manifest.pool_settings(client_of(pool))
    assert described.pop("model").startswith("99645340af6bba64-")
    digest = hashlib.sha256(Path(user_plugins.__file__).read_bytes()).hexdigest()
    assert described.pop("register_observers") == {"row_start": f"row_start sha256:{digest}"}
    assert list(described.pop("register_logits_processors")) == ["count_up", "refuse"]
    tokenizer = "sha256:4eaeb05158bdd71ef5f17537aa21489b4be9e5d730351940e5d94e5753828f69"
    assert described == {"tokenizer": tokenizer, "generation_config": {}, "max_model_len": 8192}
