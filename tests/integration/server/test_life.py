"""Loading, overload, lost workers and stopping."""

import json
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from live_server import COMPLETIONS, ENDLESS, PLUGINS, Server, events, join, read_response
from processes import SAMPLEPOOL, alive, wait_until

# Its answer, of some 10 MB, is more than the system's buffers take.
LARGE = {"prompt": "a" * 100, "max_tokens": 0, "prompt_logprobs": 256, "n": 6}


def held(until):
    hold = {"name": "hold", "args": {"until": str(until)}}
    return {"prompt": "a", "seed": 1, "ignore_eos": True, "logits_processors": [hold]}


def descendants(server):
    return psutil.Process(server.process.pid).children(recursive=True)


def kill_shard(server):
    [shard] = [child for child in descendants(server) if "Shard" in " ".join(child.cmdline()[:1])]
    shard.kill()


def test_a_server_loads_refuses_overload_and_drains(model, tmp_path):
    flags = "--max-num-seqs=2", "--max-queued-requests=4", *PLUGINS
    with Server(model, tmp_path, *flags) as server, ThreadPoolExecutor(2) as threads:
        assert wait_until(lambda: server.status("/health")) == 200
        assert server.status("/ready") == 503
        early = server.post(COMPLETIONS, {"prompt": "a"})
        assert (early.status_code, early.json()["error"]["code"]) == (503, "loading")
        listening = psutil.Process(server.ready().process.pid).net_connections()
        assert {x.laddr.ip for x in listening if x.laddr.port == server.port} == {"127.0.0.1"}

        with server.send(ENDLESS | {"n": 12}):
            wait_until(lambda: server.metric("num_requests_running"))
            for stream in (False, True):
                refused = server.post(COMPLETIONS, {"prompt": "a", "stream": stream})
                assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        server.wait_until_idle()
        assert server.metric("request_refusals_total", reason="queue_full") == 2

        expected = server.answer(COMPLETIONS, held(tmp_path))["choices"]
        large = server.send(LARGE, receive_buffer=1024)
        assert large.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 200"
        body, before = held(tmp_path / "go"), server.metric("request_queue_time_seconds_count")
        whole = threads.submit(server.answer, COMPLETIONS, body)
        wait_until(lambda: server.metric("request_queue_time_seconds_count") > before)
        with server.http.stream("POST", COMPLETIONS, json=body | {"stream": True}) as stream:
            children = descendants(server)
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: server.status("/ready") == 503)
            late = server.post(COMPLETIONS, {"prompt": "a"})
            assert (late.status_code, late.json()["error"]["code"]) == (503, "draining")
            assert server.status("/health") == 200
            assert server.metric("request_refusals_total", reason="draining") == 1
            (tmp_path / "go").touch()
            assert join(events(stream.read().decode()))["choices"] == expected
        assert whole.result()["choices"] == expected
        assert server.status("/health") == 200
        with large:
            assert len(json.loads(read_response(large))["choices"]) == LARGE["n"]
        assert server.process.wait(20) == 0
    assert "Draining 3 requests" in server.log
    assert "This CPU is fastest with" in server.log
    assert "Traceback" not in server.log
    wait_until(lambda: not any(alive(child.pid) for child in children), 10)


def test_a_stream_survives_its_shard_and_a_server_that_cannot_rebuild_one_exits(model, tmp_path):
    model = shutil.copytree(model, tmp_path / "model")
    with Server(model, tmp_path, "--max-restarts=1", *PLUGINS) as server:
        expected = server.ready().answer(COMPLETIONS, held(tmp_path))["choices"]
        body = held(tmp_path / "go") | {"stream": True}
        with server.http.stream("POST", COMPLETIONS, json=body) as stream:
            wait_until(lambda: server.metric("num_requests_running"))
            kill_shard(server)
            wait_until(lambda: server.status("/ready") == 503)
            assert server.status("/health") == 200
            (tmp_path / "go").touch()
            assert join(events(stream.read().decode()))["choices"] == expected

        (model / "model.safetensors").unlink()
        kill_shard(server)
        assert server.process.wait(40) == 1
    assert "error: no replica can be restarted" in server.log


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--port={port}", "port: cannot listen on 127.0.0.1:{port}: Address already in use"),
        ("--api-key=", "api_key: should be text, and not empty"),
        ("--drain-timeout=nan", "drain_timeout: "),
    ],
)
def test_a_mistake_in_the_command_is_one_line(model, flag, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        command = [*SAMPLEPOOL, "serve", model, flag.format(port=port)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert done.stderr.startswith(f"error: {cause.format(port=port)}")
