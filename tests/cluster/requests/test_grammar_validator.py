"""Trials of grammars end with their callers, and slow ones hold up no others."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from tokenizers import Tokenizer, decoders, models

from samplepool.cluster.errors import AdmissionCancelledError, PoolError
from samplepool.cluster.requests.grammar_validator import GrammarValidator
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.structured import StructuredOutputsParams
from samplepool.sampling.vocabulary import Vocabulary


def regex(pattern):
    return StructuredOutputsParams(regex=pattern)


def endless(number):
    return regex("a?" * (100_000 + number))


def start():
    letters = Tokenizer(models.BPE({"a": 0, "b": 1, "<end>": 2}, []))
    letters.decoder = decoders.ByteLevel()
    letters.add_special_tokens(["<end>"])
    validator = GrammarValidator(Vocabulary(3, 3, frozenset({2}), (), letters.to_str()))
    validator.check(regex("a"))
    return validator


@pytest.fixture(scope="module")
def validator():
    validator = start()
    yield validator
    validator.close()


def server_of(validator):
    return psutil.Process(validator._server._process.pid)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def callers(validator):
    return sum(trial.callers for trial in list(validator._trials.values()))


def test_forty_slow_trials_hold_up_no_quick_one_and_end_with_their_callers(validator):
    left = threading.Event()
    with ThreadPoolExecutor(40) as threads:
        slow = [threads.submit(validator.check, endless(number), 1, left) for number in range(40)]
        wait_until(lambda: callers(validator) == 40)
        validator.check(regex("a"))
        validator.check(regex("b+a"))
        assert not any(future.done() for future in slow)
        assert len(server_of(validator).children()) <= 3 * validator._workers_a_level
        left.set()
        assert {type(future.exception(5)) for future in slow} == {AdmissionCancelledError}
    wait_until(lambda: not server_of(validator).children())
    assert server_of(validator).cpu_times().children_user < 4  # One whole trial takes 5 s.


def test_a_caller_who_leaves_does_not_end_anothers_trial_of_the_same_grammar(validator):
    left = threading.Event()
    server = server_of(validator)
    wait_until(lambda: not server.children())
    server.suspend()
    with ThreadPoolExecutor(2) as threads:
        try:
            leaving = threads.submit(validator.check, regex("(a"), 1, left)
            wait_until(lambda: callers(validator) == 1)
            staying = threads.submit(validator.check, regex("(a"))
            wait_until(lambda: callers(validator) == 2)
            left.set()
            assert isinstance(leaving.exception(30), AdmissionCancelledError)
        finally:
            server.resume()
        with pytest.raises(InvalidParameterError, match="unclosed group"):
            staying.result()


def test_a_grammar_that_needs_more_than_the_first_trials_time_passes(validator):
    validator.check(StructuredOutputsParams(choice=[f"a{number}" for number in range(40_000)]))


def test_lost_processes_are_replaced_and_closing_ends_a_trial_under_way():
    validator = start()
    lost = server_of(validator)
    lost.kill()
    wait_until(lambda: not validator._server.is_alive)
    validator.check(regex("ab"))
    server = server_of(validator)
    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(validator.check, endless(0))
        wait_until(lambda: callers(validator))
        validator.close()
        assert isinstance(slow.exception(30), PoolError)
    assert not server.is_running()
