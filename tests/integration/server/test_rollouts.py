"""Rollouts by the real `serve deploy`, with two Serve replicas."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import yaml
from job_cluster import JobCluster, family, listens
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
)
from processes import wait_until

from samplepool.testing import make_tiny_model

SERVE = str(Path(sys.executable).with_name("serve"))
ARGS = {"served_model_name": NAME, "api_key": KEY, "kv_cache_tokens": 4096, "cpus_per_shard": 1}
ARGS["register_logits_processors"] = {"slow": f"{PLUGIN_FILE}:slow"}
BODY = ENDLESS | {"max_tokens": 40, "seed": 1, "stream": True}


class Application:
    def __init__(self, cluster, folder):
        self.client = Client(free_port())
        self._environment = cluster.environment
        self._dashboard = f"http://127.0.0.1:{cluster.dashboard_port}"
        self._config = folder / "serve.yaml"

    def deploy(self, model, outcome):
        """Returns Serve's account of it."""
        application = {
            "import_path": "samplepool.ray_serve:build_app",
            "args": ARGS | {"model": str(model)},
            "deployments": [{"name": "samplepool", "num_replicas": 2}],
        }
        http = {"host": "127.0.0.1", "port": self.client.port}
        self._config.write_text(yaml.dump({"http_options": http, "applications": [application]}))
        command = [SERVE, "deploy", self._config, f"--address={self._dashboard}"]
        subprocess.run(command, env=self._environment, check=True)
        wait_until(lambda: self._status()["status"] in ("RUNNING", "DEPLOY_FAILED"), 180)
        status = self._status()
        assert status["status"] == outcome, status
        return status["message"] + status["deployments"]["samplepool"]["message"]

    def ask(self):
        chunks = events(self.client.post(COMPLETIONS, BODY).text)
        [fingerprint] = {chunk["system_fingerprint"] for chunk in chunks}
        return fingerprint, join(chunks)["choices"][0]["text"]

    def _status(self):
        headers = {"Authorization": f"Bearer {self._environment['RAY_AUTH_TOKEN']}"}
        url = f"{self._dashboard}/api/serve/applications/"
        return httpx.get(url, headers=headers, timeout=60).json()["applications"]["default"]


def shards(head):
    own = family(head)
    found = (one for one in psutil.process_iter(["cmdline"]) if one in own)  # It skips the ended.
    return sum("ray::ShardActor" in str(one.info["cmdline"]) for one in found)


def test_under_load_a_bad_rollout_changes_nothing_and_a_good_one_fails_no_request(model, tmp_path):
    has_ended = threading.Event()

    def keep_asking():
        answers = []
        while not has_ended.is_set():
            answers.append(app.ask())
        return answers

    with JobCluster() as cluster, ThreadPoolExecutor() as threads:
        head = cluster.start_head("--num-cpus=2")
        wait_until(lambda: listens(cluster.dashboard_port), 120)
        app = Application(cluster, tmp_path)
        app.deploy(model, "RUNNING")
        old = app.ask()
        assert app.client.metric("connected_front_ends") == 2
        assert {app.client.metric("generation_tokens_total") for _ in range(10)} == {40}
        assert shards(head) == 1

        loads = [threads.submit(keep_asking) for _ in range(3)]
        try:
            assert "mistyped" in app.deploy(tmp_path / "mistyped", "DEPLOY_FAILED")
            assert app.ask() == old
            app.deploy(make_tiny_model(tmp_path / "new", seed=1), "RUNNING")
            wait_until(lambda: shards(head) == 1)
            new = app.ask()
        finally:
            has_ended.set()
        assert new[1] != old[1]
        assert {answer for load in loads for answer in load.result()} == {old, new}
