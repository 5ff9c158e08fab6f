"""Nothing is left behind, and nobody is left waiting."""

import gc
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap

import httpx
import psutil
import pytest
from live_server import free_port
from models import GPT2
from processes import SAMPLEPOOL, actor_pids, alive, reserved, wait_until
from ray._private.ray_logging import stderr_deduplicator

from samplepool import InvalidParameterError, Pool, PoolError, SamplingParams
from samplepool.cluster.runtime.local_head import LocalHead

pytestmark = pytest.mark.usefixtures("pool")

PROMPT = {"prompt_token_ids": [3, 4]}
LONG = SamplingParams(max_tokens=None, ignore_eos=True, n=64)


@pytest.fixture
def nothing_leaks(pool):
    segments = set(os.listdir("/dev/shm"))
    yield
    wait_until(lambda: reserved() == (1, len(actor_pids(pool)) + 1), 20)  # The shared pool's.
    assert set(os.listdir("/dev/shm")) <= segments


@pytest.mark.usefixtures("nothing_leaks")
def test_closing_fails_what_is_unfinished_and_ends_the_actors(tiny_model):
    pool = Pool(tiny_model("llama"), tensor_parallel_size=2)
    pids, stream = actor_pids(pool), pool.stream(PROMPT, LONG)
    next(stream)
    pool.close()
    pool.close()
    assert list(stream)[-1].error.code == "pool_closed"
    wait_until(lambda: not any(map(alive, pids)), 20)
    with pytest.raises(PoolError, match="closed"):
        pool.generate(PROMPT)


@pytest.mark.usefixtures("nothing_leaks")
def test_a_forgotten_pool_lives_as_long_as_its_stream(tiny_model):
    stream = Pool(tiny_model("llama")).stream(PROMPT)
    gc.collect()
    assert list(stream)[-1].error is None


@pytest.mark.usefixtures("nothing_leaks")
def test_a_start_that_fails_halfway_releases_everything(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("llama"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    with pytest.raises(InvalidParameterError, match=r"lacks model\.layers\.2"):
        Pool(folder, tensor_parallel_size=2)
    with pytest.raises(InvalidParameterError, match=r"max_model_len.*kv_cache_tokens"):
        Pool(tiny_model("llama"), kv_cache_tokens=64, max_model_len=200)


@pytest.mark.parametrize(
    "option",
    [
        {"tensor_parallel_size": 7},
        {"pipeline_parallel_size": 3},
        {"min_replicas": 2},
        {"resources_per_shard": {"CPU": 1}},
        {"device": "cuda"},
        {"backend": "vllm"},
        {"dtype": "bfloat16"},
        {"max_model_len": 257},
        {"kv_cache_tokens": 10**13},
        {"tokenizer": "/"},
        {"revision": "main"},
        {"tensor_paralel_size": 2},
    ],
    ids=str,
)
def test_an_option_that_cannot_work_is_refused_by_name(tiny_model, option, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(InvalidParameterError, match=f"^{next(iter(option))}: "):
        Pool(tiny_model("llama"), **option)


@pytest.mark.usefixtures("nothing_leaks")
def test_without_restarts_a_lost_worker_gives_a_clear_error_and_no_hang(tiny_model):
    with Pool(tiny_model("llama"), tensor_parallel_size=2, max_num_seqs=2, max_restarts=0) as pool:
        pids, stream = actor_pids(pool), pool.stream(PROMPT, LONG)
        next(stream)
        os.kill(pids[2], signal.SIGKILL)
        last = list(stream)[-1]
        assert (last.error.code, last.error.retryable) == ("worker_died", True)
        assert {output.finish_reason for output in last.outputs} == {"error"}
        with pytest.raises(PoolError, match="shard 1 died"):
            pool.generate(PROMPT)
        wait_until(lambda: not any(map(alive, pids)), 30)


@pytest.mark.usefixtures("nothing_leaks")
def test_a_shard_that_dies_in_an_idle_pool_is_noticed_and_replaced(tiny_model, caplog, capsys):
    with Pool(tiny_model("llama")) as pool:
        # Ray holds back a notice that repeats an earlier test's.
        stderr_deduplicator.recent.clear()
        os.kill(pool.status().shards[0].pid, signal.SIGKILL)
        down = wait_until(lambda: not (status := pool.status()).ready and status, 20)
        assert "shard 0 died" in down.error
        assert pool.generate(PROMPT)[0].error is None
        assert (pool.status().ready, pool.status().replicas[0].restarts) == (True, 1)
    assert "shard 0 died" in caplog.text
    printed = wait_until(
        lambda: (p := capsys.readouterr()) and "worker died" in p.out + p.err and p
    )
    assert printed.out == ""


@pytest.mark.parametrize(
    ("sent", "moment", "status"),
    [
        (signal.SIGINT, "raylet", 130),
        (signal.SIGINT, "sampling", 130),
        (signal.SIGTERM, "sampling", 143),
        (signal.SIGKILL, "sampling", -9),
    ],
)
def test_an_interrupted_command_leaves_no_process(sent, moment, status):
    flags = ["--tensor-parallel-size=2", "--ignore-eos", "--max-tokens=1000", "--n=200"]
    port = free_port()
    command = [*SAMPLEPOOL, "generate", GPT2, "Hello", *flags, f"--metrics-port={port}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0) as process:
        try:

            def reached():
                children = psutil.Process(process.pid).children(recursive=True)
                titles = [
                    " ".join(child.as_dict(["cmdline"])["cmdline"] or []) for child in children
                ]
                if moment == "sampling":
                    return _has_sampled(port) and children
                return any(moment in title for title in titles) and children

            children = wait_until(lambda: _unless_a_child_exits(reached), 120)
            os.killpg(process.pid, sent)
            assert "Traceback" not in process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == status
    wait_until(lambda: not any(alive(child.pid) for child in children), 30)


def _has_sampled(port):
    try:
        page = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
    except httpx.TransportError:
        return False
    return re.search(r"^samplepool:generation_tokens_total\S* [1-9]", page, re.MULTILINE)


def _unless_a_child_exits(look):
    try:
        return look()
    except psutil.NoSuchProcess:
        return None


def run_script(script, **environment):
    command = [sys.executable, "-c", textwrap.dedent(script)]
    subprocess.run(command, check=True, timeout=300, env={**os.environ, **environment})


def test_pools_in_a_row_leave_the_callers_process_as_it_was(tiny_model):
    run_script(f"""
        import os, psutil, ray, signal
        from samplepool import Pool
        environment, on_sigterm = dict(os.environ), signal.getsignal(signal.SIGTERM)
        for _ in range(2):
            with Pool({str(tiny_model("llama"))!r}) as pool:
                assert pool.generate({PROMPT})[0].error is None
                assert dict(os.environ) == environment, os.environ.items() ^ environment.items()
            assert not ray.is_initialized() and not psutil.Process().children(recursive=True)
            assert signal.getsignal(signal.SIGTERM) == on_sigterm
    """)


def test_on_someone_elses_cluster_cpus_are_reserved_and_the_wait_for_them_is_bounded(tiny_model):
    head = LocalHead()
    try:
        script = f"""
            import pytest, ray
            from samplepool import Pool, PoolError
            model, address = {str(tiny_model("llama"))!r}, {head.address()!r}
            with Pool(model, address=address) as pool:
                assert pool.generate({PROMPT})[0].error is None
            assert not ray.is_initialized()

            ray.init(address)
            cpus = int(ray.cluster_resources()["CPU"])
            with Pool(model, cpus_per_shard=cpus):
                with pytest.raises(PoolError, match="wanted 2 CPUs .* available 0"):
                    Pool(model, tensor_parallel_size=2, placement_timeout=1)
            assert ray.is_initialized()
            groups = ray.util.placement_group_table().values()
            assert {{group["state"] for group in groups}} == {{"REMOVED"}}
        """
        run_script(script, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")  # The head is on loopback only.
    finally:
        head.stop()
