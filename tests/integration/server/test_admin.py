"""A trainer changes a live server's weights and adapters."""

import contextlib
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import psutil
import pytest
from live_server import (
    CHAT,
    COMPLETIONS,
    ENDLESS,
    KEY,
    NAME,
    PLUGINS,
    Client,
    Server,
    events,
    free_port,
    join,
)
from processes import SAMPLEPOOL, wait_until
from trainers import retrained, save_like, trained_adapter

from samplepool import InvalidParameterError, Pool

from .sender import Sender

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's word on /v1/completions.

BODY = {"prompt": "a b c " * 12, "seed": 3, "max_tokens": 12, "ignore_eos": True, "top_p": 1}
BODY |= {"logprobs": 2, "return_token_ids": True}
SLOW = BODY | {"max_tokens": 60, "logits_processors": ["slow"]}


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    root = tmp_path_factory.mktemp("allowed")
    new = save_like(retrained(model, seed=1), model, root / "new")
    trained_adapter(model, seed=2).save_pretrained(root / "adapter")
    return SimpleNamespace(root=root, old=model, new=new, adapter=root / "adapter")


@pytest.fixture(scope="module")
def started(saved, tmp_path_factory):
    """It starts on other weights than `tiny`, which is then the fresh pool to compare with."""
    flags = ["--enable-admin-routes", "--max-loras=2", "--name=trained", *PLUGINS]
    flags += [f"--allowed-weights-dir={folder}" for folder in (saved.root, saved.old)]
    flags += ["--kv-cache-tokens=8192", f"--lora-modules=first={saved.adapter}"]
    with Server(saved.new, tmp_path_factory.mktemp("server"), *flags) as server:
        server.ready()
        assert server.http.get("/weight_info").json() == {"weight_version": "default"}
        server.first_answer = server.answer(COMPLETIONS, BODY)
        yield server
        receivers = receivers_of(server)
    assert "Traceback" not in server.log
    assert not any(receiver.is_running() for receiver in receivers)


@pytest.fixture
def server(started, saved):
    started.answer("/wake_up", {})
    from_disk(started, saved.new, "before")
    started.fingerprint = started.answer(COMPLETIONS, BODY)["system_fingerprint"]
    return started


@pytest.fixture(scope="module")
def sender(started):
    with Sender(started.url, KEY) as sender:
        assert sender("join", port=free_port()) is None
        yield sender


@pytest.fixture
def threads():
    with ThreadPoolExecutor(40) as threads:
        yield threads


def receivers_of(server):
    found = []
    for child in psutil.Process(server.process.pid).children():
        with contextlib.suppress(psutil.Error):
            if "receiver_process" in child.cmdline()[-1]:
                found.append(child)
    return found


def from_disk(server, folder, version, **fields):
    body = {"model_path": str(folder), "weight_version": version, **fields}
    assert server.answer("/update_weights_from_disk", body)["success"]


def bits(answer):
    return answer["choices"]


def assert_unchanged(server):
    answer = server.answer(COMPLETIONS, BODY)
    assert bits(answer) == bits(server.first_answer)
    assert answer["weight_version"] == "before"
    assert answer["system_fingerprint"] == server.fingerprint


def assert_like_fresh(server, tiny, version):
    answer = server.answer(COMPLETIONS, BODY)
    assert bits(answer) == bits(tiny.answer(COMPLETIONS, BODY))
    assert answer["choices"] != server.first_answer["choices"]
    assert answer["weight_version"] == version
    assert server.http.get("/weight_info").json() == {"weight_version": version}


def in_flight(server, threads, body):
    """It has drawn some tokens when this returns."""
    before = server.metric("generation_tokens_total")
    response = threads.submit(server.post, COMPLETIONS, body)
    wait_until(lambda: server.metric("generation_tokens_total") > before)
    return response


def test_without_the_flag_there_are_no_admin_routes_and_no_versions(tiny):
    for path in ("/pause", "/update_weights_from_disk", "/v1/load_lora_adapter"):
        assert tiny.post(path, {}).status_code == 404
    text = tiny.post(COMPLETIONS, BODY).text + tiny.post(COMPLETIONS, BODY | {"stream": True}).text
    assert "_version" not in text


def test_admin_routes_need_the_key(server):
    assert server.post("/pause", {}, Authorization="Bearer wrong").status_code == 401
    assert server.http.get("/is_paused").json() == {"is_paused": False}


def test_an_update_is_atomic_and_gives_the_bits_of_a_fresh_pool(server, sender, saved, tiny):
    assert server.http.get("/get_world_size").json() == {"world_size": 1}
    assert sender("start") is None
    assert sender("send", folder=saved.old, part=(5,)) is None
    assert sender("send", folder=saved.old, part=(5, None)) is None
    assert_unchanged(server)
    assert sender("finish", version="step-1") is None
    assert_like_fresh(server, tiny, "step-1")
    renamed = server.answer("/update_weight_version", {"new_version": "é 2"})
    assert renamed == {"success": True, "new_version": "é 2"}
    assert_like_fresh(server, tiny, "é 2")


def test_requests_in_flight_across_pause_update_resume_name_their_weights(
    server, sender, saved, tiny, threads
):
    crossing = in_flight(server, threads, SLOW | {"stream": True})
    assert server.answer("/pause?mode=keep", {}) == {"status": "paused"}
    waiting = threads.submit(server.post, COMPLETIONS, BODY | {"stream": True})
    wait_until(lambda: server.metric("num_requests_waiting") == 1)
    assert sender("update", folder=saved.old, version="after") is None
    assert server.answer("/resume", {}) == {"status": "resumed"}

    fingerprint = server.answer(COMPLETIONS, BODY)["system_fingerprint"]
    assert fingerprint != server.fingerprint
    late = events(waiting.result().text)
    named = {(chunk["weight_version"], chunk["system_fingerprint"]) for chunk in late}
    assert named == {("after", fingerprint)}
    assert join(late)["choices"] == tiny.answer(COMPLETIONS, BODY)["choices"]

    chunks = events(crossing.result().text)
    [old, (switch, new)] = chunks[-1]["choices"][0]["weight_versions"]
    assert (old, new) == ([0, "before"], "after")
    token_ids = []
    for chunk in chunks:
        token_ids += chunk["choices"][0]["token_ids"]
        is_new = len(token_ids) > switch
        assert chunk["weight_version"] == ("after" if is_new else "before")
        assert chunk["system_fingerprint"].endswith("-mixed") == is_new
    rest = BODY | {"max_tokens": 60, "output_token_ids": token_ids[:switch]}
    assert tiny.answer(COMPLETIONS, rest)["choices"][0]["token_ids"] == token_ids


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("nan", "NaN"), ("short", "NaN"), ("shape", "has the shape"), ("name", "is no tensor")],
)
def test_a_bad_tensor_fails_the_whole_update_and_the_group_lives_on(
    server, sender, saved, tiny, fault, cause
):
    assert sender("start") is None
    error = sender("send", folder=saved.old, fault=fault)
    assert error.startswith("400 update_info: ")
    assert cause in error
    assert sender("finish") == error  # TRL finishes whatever has happened.
    assert_unchanged(server)
    assert sender("send", folder=saved.old).startswith("409 no update has been started")
    assert sender("update", folder=saved.old, version="good") is None
    assert_like_fresh(server, tiny, "good")


def test_a_killed_sender_leaves_the_old_weights(server, sender, saved):
    """The last test with this sender."""
    assert sender("start") is None
    sender.tell("send", folder=saved.old, fault="die")
    sender.process.wait()
    wait_until(lambda: server.post("/finish_weight_update", {}).status_code == 424, 30)
    assert_unchanged(server)
    assert not receivers_of(server)


@pytest.mark.long
def test_a_transfer_works_after_a_sender_that_died_sent_too_much_or_was_replaced(
    server, saved, tiny
):
    with Sender(server.url, KEY) as first, Sender(server.url, KEY) as second:
        assert first("join", port=free_port()) is None
        assert first("start") is None
        assert first("send", folder=saved.old, fault="long").startswith("424 receiving")
        assert first("join", port=free_port()) is None
        assert first("start") is None
        first.tell("send", folder=saved.old, fault="freeze")
        frozen = psutil.Process(first.process.pid)
        wait_until(lambda: frozen.status() == psutil.STATUS_STOPPED)
        assert server.post("/finish_weight_update", {}).status_code == 409
        assert second("join", port=free_port()) is None
        frozen.resume()
        assert "begun anew" in first.process.stdout.readline()
        assert second("start") is None
        second.tell("send", folder=saved.old, fault="die")
        second.process.wait()
        assert_unchanged(server)
        assert first("join", port=free_port()) is None
        assert first("update", folder=saved.old, version="at last") is None
    assert_like_fresh(server, tiny, "at last")


@pytest.mark.parametrize(("mode", "ending"), [("", "abort"), ("?mode=wait", "length")])
def test_a_pause_aborts_or_waits(server, threads, mode, ending):
    running = in_flight(server, threads, SLOW | {"max_tokens": 2000 if ending == "abort" else 30})
    server.answer(f"/pause{mode}", {})
    assert running.result().json()["choices"][0]["finish_reason"] == ending
    assert server.http.get("/is_paused").json() == {"is_paused": True}


def test_calls_that_wait_for_a_request_hold_up_no_other(server, threads):
    running = in_flight(server, threads, ENDLESS)
    calls = [threads.submit(server.post, "/pause?mode=wait", {}) for _ in range(33)]
    wait_until(lambda: any(call.done() for call in calls))
    assert server.answer("/reset_prefix_cache", {}) == {"success": True}
    assert server.answer("/tokenize", {"prompt": "a"})["count"]
    server.answer("/pause?mode=abort", {})
    assert running.result().json()["choices"][0]["finish_reason"] == "abort"
    assert sorted(call.result().status_code for call in calls) == [200] * 32 + [429]


def test_a_sleeping_server_takes_an_update_and_wakes_in_parts(server, saved, tiny, threads):
    assert server.answer("/sleep?level=2", {}) == {"status": "sleeping", "level": 2}
    waiting = threads.submit(server.answer, COMPLETIONS, BODY)
    assert server.answer("/wake_up?tags=weights", {}) == {"status": "sleeping", "tags": ["weights"]}
    from_disk(server, saved.old, "dreamt")
    assert server.http.get("/is_sleeping").json() == {"is_sleeping": True}
    assert not waiting.done()
    assert server.answer("/wake_up?tags=kv_cache&tags=scheduling", {})["status"] == "awake"
    assert server.http.get("/is_sleeping").json() == {"is_sleeping": False}
    assert bits(waiting.result()) == bits(tiny.answer(COMPLETIONS, BODY))


def test_a_request_for_weights_that_are_replaced_before_it_starts_is_gone(server, saved, threads):
    server.answer("/pause", {})
    pinned = BODY | {"device_kind": server.fingerprint}
    waiting = threads.submit(server.post, COMPLETIONS, pinned)
    wait_until(lambda: server.metric("num_requests_waiting") == 1)
    from_disk(server, saved.old, "after")
    response = waiting.result()
    assert (response.status_code, response.json()["error"]["code"]) == (410, "no_weights")


def test_an_update_from_disk_lets_requests_finish_and_reads_only_allowed_folders(
    server, saved, tiny, threads
):
    for path in (saved.root.parent, saved.adapter):
        response = server.post("/update_weights_from_disk", {"model_path": str(path)})
        assert (response.status_code, response.json()["success"]) == (400, False)
    running = in_flight(server, threads, SLOW | {"max_tokens": 30})
    from_disk(server, saved.old, "disk")
    assert running.result().json()["weight_version"] == "before"
    assert_like_fresh(server, tiny, "disk")


def test_an_adapter_is_a_model(server, saved):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY)
    load = {"lora_name": "org/é", "lora_path": str(saved.adapter)}
    loaded = server.post("/v1/load_lora_adapter", load)
    assert loaded.text == "Success: LoRA adapter 'org/é' added successfully."
    cards = [(card.id, getattr(card, "parent", None)) for card in client.models.list()]
    assert cards == [(NAME, None), ("first", NAME), ("org/é", NAME)]
    assert client.models.retrieve("org/é").parent == NAME

    answer = server.answer(COMPLETIONS, BODY | {"model": "org/é"})
    assert (answer["model"], answer["weight_version"]) == ("org/é", "before")
    assert answer["choices"] != server.first_answer["choices"]
    by_field = server.answer(COMPLETIONS, BODY | {"model": NAME, "lora": "first"})
    assert (by_field["model"], bits(by_field)) == ("first", bits(answer))
    assert answer["system_fingerprint"] != server.fingerprint
    messages = [{"role": "user", "content": "a"}]
    for chunk in client.chat.completions.create(
        model="org/é", messages=messages, max_tokens=3, stream=True
    ):
        assert (chunk.model, chunk.lora_version) == ("org/é", answer["lora_version"])
    tokens = server.answer("/tokenize", {"model": "org/é", "prompt": "a"})["tokens"]
    assert server.answer("/detokenize", {"model": "org/é", "tokens": tokens})["prompt"]

    for path, body, status, cause in [
        (COMPLETIONS, BODY | {"model": "org/é", "lora": "first"}, 400, "lora: differs"),
        (COMPLETIONS, BODY | {"lora": "none"}, 404, "lora: this server has only 'first'"),
        ("/v1/load_lora_adapter", load, 400, "load_inplace"),
        ("/v1/load_lora_adapter", load | {"lora_name": NAME}, 400, "name of the served model"),
        ("/v1/load_lora_adapter", load | {"lora_name": "third"}, 400, "max_loras"),
        ("/v1/unload_lora_adapter", {"lora_name": "none"}, 404, "lora_name: "),
    ]:
        response = server.post(path, body)
        assert (response.status_code, cause in response.text) == (status, True), response.text
    assert server.post("/v1/load_lora_adapter", load | {"load_inplace": True}).is_success
    assert server.post("/v1/unload_lora_adapter", {"lora_name": "org/é"}).is_success
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="org/é", prompt="a")
    assert_unchanged(server)


@pytest.mark.long
def test_an_adapter_from_a_connected_client_is_a_model_but_never_the_served_one(server, saved):
    expected = server.answer(COMPLETIONS, BODY | {"model": "first"})
    with Pool.connect("trained") as pool:
        pool.load_lora("connected", saved.adapter, version="v7")
        answer = server.answer(COMPLETIONS, BODY | {"model": "connected"})
        assert (answer["lora_version"], bits(answer)) == ("v7", bits(expected))
        pool.unload_lora("connected")
        with pytest.raises(InvalidParameterError, match="is the model's own"):
            pool.load_lora(NAME, saved.adapter)
        assert len(server.http.get("/v1/models").json()["data"]) == 2
        base = server.answer(COMPLETIONS, BODY | {"model": NAME})
        assert bits(base) == bits(server.first_answer)


@pytest.mark.parametrize("logprobs", [2, None])
def test_a_completion_goes_on_from_its_output(tiny, logprobs):
    body = BODY | {"logprobs": logprobs, "echo": True}
    whole = tiny.answer(COMPLETIONS, body)["choices"]
    for count in (0, 5, 12):
        rest = body | {"output_token_ids": whole[0]["token_ids"][:count]}
        assert tiny.answer(COMPLETIONS, rest)["choices"] == whole
        chunks = events(tiny.post(COMPLETIONS, rest | {"stream": True}).text)
        assert join(chunks)["choices"] == whole


def test_a_given_token_that_could_not_be_drawn_has_a_finite_logprob(tiny):
    body = BODY | {"allowed_token_ids": [5], "logprobs_mode": "processed_logprobs"}
    [choice] = tiny.answer(COMPLETIONS, body | {"output_token_ids": [6]})["choices"]
    assert choice["logprobs"]["token_logprobs"][:2] == [-9999, 0]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt": ["a", "b"], "output_token_ids": [1]}),
        (COMPLETIONS, {"prompt": "a", "output_token_ids": "1"}),
        (COMPLETIONS, {"prompt": "a", "output_token_ids": [10**9]}),
        (COMPLETIONS, {"prompt": "a", "output_token_ids": [[1]]}),
        (CHAT, {"messages": [{"role": "user", "content": "a"}], "output_token_ids": [1]}),
    ],
)
def test_output_that_cannot_be_continued_is_refused(tiny, path, body):
    response = tiny.post(path, body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "output_token_ids")


@pytest.mark.long
def test_clients_of_vllm_and_trl_work_without_a_key_and_a_stall_times_out(saved, tiny, tmp_path):
    """Neither of them can send a key."""
    from trl.generation.vllm_client import VLLMClient

    client = Client(free_port())
    command = [*SAMPLEPOOL, "serve", saved.new, f"--port={client.port}", "--enable-admin-routes"]
    command += ["--weight-transfer-timeout=8", "--kv-cache-tokens=8192"]
    environment = {name: x for name, x in os.environ.items() if name != "SAMPLEPOOL_API_KEY"}
    with subprocess.Popen(command, env=environment) as process:
        try:
            with Sender(client.url, "", client="vllm") as sender:
                wait_until(lambda: client.status("/ready") == 200, 300)
                check_vllm_sender(client, sender, saved, tiny)
            trl = VLLMClient(client.url)
            assert trl.get_world_size() == 1
            trl.reset_prefix_cache()
            rollout = trl.generate([BODY["prompt"]], max_tokens=12, generation_kwargs=BODY)
            expected = tiny.answer(COMPLETIONS, BODY)["choices"][0]["token_ids"]
            assert rollout["completion_ids"] == [expected]
            assert trl.chat([[{"role": "user", "content": "a"}]])["completion_ids"]
            assert trl.get_sequence_logprobs([[1, 2, 3]], [1], top_logprobs=2)["logprobs"]
            with pytest.raises(NotImplementedError, match="needs a CUDA device"):
                trl.init_communicator("cpu")  # It has accepted the server by then.
        finally:
            process.terminate()


def check_vllm_sender(client, sender, saved, tiny):
    before = bits(client.answer(COMPLETIONS, BODY))
    assert sender("join", port=free_port(), packed=True) is None
    assert sender("start") is None
    assert "timed out after 8 s" in sender("send", folder=saved.old, fault="stall")
    assert sender("join", port=free_port(), packed=True) is None
    assert sender("start") is None
    failures = client.metric("weight_updates_total")
    assert sender("send", folder=saved.old) is None
    wait_until(lambda: client.metric("weight_updates_total") > failures)
    assert "nothing came for 8 s" in sender("finish")
    assert bits(client.answer(COMPLETIONS, BODY)) == before
    assert sender("update", folder=saved.old, version=None) is None
    assert bits(client.answer(COMPLETIONS, BODY)) == bits(tiny.answer(COMPLETIONS, BODY))
    assert sender("leave") is None
    assert sender("start").startswith("409 no trainer is connected")
