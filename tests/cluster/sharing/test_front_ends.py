"""Several front ends of one pool with a real tiny model. All are in this process, with no Ray."""

import enum
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from memory_source import MemorySource
from processes import wait_until
from threaded_pool import ThreadedPool

from samplepool import InvalidParameterError, Pool, PoolBusyError, PoolError, SamplingParams
from samplepool.cluster.driver import publisher
from samplepool.cluster.pool import client_of
from samplepool.cluster.requests.admission import derive_seed
from samplepool.cluster.requests.remote import Submission
from samplepool.testing import make_tiny_model

pytestmark = pytest.mark.slow

LONG = SamplingParams(seed=1, max_tokens=100, ignore_eos=True, logprobs=1)
STYLES = [
    {"n": 3, "top_p": 0.9, "logprobs": 2},
    {"stop": ["a", "e"], "frequency_penalty": 1},
    {"structured_outputs": {"regex": "[a-z ]{20}"}},
    {"prompt_logprobs": 1, "temperature": 0},
    {"max_tokens": 0},
    {"bad_words": ["a"], "priority": 3, "cache_salt": "ours"},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def start(model):
    """Gives a pool, and then that many front ends."""
    with ExitStack() as cleanup:

        def start(front_ends, **options):
            pool = cleanup.enter_context(ThreadedPool(model, **options))
            connect = client_of(pool).connector()
            return pool, *(cleanup.enter_context(Pool(connect())) for _ in range(front_ends))

        yield start


def facts(results):
    return [(x.error, x.outputs, x.prompt_logprobs, x.system_fingerprint) for x in results]


def logprobs(chunks):
    return [position for chunk in chunks for position in chunk.outputs[0].logprobs or ()]


def slow_down(pool):
    pool.before_step = lambda _: time.sleep(0.01)


def test_front_ends_get_the_pools_own_results_and_no_token_passes_through_it(start, monkeypatch):
    pool, *front_ends = start(3, data_parallel_size=2)
    prompts = [f"Prompt number {number}" for number in range(18)]
    params = [SamplingParams(**{"seed": n, "max_tokens": 25} | STYLES[n % 6]) for n in range(18)]
    expected = facts(pool.generate(prompts, params))
    names = "generation_tokens_total", "prompt_tokens_total", "request_success_total"
    names += "time_to_first_token_seconds_count", "inter_token_latency_seconds_count"
    names += "request_queue_time_seconds_count", "e2e_request_latency_seconds_count"
    alone = [pool.metric(name) for name in names]

    seen = []
    table = client_of(pool)._engine._requests
    monkeypatch.setattr(table, "accept", lambda _, news: seen.extend(news.progress))
    with ThreadPoolExecutor() as threads:
        found = list(threads.map(lambda one: facts(one.generate(prompts, params)), front_ends))
    assert (found, seen) == ([expected] * 3, [])
    for front_end in front_ends:
        assert front_end.status().waiting == 0
    assert [pool.metric(name) for name in names] == [4 * count for count in alone]
    assert pool.metric("connected_front_ends") == 3


def test_a_stream_goes_on_when_its_replica_dies_and_when_its_link_breaks(start):
    pool, front_end = start(1)
    [expected] = pool.generate("Hi", LONG)
    slow_down(pool)
    stream = front_end.stream("Hi", LONG)
    chunks = [next(stream) for _ in range(5)]
    pool.living[0].is_dead = True
    chunks += [next(stream) for _ in range(20)]
    client_of(front_end)._connection._link.close()
    chunks += stream
    assert logprobs(chunks) == expected.outputs[0].logprobs
    assert "".join(chunk.outputs[0].text for chunk in chunks) == expected.outputs[0].text
    assert chunks[-1].metrics.queue_time < chunks[-1].metrics.time_to_first_token
    assert (len(pool.lives), pool.metric("migrated_requests_total")) == (2, 1)
    wait_until(lambda: front_end.status().kv_blocks_in_use == 0)


def test_the_queues_limit_and_the_seeds_are_the_whole_pools(start):
    pool, first, second = start(2, max_queued_requests=4, seed=7)
    seeds = [one.generate("a")[0].seed for one in (first, second, pool, second, first)]
    assert seeds == [derive_seed(7, f"arrival:{number}") for number in range(5)]
    pool.pause()
    with ThreadPoolExecutor() as threads:
        held = threads.submit(list, first.stream("a", SamplingParams(n=4), request_id="held"))
        wait_until(lambda: pool.status().waiting == 4)
        with pytest.raises(PoolBusyError, match="max_queued_requests is 4"):
            next(second.stream("a"))
        assert second.abort("held")
        assert {output.finish_reason for output in held.result()[-1].outputs} == {"abort"}
    assert pool.metric("request_refusals_total") == 1


def test_a_front_end_that_stalls_holds_no_row_from_the_others(start):
    pool, stalled, other = start(2, max_num_seqs=2)
    params = SamplingParams(seed=1, max_tokens=5, ignore_eos=True)
    expected = facts(pool.generate(["a"] * 20, params))
    pool.pause()
    with ThreadPoolExecutor() as threads:
        late = threads.submit(stalled.generate, ["a"] * 20, params)
        wait_until(lambda: pool.status().waiting == 20)
        with client_of(stalled)._connection.requests._lock:
            pool.resume()
            low = params.model_copy(update={"priority": 1})
            assert facts(other.generate(["a"] * 20, low)) == expected
        assert facts(late.result()) == expected


def test_a_front_end_that_goes_frees_its_rows_and_disturbs_nobody(start):
    pool, leaving, staying = start(2)
    [expected] = pool.generate("Hi", LONG)
    slow_down(pool)
    streams = [one.stream("Hi", LONG) for one in (leaving, staying)]
    _, first = map(next, streams)
    leaving.close()
    assert list(streams[0])[-1].error.code == "pool_closed"
    assert logprobs([first, *streams[1]]) == expected.outputs[0].logprobs
    assert pool.metric("request_success_total", finished_reason="abort") == 1
    assert pool.metric("request_failures_total") == 0


def test_a_front_end_that_drivers_cannot_reach_is_told_so(start, monkeypatch):
    monkeypatch.setattr(publisher, "_COMPLAINT_SECONDS", 0.01)
    pool, front_end = start(1)
    client_of(front_end)._connection._drivers.close()
    [result] = front_end.generate("Hi")
    assert (result.error.code, result.error.retryable) == ("unreachable", True)
    assert (
        "replica 0 could not send its tokens to its front end at 127.0.0.1:" in result.error.message
    )
    assert pool.generate("Hi")[0].error is None


@pytest.mark.parametrize("in_flight", ["finish", "continue", "abort"])
def test_an_update_by_one_front_end_is_attributed_at_another(start, model, in_flight):
    pool, sampler, trainer = start(2)
    [before] = pool.generate("Hi", LONG)
    slow_down(pool)
    stream = sampler.stream("Hi", LONG.model_copy(update={"max_tokens": 300}))
    chunks = [next(stream)]
    trainer.update_weights(
        MemorySource.of_folder(model).retrained().tensors, version="new", in_flight=in_flight
    )
    pool.before_step = lambda _: None
    chunks += stream
    last = chunks[-1].outputs[0]
    kept = last.weight_versions[1][0] if in_flight == "continue" else len(logprobs(chunks))
    assert logprobs(chunks)[: min(kept, 100)] == before.outputs[0].logprobs[:kept]
    assert last.finish_reason == ("abort" if in_flight == "abort" else "length")
    assert chunks[-1].weight_version == ("new" if in_flight == "continue" else None)
    assert chunks[-1].system_fingerprint.endswith("-mixed") == (in_flight == "continue")

    [after] = pool.generate("Hi", LONG)
    named = LONG.model_copy(update={"device_kind": after.system_fingerprint})
    assert facts(sampler.generate("Hi", named)) == facts([after]) != facts([before])


def test_a_request_that_was_cut_off_during_an_update_does_not_mix_the_weights(start, model):
    pool, front_end = start(1)
    slow_down(pool)
    stream = front_end.stream("Hi", LONG)
    next(stream)
    connection = client_of(front_end)._connection
    address = connection._locator.address
    updated = threading.Event()

    class Later:
        def find(self, *_):
            updated.wait()
            return address

    connection._locator = Later()
    connection._link.close()
    pool.update_weights(MemorySource.of_folder(model).retrained().tensors)
    with pytest.raises(PoolError, match="if it is restarting, try again"):
        front_end.status()
    assert client_of(front_end).last_status().replicas
    updated.set()
    assert list(stream)[-1].error.code == "no_weights"
    assert front_end.generate("Hi")[0].error is None


def test_a_pool_that_comes_back_as_another_model_is_refused(start):
    _, front_end = start(1)
    connection = client_of(front_end)._connection
    connection.welcome = connection.welcome._replace(identity="another")
    connection._link.close()
    wait_until(lambda: client_of(front_end).failure)
    with pytest.raises(PoolError, match="come back with another model"):
        front_end.generate("Hi")


def test_a_request_that_cannot_travel_harms_no_other(start, monkeypatch):
    class Id(enum.StrEnum):
        A = "a"

    class Unreadable:
        def __reduce__(self):
            return int, ("no number",)

    pool, front_end = start(1)
    assert front_end.generate("Hi", request_ids=[Id.A])[0].request_id == "a"
    for stand_in in (threading.Lock(), Unreadable()):
        with monkeypatch.context() as patch:
            patch.setattr(Submission, "of", lambda *_, one=stand_in: one)
            with pytest.raises(PoolError, match="should be plain data"):
                front_end.generate("Hi")
    assert (front_end.generate("Hi")[0].error, pool.metric("lost_front_ends_total")) == (None, 0)


def test_only_its_maker_ends_a_pool_that_is_not_detached(start):
    pool, front_end = start(1)
    with pytest.raises(InvalidParameterError, match="is not detached"):
        front_end.shutdown()
    pool.shutdown()
    wait_until(lambda: client_of(front_end).failure)
