"""`serve --api-server-count` and `serve --attach`."""

import signal
import subprocess
from collections import Counter

import httpx
import psutil
import pytest
from live_server import (
    COMPLETIONS,
    ENDLESS,
    NAME,
    PLUGINS,
    Server,
    events,
    join,
    read_response,
    timeless,
)
from processes import SAMPLEPOOL, alive, wait_until

BODY = {"prompt": "a", "n": 2, "logprobs": 1, "seed": 3, "top_p": 0.95}
STREAM = ENDLESS | {"max_tokens": 150, "seed": 1, "stream": True}


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    flags = ["--api-server-count=2", "--name=fronted", "--max-queued-requests=4"]
    flags += ["--enable-admin-routes", "--kv-cache-tokens=65536", *PLUGINS]
    with Server(model, tmp_path_factory.mktemp("server"), *flags) as server:
        yield server.ready()
    assert "Traceback" not in server.log


def sockets(server, status):
    return [
        (child.pid, one)
        for child in psutil.Process(server.process.pid).children()
        if alive(child.pid)
        for one in child.net_connections("tcp")
        if one.laddr.port == server.port and one.status == status
    ]


def front_ends(server):
    return {pid for pid, _ in sockets(server, psutil.CONN_LISTEN)}


def owners(server, connections):
    """The front end that each connection has come to."""

    def accepted():
        by_port = {one.raddr.port: pid for pid, one in sockets(server, psutil.CONN_ESTABLISHED)}
        found = [by_port.get(connection.getsockname()[1]) for connection in connections]
        return all(found) and found

    return wait_until(accepted)


def afresh(server, method, path, body=None):
    """Over a new connection, which any front end may get."""
    return httpx.request(
        method, server.url + path, json=body, headers=server.headers, trust_env=False
    )


def test_every_front_end_answers_as_one_process_does_and_they_count_together(server, tiny):
    expected = timeless(tiny.answer(COMPLETIONS, BODY))
    before = server.metric("generation_tokens_total")
    for _ in range(16):
        assert timeless(afresh(server, "POST", COMPLETIONS, BODY).json()) == expected
    total = before + 16 * expected["usage"]["completion_tokens"]
    wait_until(lambda: server.metric("generation_tokens_total") == total)
    for _ in range(8):
        lines = afresh(server, "GET", "/metrics").text.splitlines()
        [line] = [line for line in lines if line.startswith("samplepool:generation_tokens_total")]
        assert float(line.split()[-1]) == total
    assert (len(front_ends(server)), server.metric("connected_front_ends")) == (2, 2)


def test_the_queues_limit_is_the_whole_pools_and_a_refused_stream_gets_its_status(server):
    server.answer("/pause?mode=keep", {})
    try:
        held = server.send(STREAM | {"n": 4, "max_tokens": 2})
        wait_until(lambda: server.metric("num_requests_waiting") == 4)
        statuses = {afresh(server, "POST", COMPLETIONS, STREAM).status_code for _ in range(12)}
        assert statuses == {429}
    finally:
        server.answer("/resume", {})
    with held:
        assert len(join(events(read_response(held)))["choices"]) == 4


def test_a_weight_transfer_has_one_state_whichever_front_end_is_asked(server):
    answers = [afresh(server, "POST", "/start_weight_update", {}) for _ in range(4)]
    assert {(x.status_code, x.json()["error"]["code"]) for x in answers} == {(409, "out_of_order")}


def test_a_dead_front_end_costs_only_its_own_connections_and_is_replaced(server):
    expected = server.answer(COMPLETIONS, STREAM | {"stream": False})["choices"]
    connections = []
    while len(set(pids := owners(server, connections) if connections else [])) < 2:
        connections.append(server.send(STREAM))
    wait_until(lambda: server.metric("num_requests_running") == len(connections))
    before = front_ends(server)
    psutil.Process(pids[0]).kill()
    server.http.close()
    server.http = httpx.Client(base_url=server.url, headers=server.headers, trust_env=False)
    for connection, pid in zip(connections, pids, strict=True):
        with connection:
            if pid != pids[0]:
                assert join(events(read_response(connection)))["choices"] == expected
    while len(front_ends(server)) < 2:  # It listens only once it can serve.
        assert afresh(server, "POST", COMPLETIONS, BODY).status_code == 200
    assert len(front_ends(server) - before) == 1
    server.wait_until_idle()
    assert server.metric("request_success_total", finished_reason="abort") == Counter(pids)[pids[0]]
    assert (server.metric("request_failures_total"), server.metric("lost_front_ends_total")) == (
        0,
        1,
    )


def test_an_attached_front_end_serves_the_same_pool_and_leaves_it_running(server, tmp_path):
    with Server("--attach=fronted", tmp_path) as attached:
        attached.ready()
        expected = timeless(server.answer(COMPLETIONS, BODY))
        assert timeless(attached.answer(COMPLETIONS, BODY | {"model": NAME})) == expected
        assert attached.metric("connected_front_ends") == 3
    assert attached.process.returncode == 0
    assert server.status("/ready") == 200


def test_sigterm_drains_every_front_end_and_leaves_no_process(server):
    connections = [server.send(STREAM) for _ in range(4)]
    wait_until(lambda: server.metric("num_requests_running") == 4)
    pids = [child.pid for child in psutil.Process(server.process.pid).children(recursive=True)]
    server.process.send_signal(signal.SIGTERM)
    for connection in connections:
        with connection:
            assert (
                join(events(read_response(connection)))["choices"][0]["finish_reason"] == "length"
            )
    assert server.process.wait(40) == 0
    wait_until(lambda: not any(map(alive, pids)))


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ([], "model: give either MODEL or --attach NAME"),
        (["m", "--attach=a"], "model: give either MODEL or --attach NAME"),
        (["--attach=a", "--max-num-seqs=2"], "max_num_seqs: is the running pool's"),
        (["m", "--api-server-count=0"], "api_server_count: "),
    ],
)
def test_a_mistake_is_named_before_anything_starts(arguments, problem):
    ran = subprocess.run([*SAMPLEPOOL, "serve", *arguments], capture_output=True, text=True)
    assert (ran.returncode, problem in ran.stderr) == (2, True), ran.stderr
