"""Some of these tests connect this process to a Ray, so they run before the shared pool."""

import pytest
from live_server import PLUGINS, Server
from models import SMOL

from samplepool.testing import make_tiny_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return make_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="package")
def tiny(model, tmp_path_factory):
    flags = "--seed=5", "--top-p=0.95", "--kv-cache-tokens=131072", *PLUGINS
    with Server(model, tmp_path_factory.mktemp("server"), *flags) as server:
        yield server.ready()
    assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    flags = "--kv-cache-tokens=8192", "--drain-timeout=0.5"
    with Server(SMOL, tmp_path_factory.mktemp("server"), *flags) as server:
        yield server.ready()
    assert "Traceback" not in server.log
