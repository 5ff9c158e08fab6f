"""Keys and tenants, and what the log and OpenTelemetry say of a request's time."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest
from live_server import COMPLETIONS, ENDLESS, KEY, PLUGINS, Client, Server
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from processes import wait_until

from samplepool import Pool

KEYS = """
- {key: secret-of-ann, tenant: ann}
- {key: secret-of-bob, tenant: bob, max_concurrent_requests: 2}
- {key: secret-of-eve, tenant: eve, admin: true}
"""
STORY = {"prompt": "The old mill stood by the river. " * 4, "max_tokens": 2, "seed": 1}


class Receiver(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        scopes = (scope for resource in request.resource_spans for scope in resource.scope_spans)
        self.spans += [span for scope in scopes for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    (folder / "keys.yaml").write_text(KEYS)
    receiver = Receiver()
    collector = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(receiver, collector)
    flags = [f"--otlp-traces-endpoint=127.0.0.1:{collector.add_insecure_port('127.0.0.1:0')}"]
    flags += [f"--api-keys-file={folder / 'keys.yaml'}", "--enable-admin-routes", *PLUGINS]
    flags += ["--api-server-count=2", "--name=tenants", "--kv-cache-tokens=65536"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "100")
        server = Server(model, folder, *flags)
    collector.start()
    with server:
        server.spans = receiver.spans
        server.keys_file = folder / "keys.yaml"
        yield server.ready()
        page = server.http.get("/metrics").text
    collector.stop(0)
    assert "Traceback" not in server.log
    assert not re.search(f"secret-of|{KEY}", server.log + page + str(receiver.spans))


def client_of(server, name):
    """Each request has a new connection, which any front end may get."""
    client = Client(server.port)
    client.http.headers.update({"Authorization": f"Bearer secret-of-{name}", "Connection": "close"})
    return client


def test_a_tenant_gets_no_cache_hit_from_another_and_has_its_own_usage(server):
    def ask(name, **fields):
        answer = client_of(server, name).answer(COMPLETIONS, STORY | fields)
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"], answer["choices"]

    cached, choices = zip(*map(ask, ["ann", "bob", "ann", "eve"]), strict=True)
    assert cached == (0, 0, 128, 0)
    assert list(choices) == [server.answer(COMPLETIONS, STORY)["choices"]] * 4
    assert ask("bob", cache_salt="ann", user="ann")[0] == 0
    names = "requests", "prompt_tokens", "cached_tokens", "generation_tokens"
    usage = [server.metric(f"tenant_{name}_total", tenant="ann") for name in names]
    assert usage == [2, 2 * 132, 128, 4]
    wait_until(lambda: server.log.count("tenant 'ann'") == 2)


def test_only_an_admin_key_opens_the_admin_routes_or_jumps_the_queue(server):
    ann, eve = (client_of(server, name) for name in ("ann", "eve"))
    assert [one.post("/resume", {}).status_code for one in (ann, eve, server)] == [403, 200, 200]
    assert ann.status("/is_paused") == 403
    urgent = STORY | {"priority": -1}
    assert [one.post(COMPLETIONS, urgent).status_code for one in (ann, eve)] == [400, 200]
    assert client_of(server, "nobody").post(COMPLETIONS, STORY).status_code == 401


def test_a_tenants_limit_holds_over_all_front_ends(server):
    bob = client_of(server, "bob")
    server.answer("/pause?mode=keep", {})
    with ThreadPoolExecutor() as threads:
        try:
            held = [threads.submit(bob.post, COMPLETIONS, STORY) for _ in range(2)]
            wait_until(lambda: server.metric("num_requests_waiting") == 2)
            for number in range(8):
                refusal = bob.post(COMPLETIONS, STORY | {"stream": number % 2 == 0})
                assert (refusal.status_code, refusal.json()["error"]["code"]) == (
                    429,
                    "rate_limit_exceeded",
                )
            held.append(threads.submit(client_of(server, "ann").post, COMPLETIONS, STORY))
            wait_until(lambda: server.metric("num_requests_waiting") == 3)
        finally:
            server.answer("/resume", {})
        assert [answer.result().status_code for answer in held] == [200] * 3
    assert server.metric("request_refusals_total", reason="tenant_limit") == 8


def test_the_log_and_the_spans_account_for_a_slow_request(server):
    """It waits out a pause, and then loses its replica."""
    trace_id, parent = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
    headers = {"X-Request-Id": "slow", "traceparent": f"00-{trace_id}-{parent}-01"}
    body = ENDLESS | {"max_tokens": 100}
    server.answer("/pause?mode=keep", {})
    drawn = server.metric("generation_tokens_total")
    with ThreadPoolExecutor() as threads, Pool.connect("tenants") as pool:
        asked = threads.submit(client_of(server, "ann").post, COMPLETIONS, body, **headers)
        wait_until(lambda: server.metric("num_requests_waiting"))
        time.sleep(1)
        server.answer("/resume", {})
        wait_until(lambda: server.metric("generation_tokens_total") > drawn)
        psutil.Process(pool.status().shards[0].pid).kill()
        seconds = asked.result().elapsed.total_seconds()

    phases = r"queue (\d+) ms, prefill (\d+) ms, decode (\d+) ms"
    line = rf"id='slow' (\d+) ms, 1 \+ 100 tokens, 0 cached, {phases}, "
    line += "replica 0, 1 migrations, tenant 'ann'"
    total, *logged = (
        int(ms) / 1000 for ms in wait_until(lambda: re.search(line, server.log)).groups()
    )
    assert logged[0] >= 1
    assert sum(logged) <= total + 0.002 <= seconds + 0.5
    assert sum(logged) > 0.9 * total

    def spans():
        found = {span.name: span for span in server.spans if span.trace_id.hex() == trace_id}
        return len(found) == 4 and found

    whole, *parts = map(wait_until(spans).get, ["llm_request", "queue", "prefill", "decode"])
    assert whole.parent_span_id.hex() == parent
    assert {part.parent_span_id for part in parts} == {whole.span_id}
    starts = [whole.start_time_unix_nano, *(part.end_time_unix_nano for part in parts)]
    assert [part.start_time_unix_nano for part in parts] == starts[:3]
    lengths = [(part.end_time_unix_nano - part.start_time_unix_nano) / 1e9 for part in parts]
    assert lengths == pytest.approx(logged, abs=0.001)
    attributes = {
        one.key: getattr(one.value, one.value.WhichOneof("value")) for one in whole.attributes
    }
    assert attributes["gen_ai.latency.time_in_queue"] == pytest.approx(logged[0], abs=0.001)
    wanted = {"samplepool.replica": 0, "samplepool.migrations": 1, "samplepool.tenant": "ann"}
    assert wanted.items() <= attributes.items()


def test_keys_change_while_it_serves(server):
    server.keys_file.write_text("- {key: secret-of-dan, tenant: ann}")
    time.sleep(1.1)
    for _ in range(6):
        statuses = [client_of(server, name).status("/v1/models") for name in ("ann", "dan")]
        assert statuses == [401, 200]
