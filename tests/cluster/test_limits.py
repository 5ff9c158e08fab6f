import gc
import importlib
import json
import re
import tracemalloc
from pathlib import Path

import pytest
from admitting_pool import AdmittingPool, serving
from live_server import CHAT, COMPLETIONS

from samplepool import InvalidParameterError, SamplingParams
from samplepool.cluster import limits
from samplepool.cluster.jobs.inputs.entries import InputEntry
from samplepool.cluster.jobs.requests import admit_entries
from samplepool.cluster.jobs.submission import as_finished
from samplepool.testing import make_tiny_model

ROOT = Path(__file__).parents[2]
HELLO = [{"role": "user", "content": "a"}]
SCORED = {"prompt": [1] * 300, "echo": True, "logprobs": 256}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def pool(folder):
    return AdmittingPool(folder, max_model_len=131_072)


def job_requests(pool, lines):
    entries = (InputEntry(number, f"line {number}", text) for number, text in enumerate(lines, 1))
    return admit_entries(entries, done=(), pool=pool, defaults={}, seed=0)


def admitted(pool, *bodies):
    return [outcome for _, outcome in job_requests(pool, map(json.dumps, bodies))]


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("body", "field", "cause"),
    [
        (SCORED | {"n": 1024}, "echo", "8388608"),
        ({"prompt": [1] * 9000, "n": 1024, "echo": True}, "echo", "8388608"),
        ({"prompt": [1] * 40_000, "prompt_logprobs": 256}, "prompt_logprobs", "8388608"),
        ({"prompt": "a", "n": 1024, "max_tokens": 64, "logprobs": 256}, "max_tokens", "8388608"),
        (
            {"messages": HELLO, "n": 64, "logprobs": True, "top_logprobs": 99},
            "max_tokens",
            "8388608",
        ),
        ({"messages": HELLO, "n": 16, "return_sampling_mask": True}, "max_tokens", "8388608"),
        ({"prompt": "a", "repetition_penalty": 1e-40}, "repetition_penalty", "overflow"),
        ({"prompt": "a", "metadata": nested(128)}, None, "128 deep"),
        ({"prompt": "a", "metadata": [0] * 2**20}, None, "1048576 values"),
        ({"prompt": "a", "metadata": [[]] * 2**16}, None, "65536 arrays"),
    ],
)
def test_a_jobs_line_fails_alone_by_the_limit_that_the_server_has(pool, body, field, cause):
    before, error, after = admitted(pool, {"prompt": "a"}, body, {"prompt": "b"})
    assert (before.prompt, after.prompt) == ("a", "b")
    assert isinstance(error, InvalidParameterError)
    assert error.field == (field or "line")
    assert cause in error.problem


def test_the_server_and_a_job_draw_the_line_at_the_same_n(pool):
    bodies = [SCORED | {"n": n, "max_tokens": 0} for n in (108, 109)]  # 77,400 values a choice.
    within, over = admitted(pool, *bodies)
    assert within.params.n == 108
    with serving(pool) as server:
        assert server.post(COMPLETIONS, bodies[1]).json()["error"]["message"] == str(over)


@pytest.mark.parametrize(
    "body",
    [
        {"messages": HELLO, "n": 16, "logprobs": True, "top_logprobs": 20},
        {"messages": HELLO, "n": 512, "logprobs": True},
        {"messages": HELLO, "n": 1024},
        {"prompt": [1] * 4000, "n": 16, "max_tokens": 65_536, "logprobs": 20, "echo": True},
        {"messages": HELLO, "n": 64, "logprobs": True, "top_p": 0.95, "return_sampling_mask": True},
        {"prompt": [1] * 131_072, "max_tokens": 0, "prompt_logprobs": 20},
    ],
)
def test_what_training_and_evaluations_ask_for_is_not_refused(pool, body):
    [request] = admitted(pool, body)
    assert not isinstance(request, Exception), request


@pytest.mark.parametrize(
    ("body", "lines", "most_at_once"),
    [
        ({"prompt": "a", "n": 32, "max_tokens": 1000, "logprobs": 256}, 3, 1),
        ({"prompt": "a", "n": 4, "max_tokens": 2000, "logprobs": 256}, 6, 4),
        ({"prompt": [1] * 10_000, "max_tokens": 0, "prompt_logprobs": 256}, 5, 3),
        ({"messages": HELLO, "n": 16, "logprobs": True}, 60, 49),  # As many as without logprobs.
    ],
)
def test_a_job_starts_only_as_many_large_lines_as_it_can_hold(pool, body, lines, most_at_once):
    pool.holds = True
    at_once = []
    results = []
    for finished in as_finished(pool, job_requests(pool, [json.dumps(body)] * lines)):
        if finished:
            results.append(finished[1])
        else:  # The job is waiting, and starts no more.
            at_once.append(len(pool.running))
            for request in list(pool.running):
                pool.finish(request)
    assert max(at_once) == most_at_once
    assert [result.finished for result in results] == [True] * lines


def test_admission_keeps_no_params_that_the_caller_has_let_go_of(pool):
    pool.admit("a", None, None)
    tracemalloc.start()
    try:
        pool.admit("a", SamplingParams(allowed_token_ids=[1] * 2**17), None)
        gc.collect(1)
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak > 2**20 > 4 * kept


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_is_too_long_has_openais_code_and_words(folder, stream):
    too_long = [
        (COMPLETIONS, "prompt", "a" * 2048),
        (COMPLETIONS, "prompt", "a" * 100_000),
        (COMPLETIONS, "prompt", [1] * 2048),
        (COMPLETIONS, "prompt", ["a", "a" * 2048]),
        (CHAT, "messages", [{"role": "user", "content": "a" * 2048}]),
    ]
    with serving(AdmittingPool(folder)) as server:
        for path, field, prompt in too_long:
            response = server.post(path, {field: prompt, "stream": stream})
            error = response.json()["error"]
            assert (response.status_code, error["param"]) == (400, field)
            assert error["code"] == "context_length_exceeded"
            assert "This model's maximum context length is 2048 tokens" in error["message"]
        empty = server.post(COMPLETIONS, {"prompt": ""})
        assert empty.json()["error"]["code"] == "invalid_request"


UNITS = {"": 1, " KiB": 2**10, " MiB": 2**20, " GiB": 2**30, " s": 1}
ROW = re.compile(r"^\|.*\| ([\d,.e-]+)( \w+)? \|.*\| `([\w/]+)\.py` `(\w+)` \|$", re.MULTILINE)


def documented_limits():
    page = (ROOT / "docs" / "limits.md").read_text()
    rows = ROW.findall(page)
    assert len(rows) == page.count("\n| ") - 1  # Every row but the heading names its constant.
    return {
        (path, name): float(number.replace(",", "")) * UNITS[unit]
        for number, unit, path, name in rows
    }


def test_the_table_of_limits_has_the_values_of_the_constants():
    for (path, name), value in documented_limits().items():
        module = importlib.import_module(f"samplepool.{path.replace('/', '.')}")
        assert getattr(module, name) == value, name


def test_the_table_of_limits_leaves_none_out():
    documented = documented_limits()
    for path in {path for path, _ in documented}:
        names = re.findall(r"^((?:MAX|MIN)_\w+) =", (ROOT / f"{path}.py").read_text(), re.MULTILINE)
        assert [name for name in names if (path, name) not in documented] == []
    assert ("cluster/limits", "MAX_ANSWER_VALUES") in documented
    assert documented["cluster/limits", "MAX_HELD_VALUES"] > limits.MAX_ANSWER_VALUES
