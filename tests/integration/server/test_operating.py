"""What an operator sees of a server that runs on a Ray of its own."""

import json
import subprocess

import pytest
from live_server import NAME
from processes import SAMPLEPOOL


def test_the_log_says_where_it_listens_and_later_that_the_model_is_ready(tiny):
    listening = tiny.log.index(f"Listening at {tiny.url}")
    assert listening < tiny.log.index(f"The model is ready. Serving {NAME!r} at {tiny.url}")


def test_the_metrics_call_the_model_what_its_clients_do(tiny):
    assert tiny.metric("healthy_replicas", model_name=NAME) == 1


@pytest.mark.parametrize("flags", [[], ["--address=auto"]])
def test_status_shows_it(tiny, model, flags):
    command = [*SAMPLEPOOL, "status", "--json", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=50)
    pools = map(json.loads, done.stdout.splitlines())
    [shown] = [pool for pool in pools if pool.get("model") == str(model)]
    assert (shown["ready"], shown["replicas"][0]["state"]) == (True, "healthy")
