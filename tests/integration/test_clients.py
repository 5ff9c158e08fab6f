"""A local pool and a connected one meet one protocol, and all that is built on it takes either."""

import asyncio
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import pytest
from job_runs import responses, run_job, write_lines
from processes import wait_until

from samplepool import InvalidParameterError, Pool, PoolError, SamplingParams
from samplepool.cluster.bench.throughput import measure
from samplepool.cluster.bench.workloads import Workload
from samplepool.cluster.pool import client_of
from samplepool.cluster.requests.admission import derive_seed
from samplepool.cluster.server.app import make_app
from samplepool.cluster.server.isolation.keys import ApiKeys
from samplepool.cluster.server.service import Service
from samplepool.cluster.sharing import listing
from samplepool.cluster.sharing.overview import describe
from samplepool.testing import kill_shard, make_tiny_model

LONG = SamplingParams(seed=1, max_tokens=24, ignore_eos=True, logprobs=0)
STORY = "The old mill stood by the river, and every spring the water rose to its door. " * 5


@pytest.fixture(scope="module")
def connected(pool):
    with Pool.connect(pool.status().name) as connected:
        yield connected


@pytest.fixture(params=["pool", "connected"])
def either(request):
    return request.getfixturevalue(request.param)


def counter(pool, name):
    page, _ = client_of(pool).render_metrics("")
    lines = [x for x in page.decode().splitlines() if x.startswith(f"samplepool:{name}_total")]
    return sum(float(line.rpartition(" ")[2]) for line in lines)


def logprobs(chunks):
    return [position for chunk in chunks for position in chunk.outputs[0].logprobs]


def test_a_paused_pool_draws_nothing_and_then_gives_the_same_bits(either):
    [expected] = either.generate("Hello", LONG)
    stream = either.stream("Hello", LONG)
    chunks = [next(stream)]
    either.pause()
    with ThreadPoolExecutor(1) as thread:
        try:
            late = thread.submit(either.generate, "Hello", LONG)
            wait_until(lambda: either.status().waiting == 1)
            drawn = counter(either, "generation_tokens")  # The last ones have arrived by now.
            time.sleep(0.3)  # Many steps would fit.
            assert counter(either, "generation_tokens") == drawn
            assert ", ready, paused, 1 running, 1 waiting" in next(describe(either.status()))
        finally:
            asyncio.run(either.resume_async())
        assert late.result()[0].outputs == expected.outputs
    assert logprobs([*chunks, *stream]) == expected.outputs[0].logprobs


def test_a_reset_empties_the_prefix_cache_and_changes_no_bit(either):
    params = LONG.model_copy(update={"max_tokens": 2})

    def run():
        before = counter(either, "prefix_cache_hits")
        [result] = either.generate(STORY, params)
        assert result.num_cached_tokens == counter(either, "prefix_cache_hits") - before
        return result.outputs, result.num_cached_tokens

    outputs, _ = run()
    assert run() == (outputs, 64)
    assert asyncio.run(either.reset_prefix_cache_async()) is True
    assert run() == (outputs, 0)


@pytest.mark.usefixtures("pool")
def test_a_pipeline_that_is_rebuilt_during_a_pause_stays_paused(tmp_path):
    params = LONG.model_copy(update={"max_tokens": 200})
    with Pool(make_tiny_model(tmp_path), pipeline_parallel_size=2) as pool:
        [expected] = pool.generate("Hello", params)
        stream = pool.stream("Hello", params)
        chunks = [next(stream)]
        asyncio.run(pool.pause_async())
        drawn = counter(pool, "generation_tokens")
        kill_shard(pool, shard=1)
        wait_until(lambda: pool.status().replicas[0].restarts and pool.status().ready)
        pool.reset_prefix_cache()  # It returns only once the new replica serves.
        assert (counter(pool, "generation_tokens"), pool.status().waiting) == (drawn, 1)
        pool.resume()
        assert logprobs([*chunks, *stream]) == expected.outputs[0].logprobs
    with pytest.raises(PoolError, match="closed"):
        pool.pause()


def test_a_job_and_a_benchmark_run_on_a_connected_pool_as_on_a_local_one(pool, connected, tmp_path):
    lines = [{"prompt": "Café", "logprobs": 1}, {"messages": [{"role": "user", "content": "Hi"}]}]
    source = write_lines(tmp_path / "in.jsonl", lines)
    for name, own in {"local": pool, "connected": connected}.items():
        assert run_job(own, source, tmp_path / name, {"max_tokens": 3}, seed=1).failed == 0
    local, remote = (responses((tmp_path / name).read_bytes()) for name in ("local", "connected"))
    assert local == remote
    manifests = {path.read_text() for path in tmp_path.glob("*.job/job.json")}
    assert len(manifests) == 1
    assert measure(client_of(connected), Workload(2, 4, 3), runs=1)["total_output_tokens"] == 6


def test_the_server_answers_from_a_connected_pool_as_from_a_local_one(pool, connected):
    async def answers(own):
        service = Service("name", {})
        service.open(client_of(own))
        transport = httpx.ASGITransport(make_app(service, ApiKeys()))
        async with httpx.AsyncClient(transport=transport, base_url="http://server") as http:
            asked = {"prompt": "Café", "seed": 1, "max_tokens": 3, "logprobs": 1, "echo": True}
            completion = (await http.post("/v1/completions", json=asked)).json()
            tokens = (await http.post("/tokenize", json={"prompt": "Café"})).json()
            refusals = counter(own, "request_refusals")
            assert (await http.post("/v1/completions", json={"prompt": ""})).status_code == 400
            assert counter(own, "request_refusals") == refusals + 1
            assert "samplepool:healthy_replicas" in (await http.get("/metrics")).text
            return completion["choices"], tokens

    assert asyncio.run(answers(connected)) == asyncio.run(answers(pool))


@pytest.fixture
def trips(connected, monkeypatch):
    """The calls for which the connected pool has waited, other than for its status."""
    client = client_of(connected)
    assert client.tokenizer  # It comes with the first request.
    calls = []
    call = client._call

    def counted(method, *arguments, **options):
        calls.extend([method] if method != "status" else [])
        return call(method, *arguments, **options)

    monkeypatch.setattr(client, "_call", counted)
    return calls


@pytest.mark.parametrize(
    "call", ["generate", "generate_iter", "generate_async", "chat", "chat_async"]
)
def test_a_connected_pool_admits_prompts_with_no_round_trip(pool, connected, trips, call):
    prompts = [str(number) for number in range(6)]
    if call.startswith("chat"):
        prompts = [[{"role": "user", "content": text}] for text in prompts]
    params = [SamplingParams(seed=seed, max_tokens=1) for seed in range(6)]

    def run(own):
        results = getattr(own, call)(prompts, params, request_ids=list("abcdef"))
        results = asyncio.run(results) if call.endswith("async") else results
        return [(x.request_id, x.seed, x.prompt_token_ids, x.outputs) for x in results]

    assert run(connected) == run(pool)
    assert trips == []


def test_a_bad_request_is_named_by_its_index_after_the_results_before_it(either):
    one = SamplingParams(max_tokens=1)
    for bad in ("", threading.Lock()):
        results = either.generate_iter(["a", "b", bad, "d"], one)
        assert [next(results).prompt for _ in range(2)] == ["a", "b"]
        with pytest.raises(InvalidParameterError, match=r"\(in the request at index 2\)$"):
            next(results)
    with pytest.raises(InvalidParameterError, match=r"is empty \(in the request at index 1500\)$"):
        either.generate([{"prompt_token_ids": [1]}] * 1500 + [""], one)
    with pytest.raises(InvalidParameterError, match=r"exactly one for each prompt$"):
        either.generate(["a", "b"], [one])


def test_a_connected_pool_reads_an_endless_source_only_a_bounded_way(connected, trips, monkeypatch):
    client = client_of(connected)
    monkeypatch.setattr(client, "info", replace(client.info, max_num_seqs=4))
    read = []
    prompts = (read.append(number) or str(number) for number in itertools.count())
    # They end one by one, and late enough for it to have read as far as it may.
    params = (SamplingParams(max_tokens=length, ignore_eos=True) for length in itertools.count(8))
    results = connected.generate_iter(prompts, params)
    for number in range(10):
        assert next(results).prompt == str(number)
        assert len(read) <= number + 8 * 4
    results.close()
    assert trips == []


@pytest.mark.usefixtures("pool")
def test_a_connected_pool_derives_seeds_in_the_order_of_its_prompts(tmp_path):
    with Pool(make_tiny_model(tmp_path), seed=7, name="seeded"), Pool.connect("seeded") as client:
        one = SamplingParams(max_tokens=1)
        results = client.generate(["a"] * 5, one)
        with pytest.raises(InvalidParameterError):
            client.generate(["a", "", "a"], one)  # Only the first of these takes a seed.
        results += client.generate_iter(["a"] * 5, one)
    arrivals = [*range(5), *range(6, 11)]
    assert [x.seed for x in results] == [derive_seed(7, f"arrival:{n}") for n in arrivals]


def test_a_subclass_connects_as_itself(pool):
    class Ours(Pool):
        pass

    with Ours.connect(pool.status().name) as connected:
        assert (type(connected), connected.model) == (Ours, pool.model)


def test_a_pool_of_another_release_is_refused_before_it_is_called(pool, monkeypatch):
    monkeypatch.setattr(listing, "PROTOCOL", listing.PROTOCOL + 1)
    with pytest.raises(PoolError, match="runs another release of samplepool"):
        Pool.connect(pool.status().name)
