import json
import time
import tracemalloc

import pytest
from admitting_pool import AdmittingPool

from samplepool import InvalidParameterError, SamplingParams
from samplepool.cluster.jobs import job_folder, lines
from samplepool.cluster.outputs import Logprob
from samplepool.testing import make_tiny_model

ORIGIN = lines.RequestOrigin(number=1, place="line 1", custom_id='"choices": [', echo=True)


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    return AdmittingPool(make_tiny_model(tmp_path_factory.mktemp("tiny")))


@pytest.fixture(scope="module")
def result(pool):
    request = pool.admit("🐝" * 5, SamplingParams(n=32, logprobs=99, prompt_logprobs=99), None)
    for token in request.prompt_token_ids[1:]:
        position = {other: Logprob(-1 / 3, 1, "a") for other in [token, *range(1, 100)]}
        request.prompt_logprobs.append(position)
    results = []
    request.listener = results.append
    pool.finish(request)
    return results[0]


def test_a_line_of_many_choices_takes_little_more_memory_than_its_bytes(pool, result):
    tracemalloc.start()
    try:
        line = lines.result_line(ORIGIN, "m", result, pool.tokenizer)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2 * len(line)
    parsed = json.loads(line)
    assert line == json.dumps(parsed, ensure_ascii=False).encode() + b"\n"
    assert len(parsed["response"]["body"]["choices"]) == 32


def test_a_line_that_could_not_be_sorted_is_an_error(pool, result, monkeypatch):
    monkeypatch.setattr(lines, "MAX_OUTPUT_LINE_BYTES", 1000)
    line = lines.result_line(ORIGIN, "m", result, pool.tokenizer)
    assert json.loads(line)["error"]["code"] == "too_large"


def test_a_prompt_that_is_too_long_has_openais_code(pool):
    with pytest.raises(InvalidParameterError) as refused:
        pool.admit("a" * 2048, None, None)
    error = json.loads(lines.refusal_line(ORIGIN, refused.value))["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "prompt")


def test_a_huge_line_is_read_back_in_linear_time():
    blocks = [b"a\nb", *[b"c" * 4096] * 8000, b"\n\nd", b"\ncut short"]
    started = time.process_time()
    found = list(job_folder._lines_of(blocks))
    assert time.process_time() - started < 2  # Copying it anew for each block takes a minute.
    assert found == [b"a\n", b"b" + b"c" * 4096 * 8000 + b"\n", b"\n", b"d\n"]
