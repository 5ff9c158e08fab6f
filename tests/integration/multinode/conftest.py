"""These tests connect this process to clusters of their own, so they run before the shared pool."""

import pytest

from samplepool.testing import LocalCluster, make_tiny_model


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(nodes=3, cpus_per_node=2) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return make_tiny_model(tmp_path_factory.mktemp("tiny"))
