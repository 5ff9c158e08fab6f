"""After an update, a pool gives the bits of a fresh one on the same weights."""

import functools
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from model_folders import edit_json
from processes import wait_until
from safetensors.torch import load_file, save_file
from threaded_pool import ThreadedPool
from trainers import bits, retrained, save_like, trained_adapter

from samplepool import InvalidParameterError, PoolError, SamplingParams
from samplepool.cluster.weights.spool import Spool
from samplepool.cluster.weights.tensors import require_finite
from samplepool.workers.weights.source import numpy_dtype
from samplepool.workers.weights.spooled import READ_REQUEST, SpooledSource, SpooledWeights

PROMPTS = [{"prompt_token_ids": list(range(3, 3 + length))} for length in (5, 40, 70)]
PARAMS = SamplingParams(seed=1, max_tokens=12, logprobs=1, ignore_eos=True, n=2)
LONG = SamplingParams(seed=2, max_tokens=60, logprobs=0, ignore_eos=True)
NORM = "model.norm.weight"


def answers(pool, params=PARAMS):
    return bits(pool.generate(PROMPTS, params))


@pytest.fixture(scope="module")
def versions(tiny_model, tmp_path_factory):
    """(name, seed) gives a retrained model, its folder, and a pool that began with it."""
    pools = []

    @functools.cache
    def version(name, seed):
        model = retrained(tiny_model(name), seed)
        folder = save_like(model, tiny_model(name), tmp_path_factory.mktemp("version") / "model")
        pools.append(ThreadedPool(folder))
        return model, folder, pools[-1]

    yield version
    for pool in pools:
        pool.close()


@pytest.fixture
def pool(versions):
    with ThreadedPool(versions("llama", 0)[1]) as pool:
        yield pool


def begin_slowly(pool, threads, params=LONG, prompts=PROMPTS):
    """The requests are under way when this returns, and far from their ends."""
    pool.before_step = lambda _: time.sleep(0.005)
    counted = pool.metric("generation_tokens_total")
    running = threads.submit(pool.generate, prompts, params)
    wait_until(lambda: pool.metric("generation_tokens_total") > counted + 3 * len(prompts))
    return running


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("deep", {"tensor_parallel_size": 3, "threads": 2}),
        ("deep-gpt2", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
        ("qwen3", {"data_parallel_size": 2}),
        ("llama-biased", {}),
    ],
)
def test_an_update_gives_a_fresh_pools_bits_with_a_warm_cache_and_after_a_kill(
    name, options, versions, tiny_model
):
    model, _, fresh = versions(name, 1)
    with ThreadedPool(tiny_model(name), **options) as pool:
        before = pool.generate(PROMPTS, PARAMS)
        assert pool.update_weights(model, version="step-1") == "step-1"
        after = pool.generate(PROMPTS, PARAMS)
        assert bits(after) == answers(fresh) != bits(before)
        assert (before[0].weight_version, after[0].weight_version) == (None, "step-1")
        assert after[0].outputs[1].weight_versions == [(0, "step-1")]
        assert after[0].system_fingerprint != before[0].system_fingerprint
        for replica in pool.living:
            replica.is_dead = True
        assert answers(pool) == answers(fresh)


def test_every_form_of_source_gives_one_identity(pool, versions):
    model, folder, fresh = versions("llama", 1)
    tensors = model.state_dict()
    in_numpy = {key: x.float().numpy().astype(numpy_dtype("BF16")) for key, x in tensors.items()}

    def through_one_buffer():
        buffer = torch.empty(10**5, dtype=torch.bfloat16)
        for key, tensor in tensors.items():
            yield key, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)

    handler = functools.partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        sources = [
            folder,
            str(folder),
            f"file://{folder}",
            f"http://127.0.0.1:{server.server_port}/",
            model.model,  # It has no prefix, and no output layer.
            model.named_parameters(),
            {f"module._orig_mod.{key}": tensor for key, tensor in tensors.items()},
            {key: np.asfortranarray(values) for key, values in in_numpy.items()},
            [(key, jnp.asarray(values)) for key, values in in_numpy.items()],
            through_one_buffer(),
        ]
        try:
            for source in sources:
                other = pool.update_weights(versions("llama", 2)[0])
                assert pool.update_weights(source, complete=True) != other
                assert pool.update_weights(model) == pool.status().weight_version
                assert answers(pool) == answers(fresh)
        finally:
            server.shutdown()
    assert len({pool.update_weights(source) for source in sources[:2] + sources[6:9]}) == 1


@pytest.mark.parametrize("seed", range(3))
def test_parts_in_any_order_add_up_to_the_whole(seed, versions):
    rng = np.random.default_rng(seed)
    model, _, fresh = versions("llama", 1)
    start, folder, _ = versions("llama", 0)
    new = dict(model.named_parameters())
    current = dict(start.named_parameters())
    with ThreadedPool(folder, tensor_parallel_size=2) as pool, ThreadedPool(folder) as whole:
        for names in np.array_split(rng.permutation(list(new)), 3):
            part = {str(name): new[name] for name in names}
            current |= part
            assert pool.update_weights(part) == whole.update_weights(current)
            assert answers(pool) == answers(whole)
        assert answers(pool) == answers(fresh)


def test_the_pool_needs_neither_its_folder_nor_the_trainers_tensors_afterwards(versions, tmp_path):
    model, _, _ = versions("llama", 1)
    folder = shutil.copytree(versions("llama", 0)[1], tmp_path / "model")
    gains = model.state_dict()[NORM].clone()
    with ThreadedPool(folder) as pool:
        pool.update_weights({NORM: gains})
        expected = answers(pool)
        gains += 1
        shutil.rmtree(folder)
        pool.living[0].is_dead = True
        pool.scale(2)
        pool.sleep(2)
        pool.wake_up()
        assert answers(pool) == expected


def test_a_trainer_may_save_over_the_pools_folder(versions, tmp_path):
    folder = shutil.copytree(versions("llama", 0)[1], tmp_path / "model")
    model, _, fresh = versions("llama", 1)
    with ThreadedPool(folder) as pool:
        pool.sleep()
        model.save_pretrained(folder)
        with pytest.raises(PoolError, match=r"stays asleep.*call update_weights before wake_up"):
            pool.wake_up()
        with pytest.raises(InvalidParameterError, match="not the file that the pool started with"):
            pool.update_weights({NORM: model.state_dict()[NORM]})
        pool.update_weights(folder)
        pool.wake_up()
        pool.living[0].is_dead = True
        assert answers(pool) == answers(fresh)


def test_a_tied_matrix_that_is_stored_twice_changes_in_both_places(versions, tmp_path):
    folder = shutil.copytree(versions("llama", 0)[1], tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, folder / "model.safetensors")
    model, _, fresh = versions("llama", 1)
    with ThreadedPool(folder) as pool:
        pool.update_weights(model.named_parameters())
        assert answers(pool) == answers(fresh)


def halfway(tensors):
    yield from list(tensors.items())[:9]
    raise OSError("the trainer died")


def other_config(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "other")
    edit_json(copy / "config.json", rms_norm_eps=0.1)
    return copy


def test_a_bad_update_names_its_cause_and_leaves_the_old_weights(pool, versions, tmp_path):
    model, folder, _ = versions("llama", 1)
    good = model.state_dict()
    gains = good[NORM]
    cases = [
        (good | {NORM: gains[1:]}, r"has the shape \(107,\), and the model's has \(108,\)"),
        (good | {"model.norm.wieght": gains}, "no tensor of the model; is it 'model.norm.weight'"),
        (good | {NORM: gains.int()}, "has the dtype int32"),
        (good | {NORM: gains.to(torch.float8_e4m3fn)}, "has the dtype float8_e4m3fn"),
        (good | {NORM: gains * torch.nan}, "norm.weight' has a NaN"),
        (good | {NORM: gains.double() * 1e300}, "norm.weight' has a NaN or an infinity"),
        (good | {NORM: gains.tolist()}, "is a list"),
        (good | {NORM: gains.to("meta")}, "meta device"),
        (good | {"lm_head.weight": -good["lm_head.weight"]}, "the same tensor in this model"),
        (halfway(good), "the trainer died.* after 9 tensors"),
        (good.values(), "pairs of a name and a tensor"),
        ({}, "none of the model's tensors"),
        (gains, "should be a folder"),
        (None, "should be a folder"),
        (tmp_path / "absent", "is not a folder"),
        (folder / "model.safetensors", "is not a folder"),
        (tmp_path, "config.json"),
        (f"file://{tmp_path}", "cannot fetch config.json"),
        (other_config(folder, tmp_path), "differs in rms_norm_eps"),
        (trained_adapter(model, 0), "use load_lora"),
    ]
    expected = answers(pool)
    for source, message in cases:
        with pytest.raises(InvalidParameterError, match=f"^source: .*{message}"):
            pool.update_weights(source, version="bad")
    with pytest.raises(InvalidParameterError, match="ended after 9 of 20 tensors"):
        pool.update_weights(list(good.items())[:9], complete=True)
    for options in ({"version": 3}, {"version": ""}, {"version": "a\nb"}, {"in_flight": "wait"}):
        with pytest.raises(InvalidParameterError, match=f"^{next(iter(options))}: "):
            pool.update_weights(good, **options)
    assert (answers(pool), pool.status().weight_version) == (expected, None)
    assert pool.metric("weight_updates_total", result="failed") == len(cases) + 5


@pytest.mark.parametrize("dtype", ["BF16", "F16", "F32", "F64"])
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
def test_one_bad_value_is_found_anywhere(dtype, bad):
    values = np.resize([0, -0.0, 1e-7, 65_000, -65_000], 300_000).astype(numpy_dtype(dtype))
    require_finite("fine", values)
    for index in (0, 2**17, -1):
        spoiled = values.copy()
        spoiled[index] = bad
        with pytest.raises(InvalidParameterError, match="NaN"):
            require_finite("spoiled", spoiled)


@pytest.mark.parametrize("dtype", ["BF16", "F32", "F64"])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_pool_in_float16_refuses_what_would_overflow_there(dtype, sign):
    require_finite("fine", np.array([sign * 65_280]).astype(numpy_dtype(dtype)), "float16")
    too_large = np.array([sign * 65_536]).astype(numpy_dtype(dtype))
    require_finite("fine", too_large)
    with pytest.raises(InvalidParameterError, match="too large for float16"):
        require_finite("large", too_large, "float16")


def test_if_one_replica_cannot_read_the_weights_none_switches(versions, monkeypatch):
    model, _, fresh = versions("llama", 1)
    with ThreadedPool(versions("llama", 0)[1], data_parallel_size=2) as pool:
        expected = answers(pool)
        with monkeypatch.context() as patch:
            store = pool.living[1].local.runners[0]._backend.weights
            patch.setattr(store, "_prepare", lambda *_: np.empty(2**60, np.uint8))
            with pytest.raises(PoolError, match=r"could not read the new weights: .*Memory"):
                pool.update_weights(model)
        assert not any(x.local.runners[0]._backend.weights._staged for x in pool.living)
        pool.pause()
        pool.resume()
        assert (answers(pool), pool.status().weight_version) == (expected, None)
        pool.update_weights(model)
        assert answers(pool) == answers(fresh)


def test_running_requests_finish_on_the_old_weights_and_waiting_ones_get_the_new(versions):
    old, new = versions("llama", 0), versions("llama", 1)
    many = LONG.model_copy(update={"n": 9, "max_tokens": 25})  # More choices than a driver takes.
    with ThreadedPool(old[1], max_num_seqs=2) as pool, ThreadPoolExecutor() as threads:
        running = begin_slowly(pool, threads, many, PROMPTS[:1])
        later = PARAMS.model_copy(update={"priority": 1})  # Or it would get a turn at once.
        waiting = threads.submit(pool.generate, PROMPTS, later)
        updating = threads.submit(pool.update_weights, new[0], version="new")
        wait_until(lambda: pool._client._engine._dispatcher.is_holding)
        pool.living[0].is_dead = True  # It comes back with the old weights.
        updating.result(60)
        assert bits(running.result(5)) == bits(old[2].generate(PROMPTS[:1], many))
        assert running.result()[0].weight_version is None
        assert bits(waiting.result(60)) == answers(new[2])


def test_a_pause_ends_an_update_that_waits_for_requests_so_that_a_sleep_cannot_hang(pool, versions):
    with ThreadPoolExecutor() as threads:
        running = begin_slowly(pool, threads)
        updating = threads.submit(pool.update_weights, versions("llama", 1)[0])
        wait_until(lambda: pool._client._engine._dispatcher.is_holding)
        pool.pause()
        pool.sleep()
        with pytest.raises(InvalidParameterError, match="is paused"):
            updating.result(60)
        pool.wake_up()
        pool.resume()
    assert bits(running.result()) == answers(versions("llama", 0)[2], LONG)


def test_a_switch_shows_though_both_weights_have_one_name(pool, versions):
    pool.update_weights(versions("llama", 1)[0], version="latest")
    with ThreadPoolExecutor() as threads:
        running = begin_slowly(pool, threads)
        pool.pause()
        pool.update_weights(versions("llama", 2)[0], version="latest", in_flight="continue")
        pool.resume()
    result = running.result()[0]
    assert [version for _, version in result.outputs[0].weight_versions] == ["latest"] * 2
    assert pool.verify(result, version="latest")[0].ok


def test_dropping_a_tensor_of_any_size_leaves_the_spools_others_whole():
    rng, kept = np.random.default_rng(0), {}
    with closing(Spool("127.0.0.1")) as spool:
        for number in range(60):
            values = rng.random(rng.choice([0, 1, 511, 512, 513, 5000]))
            kept[str(number % 7)] = values, spool.add(values)
            wait_until(spool._dropped.empty)
            tensors = {name: one.tensor for name, (_, one) in kept.items()}
            source = SpooledSource(SpooledWeights(digest="", spool=spool.address, tensors=tensors))
            assert all(np.array_equal(source.read_whole(x), kept[x][0]) for x in kept)


def test_an_abort_ends_running_requests_with_what_they_have(pool, versions):
    with ThreadPoolExecutor() as threads:
        running = begin_slowly(pool, threads)
        pool.update_weights(versions("llama", 1)[0], in_flight="abort")
    for result, (whole, *_) in zip(
        running.result(), answers(versions("llama", 0)[2], LONG), strict=True
    ):
        [output] = result.outputs
        assert (output.finish_reason, result.weight_version) == ("abort", None)
        assert output.token_ids == whole[: len(output.token_ids)] != whole


def assert_each_stretch_is_its_versions(result, pools):
    for output in result.outputs:
        stops = [first for first, _ in output.weight_versions[1:]] + [len(output.token_ids)]
        assert output.weight_versions[0][0] == 0
        for (first, version), stop in zip(output.weight_versions, stops, strict=True):
            prompt = {
                "prompt_token_ids": result.prompt_token_ids,
                "output_token_ids": output.token_ids[:first],
                "choice": output.index,
            }
            params = result.params.model_copy(update={"max_tokens": stop})
            [expected] = pools[version].generate(prompt, params)[0].outputs
            assert first < stop
            assert output.token_ids[:stop] == expected.token_ids
            assert output.logprobs[first:stop] == expected.logprobs[first:]


def test_requests_continue_on_the_new_weights_and_say_from_which_token(pool, versions):
    pools = {None: versions("llama", 0)[2], "new": versions("llama", 1)[2]}
    with ThreadPoolExecutor() as threads:
        running = begin_slowly(pool, threads)
        pool.pause()
        with pytest.raises(InvalidParameterError, match="is paused, so its running requests"):
            pool.update_weights(versions("llama", 1)[0])
        pool.update_weights(versions("llama", 1)[0], version="new", in_flight="continue")
        pool.resume()
    for result in running.result():
        (_, before), (first, after) = result.outputs[0].weight_versions
        assert (before, after, result.weight_version) == (None, "new", "new")
        assert result.system_fingerprint.endswith("-mixed")
        assert_each_stretch_is_its_versions(result, pools)
        assert not pool.verify(result)[0]
        assert "none of its tokens" in pool.verify(result, version="mistyped")[0].reason
        assert pool.verify(result, version="new")[0].checked_tokens == 60 - first
        assert pools[None].verify(result, version=None)[0].checked_tokens == first


@pytest.mark.parametrize("seed", range(4))
def test_random_updates_sleeps_and_kills_never_mix_versions_unsaid(seed, versions):
    rng = np.random.default_rng(seed)
    options = [
        {"data_parallel_size": 2},
        {"pipeline_parallel_size": 2, "speculative_config": {"prompt_lookup_min": 1}},
        {"data_parallel_size": 2, "kv_cache_tokens": 256, "max_num_batched_tokens": 20},
        {"tensor_parallel_size": 2, "max_steps_in_flight": 3},
    ][seed]
    pools = {None: versions("llama", 0)[2]}
    calls = []
    with (
        ThreadedPool(versions("llama", 0)[1], **options) as pool,
        ThreadPoolExecutor(12) as threads,
    ):
        pool.before_step = lambda _: time.sleep(0.002)
        for step in range(10):
            params = LONG.model_copy(update={"seed": step, "n": 2, "max_tokens": 30})
            calls.append(threads.submit(pool.generate, PROMPTS[step % 3], params))
            time.sleep(rng.random() * 0.03)
            model, _, pools[str(step)] = versions("llama", int(rng.integers(3)))
            if rng.random() < 0.3 and (living := pool.living):
                living[0].is_dead = True
            if is_asleep := rng.random() < 0.3:
                pool.sleep(int(rng.integers(1, 3)))
            mode = "continue" if is_asleep or rng.random() < 0.7 else "finish"
            pool.update_weights(model, version=str(step), in_flight=mode)
            pool.wake_up()
    results = [call.result()[0] for call in calls]
    assert any(len(result.outputs[0].weight_versions) > 1 for result in results)
    for result in results:
        assert [len(output.token_ids) for output in result.outputs] == [30, 30]
        assert_each_stretch_is_its_versions(result, pools)


def test_a_replica_that_starts_during_updates_gets_the_last(pool, versions):
    loaded, updated = threading.Event(), threading.Event()
    pool.after_loading = lambda: loaded.set() or updated.wait(60)
    pool.living[0].is_dead = True
    pool.reset_prefix_cache()
    assert loaded.wait(60)
    for seed in (2, 1):
        pool.update_weights(versions("llama", seed)[0])
    updated.set()
    assert answers(pool) == answers(versions("llama", 1)[2])


def test_a_request_that_names_a_fingerprint_never_gets_other_weights(pool, versions):
    pool.update_weights(versions("llama", 1)[0])
    fingerprint = pool.generate(PROMPTS[0], PARAMS)[0].system_fingerprint
    pinned = PARAMS.model_copy(update={"device_kind": fingerprint})
    assert answers(pool, pinned) == answers(versions("llama", 1)[2])
    pool.pause()
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(pool.generate, PROMPTS[0], pinned)
        wait_until(lambda: pool.status().waiting)
        pool.update_weights(versions("llama", 2)[0])
        assert waiting.result(60)[0].error.code == "no_weights"
    with pytest.raises(InvalidParameterError, match="serves other weights than it names"):
        pool.generate(PROMPTS[0], pinned)


@pytest.mark.parametrize("level", [1, 2])
def test_requests_wait_out_a_sleep_and_no_replica_starts_in_it(level, pool, versions):
    with ThreadPoolExecutor() as threads:
        running = begin_slowly(pool, threads)
        pool.sleep(level)
        assert pool.living[0].local.runners[0]._backend.weights.nbytes == 0
        late = threads.submit(pool.generate, PROMPTS, PARAMS)
        pool.scale(2)
        pool.wake_up(["weights"])
        wait_until(lambda: pool.status().waiting == 9)
        assert (pool.status().asleep, len(pool.lives)) == (True, 1)
        assert pool.metric("sleep_level") == level
        pool.wake_up(["kv_cache"])
    fresh = versions("llama", 0)[2]
    assert (bits(running.result()), bits(late.result())) == (answers(fresh, LONG), answers(fresh))
    wait_until(lambda: len(pool.living) == 2)
    with pytest.raises(InvalidParameterError, match="level"):
        pool.sleep(3)
    with pytest.raises(InvalidParameterError, match="tags"):
        pool.wake_up("weights")


def test_the_spool_reuses_its_space_and_answers_only_those_who_know_its_secret(pool, versions):
    tensors = {key: x.clone() for key, x in versions("llama", 1)[0].model.state_dict().items()}
    spool = pool._client._updater._spool
    sizes = []
    for _ in range(12):
        for tensor in tensors.values():
            tensor *= 1.02
        pool.update_weights(tensors)
        wait_until(spool._dropped.empty)
        sizes.append(spool._end)
    assert sizes[-1] < 2.5 * sizes[0]
    assert pool.metric("weight_info", version=pool.status().weight_version) == 1
    assert pool.metric("weight_info") == 1

    weights = pool._client._engine.served.weights.spooled
    assert SpooledSource(weights).read_whole(NORM).nbytes == 216
    digest = weights.tensors[NORM].digest
    for secret, count in [(bytes(32), 2), (spool.address.secret, 217)]:
        with socket.create_connection(spool.address[:2]) as peer, suppress(ConnectionResetError):
            peer.sendall(secret + READ_REQUEST.pack(digest, 0, count))
            assert peer.recv(1) == b""
