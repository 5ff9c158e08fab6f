import openai
import psutil
import pytest
import ray
from live_server import (
    COMPLETIONS,
    ENDLESS,
    KEY,
    NAME,
    PLUGIN_FILE,
    Client,
    events,
    free_port,
    join,
    timeless,
)
from processes import reserved, wait_until
from ray import serve

from samplepool import InvalidParameterError, Pool
from samplepool.ray_serve import build_app
from samplepool.testing import LocalCluster

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's word on /v1/completions.


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({}, "model: is required"),
        ({"model": "m", "served_model": "n"}, "did you mean served_model_name"),
        ({"model": "m", "top_p": 2}, "top_p: "),
        ({"model": "m", "tensor-parallel-size": 0}, "tensor_parallel_size: "),
        ({"model": "m", "lifetime": "detached"}, "lifetime: follows the application"),
        ({"model": "m", "allowed_weights_dir": "/"}, "needs enable_admin_routes"),
        ({"model": "m", "lora_modules": {"m": "folder"}}, "name of the served model"),
    ],
)
def test_a_mistake_in_the_arguments_is_named_before_anything_starts(args, cause):
    with pytest.raises(InvalidParameterError, match=cause):
        build_app(args)


def test_the_app_runs_on_ray_serve_and_answers_as_the_command_does(model, tiny):
    # `serve run` passes every value as text.
    args = {"model": str(model), "served_model_name": NAME, "api_key": KEY, "top_p": "0.95"}
    args |= {"api_server_count": "2"}
    args |= {"seed": "5", "name": "api", "kv_cache_tokens": 65536}
    args |= {"enable_admin_routes": "true", "allowed_weights_dir": str(model)}
    args["register_logits_processors"] = {"slow": f"{PLUGIN_FILE}:slow"}
    client = Client(free_port())
    with LocalCluster(nodes=1):
        try:
            serve.start(http_options={"host": "127.0.0.1", "port": client.port})
            serve.run(build_app(args))
            check_answers(client, tiny)
            check_front_ends(client)
            client.answer("/pause?mode=keep", {})
            update = {"model_path": str(model), "weight_version": "again"}
            client.answer("/update_weights_from_disk", update)
            with Pool.connect("api") as pool:
                status = pool.status()
                assert (status.ready, status.paused, status.weight_version) == (True, True, "again")
            serve.delete("default")
            wait_until(lambda: reserved()[0] == 0)
        finally:
            serve.shutdown()


def check_answers(client, tiny):
    assert [client.status(path) for path in ("/health", "/ready")] == [200, 200]
    body, named = {"prompt": "a", "n": 2, "logprobs": 1}, {"X-Request-Id": "same"}
    expected = timeless(tiny.answer(COMPLETIONS, body, **named))
    response = client.post(COMPLETIONS, body, **named)
    assert (timeless(response.json()), response.headers["x-request-id"]) == (expected, "same")
    streamed = events(client.post(COMPLETIONS, body | {"stream": True}, **named).text)
    assert join(streamed)["choices"] == expected["choices"]

    theirs = openai.OpenAI(base_url=f"{client.url}/v1", api_key=KEY)
    assert [entry.id for entry in theirs.models.list()] == [NAME]
    with pytest.raises(openai.AuthenticationError):
        theirs.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.BadRequestError, match="top_p"):
        theirs.completions.create(model=NAME, prompt="a", top_p=2)

    # By default Serve would let five requests in at a time.
    connections = [client.send(ENDLESS | {"n": 4, "stream": x}) for x in [False, True] * 6]
    wait_until(lambda: client.metric("num_requests_running") == 48)
    for connection in connections:
        connection.close()
    client.wait_until_idle()
    assert client.metric("request_success_total", finished_reason="abort") == 48
    assert client.metric("healthy_replicas", model_name=NAME) == 1


def check_front_ends(client):
    """They share one pool, which outlives the loss of them all."""
    assert {client.metric("request_success_total", finished_reason="abort") for _ in range(10)} == {
        48
    }
    assert client.metric("connected_front_ends") == 2
    actors = ray._private.state.actors().values()
    pids = [one["Pid"] for one in actors if one["ActorClassName"].startswith("ServeReplica")]
    assert len(pids) == 2
    for pid in pids:
        psutil.Process(pid).kill()
    wait_until(
        lambda: client.status("/ready") == 200 and client.metric("connected_front_ends") == 2
    )
    assert client.metric("request_success_total", finished_reason="abort") == 48
