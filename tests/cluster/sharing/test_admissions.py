"""Batches of admissions hold what their source gave, and keep no prompt waiting for long."""

import threading
import time

import pytest

from samplepool import InvalidParameterError, SamplingParams
from samplepool.cluster.client import Unchecked
from samplepool.cluster.sharing import admissions
from samplepool.cluster.sharing.admissions import in_batches, unpack


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(admissions, "_BATCH_SECONDS", 60)


def requests(prompts, params=None):
    return (Unchecked(prompt, params, None) for prompt in prompts)


def test_a_source_may_reuse_one_object_for_all_its_prompts():
    def counting():
        prompt = {"prompt_token_ids": []}
        for token in range(3):
            prompt["prompt_token_ids"].append(token)
            yield prompt

    [batch] = in_batches(requests(counting()), 10)
    assert [x.prompt["prompt_token_ids"] for x in unpack(batch)] == [[0], [0, 1], [0, 1, 2]]


def test_shared_params_arrive_as_one_object():
    params = SamplingParams(top_k=3)
    [batch] = in_batches(requests("abc", params), 10)
    first, *others = (request.params for request in unpack(batch))
    assert first == params
    assert [other is first for other in others] == [True, True]


def test_a_batch_is_bounded_in_count_and_in_bytes():
    assert list(map(len, in_batches(requests("abcdefg"), 3))) == [3, 3, 1]
    assert list(map(len, in_batches(requests(["x" * (3 << 20)] * 4), 100))) == [2, 2]


def test_a_slow_source_has_each_prompt_sent_as_it_comes(monkeypatch):
    monkeypatch.setattr(admissions, "_BATCH_SECONDS", 0.001)
    slow = (time.sleep(0.005) or prompt for prompt in "abc")
    assert list(map(len, in_batches(requests(slow), 100))) == [1, 1, 1]


def test_what_was_read_before_the_source_raised_is_still_sent():
    batches = in_batches(requests(str(1 / number) for number in (2, 1, 0)), 10)
    assert [request.prompt for request in unpack(next(batches))] == ["0.5", "1.0"]
    with pytest.raises(ZeroDivisionError):
        next(batches)


def test_nothing_is_read_past_a_request_that_cannot_be_sent():
    prompts = iter(["a", threading.Lock(), "c"])
    [[_, error]] = in_batches(requests(prompts), 10)
    assert isinstance(error, InvalidParameterError)
    assert list(prompts) == ["c"]
