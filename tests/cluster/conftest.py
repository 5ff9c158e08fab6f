import pytest
from fake_pool import World

from samplepool.cluster.replicas import supervisor


@pytest.fixture(params=["local", "connected"])
def world(request, monkeypatch):
    """Each test runs with requests of the pool's own process, and with a front end's."""
    monkeypatch.setattr(supervisor, "_FIRST_BACKOFF_SECONDS", 0.001)
    monkeypatch.setattr(supervisor, "_LONGEST_BACKOFF_SECONDS", 0.2)
    made = []

    def make(*sizes, **options):
        made.append(World(*sizes, **options))
        if request.param == "connected":
            made[-1].connect()
        return made[-1]

    yield make
    for one in made:
        one.close()
        assert one.closes == one.starts
