"""The real server over a pool without a model, so that a test decides what is slow."""

import asyncio
import contextlib
import gc
import json
import select
import socket
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from admitting_pool import AdmittingPool, serving
from live_server import COMPLETIONS, KEY, read_response
from processes import wait_until

from samplepool.cluster import limits
from samplepool.cluster.errors import AdmissionCancelledError
from samplepool.cluster.server import completions
from samplepool.cluster.server.errors import ApiError
from samplepool.cluster.server.isolation import protocol
from samplepool.cluster.server.result_queue import DeliveryBatcher, ResultQueue
from samplepool.testing import make_tiny_model

MIB = 1 << 20
LONG_CHAT = {"prompt": "a", "user": "a" * 200_000}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def pool(folder):
    return AdmittingPool(folder)


@pytest.fixture
def server(pool):
    with serving(pool) as client:
        client.http.timeout = 10
        yield client
        wait_until(lambda: not client.service.in_flight, 10)
        assert client.service.uploads.held_bytes == 0
        assert client.service.answer_budget.reserved == 0


@pytest.fixture
def connections(server):
    with contextlib.ExitStack() as stack:
        yield stack


class SlowAdmission:
    """The prompt "slow" takes until its client leaves or `release` is set. No grammar is tried."""

    def __init__(self, pool):
        self.release = threading.Event()
        self.started = []
        self.cancelled = []
        self._admit = pool.admit
        pool.admit = self

    def __call__(self, prompt, params, request_id, arrived=None, cancelled=None):
        self.started.append(prompt)
        while prompt == "slow" and not self.release.wait(0.02):
            if cancelled and cancelled.is_set():
                self.cancelled.append(prompt)
                raise AdmissionCancelledError
        return self._admit(prompt, params._replace(structured_outputs=None), request_id, arrived)


@pytest.fixture
def admission(pool, server):
    slow = SlowAdmission(pool)
    yield slow
    slow.release.set()


def stalled_upload(server, sent):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=10)
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {KEY}\r\n"
    connection.sendall(f"{head}Content-Length: {16 * MIB}\r\n\r\n".encode() + b" " * sent)
    return connection


def regex(pattern):
    return {"structured_outputs": {"regex": pattern}}


def test_uploads_share_a_cap_and_stalled_ones_give_way(server, connections):
    uploads = server.service.uploads
    stalled = [connections.enter_context(stalled_upload(server, 15 * MIB)) for _ in range(12)]
    wait_until(lambda: server.service.in_flight <= limits.MAX_UPLOADED_BYTES // (15 * MIB), 10)
    assert 0 < uploads.held_bytes <= limits.MAX_UPLOADED_BYTES
    answered, _, _ = select.select(stalled, [], [], 10)
    assert {json.loads(read_response(one))["error"]["code"] for one in answered} == {"queue_full"}
    for body in ({"prompt": "a"}, LONG_CHAT, {"prompt": "a", "user": "a" * 14 * MIB}):
        assert server.post(COMPLETIONS, body).status_code == 200


def test_a_body_that_is_only_promised_takes_no_room(server, connections):
    for _ in range(50):
        connections.enter_context(stalled_upload(server, 10))
    wait_until(lambda: server.service.in_flight == 50, 10)
    assert server.service.uploads.held_bytes == 0


def test_huge_bodies_that_wait_for_a_thread_count_and_leave_room(server, admission, connections):
    huge = {"prompt": "slow", "user": "a" * 15 * MIB}
    for waiting in range(1, 7):
        connections.enter_context(server.send(huge))
        wait_until(lambda waiting=waiting: server.service.uploads.held_bytes > waiting * 15 * MIB)
    refused = server.post(COMPLETIONS, huge)
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert server.post(COMPLETIONS, LONG_CHAT).status_code == 200


def test_a_refused_body_is_freed_without_a_collection(server):
    body = json.dumps({"prompt": "a", "user": "a" * 4 * MIB, "top_p": 2})
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(5):
            assert server.http.post(COMPLETIONS, content=iter([body.encode()])).status_code == 400
        wait_until(lambda: tracemalloc.get_traced_memory()[0] < 4 * MIB, 3)
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.parametrize("prompt", ["a", "a" * 100], ids=["small bodies", "large bodies"])
def test_huge_lists_delay_no_other_request_and_end_with_their_clients(server, admission, prompt):
    with contextlib.ExitStack() as connections:
        for _ in range(8):
            connections.enter_context(server.send({"prompt": ["slow"] + [prompt] * 4000}))
        wait_until(lambda: server.service.in_flight == 8 and admission.started, 10)
        for body in ({"prompt": ["a"] * 16}, LONG_CHAT):
            assert server.post(COMPLETIONS, body).status_code == 200
    wait_until(lambda: not server.service.in_flight, 10)
    admission.release.set()
    assert (
        server.post(COMPLETIONS, {"prompt": ["b"] * 300}).status_code == 200
    )  # It is behind them.
    assert len(admission.started) <= 8 + 17 + 300


@pytest.mark.parametrize(("crowd", "known"), [(40, False), (300, True)])
def test_slow_grammars_delay_no_quick_one_and_end_with_their_clients(
    server, admission, crowd, known
):
    quick = {"prompt": "a", **regex("quick")}
    if known:
        assert server.post(COMPLETIONS, quick).status_code == 200
    with contextlib.ExitStack() as connections:
        for number in range(crowd):
            connections.enter_context(server.send({"prompt": "slow", **regex(f"a{number}")}))
        wait_until(lambda: server.service.in_flight == crowd, 10)
        wait_until(lambda: admission.started.count("slow") >= 32, 10)
        assert server.post(COMPLETIONS, quick).status_code == 200
        assert server.post(COMPLETIONS, {"prompt": "a"}).status_code == 200
    wait_until(lambda: not server.service.in_flight, 10)
    wait_until(lambda: len(admission.cancelled) == admission.started.count("slow"), 10)


def test_large_answers_take_turns_and_small_ones_pass_them(pool, server, connections):
    large = {"prompt": "a", "n": 10, "max_tokens": 2000, "logprobs": 256}  # 5 million values.
    pool.holds = True
    sent = []
    for count in (1, 2, 3):
        sent.append(connections.enter_context(server.send(large | {"seed": count})))
        wait_until(lambda count=count: server.service.in_flight == count, 10)
        connections.enter_context(server.send({"prompt": "b", "seed": 0})).close()
        wait_until(lambda count=count: server.service.in_flight == count and pool.running, 10)
    connections.enter_context(server.send({"prompt": "b", "seed": 9}))
    wait_until(lambda: [request.seed for request in pool.running] == [1, 9], 10)
    sent[1].close()
    wait_until(lambda: server.service.in_flight == 3, 10)
    pool.finish(pool.running[0])
    assert len(json.loads(read_response(sent[0]))["choices"]) == 10
    wait_until(lambda: [request.seed for request in pool.running] == [9, 3], 10)


def test_a_client_that_stops_reading_a_large_answer_loses_its_room(server, connections):
    body = {"prompt": "\x01" * 2000, "n": 1024, "echo": True}  # Each is 6 bytes of JSON.
    whole = server.answer(COMPLETIONS, body)
    assert [choice["text"] for choice in whole["choices"]] == [body["prompt"]] * 1024
    wait_until(lambda: not server.service.in_flight, 10)
    with mock.patch.object(completions, "TRANSFER_SECONDS", 0.2):
        connection = connections.enter_context(server.send(body, receive_buffer=1024))
        assert connection.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: not server.service.answer_budget.reserved, 10)


def test_a_stream_that_outruns_its_encoder_is_ended(pool):
    state = pool.admit("a", None, None)
    state.streaming = True
    pool.holds = True

    async def produce(queue, tokens):
        state.choices[0].token_ids += [1] * tokens
        state.listener(state.take_output(state.choices))
        return await queue.take()

    async def main():
        queue = ResultQueue(pool, [state], values_per_token=257)
        with queue.running(DeliveryBatcher()):
            for _ in range(3):
                assert await produce(queue, limits.MAX_UNSENT_VALUES // 300)
            with pytest.raises(ApiError, match="faster than it could be sent"):
                await produce(queue, limits.MAX_UNSENT_VALUES // 257)
            assert not pool.running

    asyncio.run(main())


def test_huge_bodies_share_one_pace_and_arrive_whole(server, monkeypatch):
    monkeypatch.setattr(protocol, "UPLOAD_BYTES_A_SECOND", 16 * MIB)
    body = {"prompt": "", "user": "a" * 6 * MIB}
    started = time.monotonic()
    with ThreadPoolExecutor(3) as threads:
        answers = list(threads.map(lambda _: server.http.post(COMPLETIONS, json=body), range(3)))
    assert [answer.json()["error"]["message"] for answer in answers] == ["prompt: is empty"] * 3
    # Each one's first MiB and last piece are not paced.
    assert time.monotonic() - started > 3 * 4 / 16


def test_endless_headers_are_cut_off_and_many_requests_on_one_connection_are_not(server):
    def send_endless_header(connection):
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: test\r\nX: ")
        for _ in range(64):
            connection.sendall(b"a" * MIB)

    connection = socket.create_connection(("127.0.0.1", server.port), timeout=10)
    with connection, pytest.raises(ConnectionError):
        send_endless_header(connection)
    for _ in range(30):
        assert server.http.get("/health", headers={"X": "a" * 60_000}).status_code == 200
