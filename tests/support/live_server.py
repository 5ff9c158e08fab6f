"""A real `samplepool serve`, and what tests ask of it."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
from pathlib import Path

import httpx
from processes import SAMPLEPOOL, wait_until
from prometheus_client.parser import text_string_to_metric_families

NAME, KEY = "our/model", "sesame"
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
PLUGIN_FILE = Path(__file__).with_name("server_plugins.py")
PLUGINS = [f"--register-logits-processors={x}={PLUGIN_FILE}:{x}" for x in ("slow", "hold", "fail")]
PLUGINS += [f"--register-observers=best={PLUGIN_FILE}:best"]
ENDLESS = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True, "logits_processors": ["slow"]}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Client:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.headers = {"Authorization": f"Bearer {KEY}"}
        self.http = httpx.Client(
            base_url=self.url, headers=self.headers, timeout=60, trust_env=False
        )

    def status(self, path):
        with contextlib.suppress(httpx.TransportError):
            return self.http.get(path).status_code

    def post(self, path, body, **headers):
        return self.http.post(path, content=json.dumps(body), headers=headers)

    def answer(self, path, body, **headers):
        response = self.post(path, body, **headers)
        assert response.status_code == 200, response.text
        return strict_json(response.text)

    def send(self, body, receive_buffer=None):
        """A bare connection with a completion request sent, and nothing read."""
        connection, content = socket.socket(), json.dumps(body)
        if receive_buffer:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        connection.settimeout(60)
        connection.connect(("127.0.0.1", self.port))
        head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {KEY}\r\n"
        connection.sendall(f"{head}Content-Length: {len(content)}\r\n\r\n{content}".encode())
        return connection

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"samplepool:{name}" and labels.items() <= sample.labels.items()
        )

    def wait_until_idle(self, seconds=60):
        gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        wait_until(lambda: not any(map(self.metric, gauges)), seconds)


class Server(Client):
    def __init__(self, model, folder, *flags):
        super().__init__(free_port())
        self._log = folder / "server.log"
        command = [
            *SAMPLEPOOL,
            "serve",
            model,
            f"--port={self.port}",
            f"--served-model-name={NAME}",
        ]
        environment = {**os.environ, "SAMPLEPOOL_API_KEY": KEY}
        with self._log.open("w") as log:
            self.process = subprocess.Popen([*command, *flags], stderr=log, env=environment)

    @property
    def log(self):
        return self._log.read_text()

    def ready(self):
        wait_until(lambda: self.process.poll() is not None or "Serving" in self.log, 300)
        assert self.status("/ready") == 200, self.log
        return self

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.terminate()
        try:
            self.process.wait(40)
        finally:
            self.process.kill()


def read_response(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.read().decode()


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def events(text):
    assert re.fullmatch(r"(data: [^\n]+\n\n)+", text), text[:1000]
    *chunks, last = [event.removeprefix("data: ") for event in text.split("\n\n")[:-1]]
    assert last == "[DONE]"
    return [strict_json(chunk) for chunk in chunks]


def join(chunks):
    """Put a stream together as a client would, into the shape of a whole answer."""
    body, choices = {}, {}
    for chunk in chunks:
        body |= {name: value for name, value in chunk.items() if value is not None}
        for piece in chunk["choices"]:
            so_far = choices.get(piece["index"], {})
            assert not so_far.get("finish_reason")
            piece = {"message" if name == "delta" else name: x for name, x in piece.items()}
            choices[piece["index"]] = _added(so_far, piece)
    body["object"] = body["object"].removesuffix(".chunk")
    return body | {"choices": [choices[index] for index in sorted(choices)]}


def _added(old, new):
    if isinstance(old, dict) and isinstance(new, dict):
        return {name: _added(old.get(name), new.get(name)) for name in old | new}
    if isinstance(old, str | list) and new is not None:
        return old + new
    return old if new is None else new


def timeless(body):
    """Less what depends on when it was asked: its id, its time and what the cache then held."""
    usage = {name: count for name, count in body["usage"].items() if name.endswith("_tokens")}
    rest = {name: value for name, value in body.items() if name not in ("id", "created")}
    return rest | {"usage": usage}
