import pytest
from fake_pool import World

from samplepool.cluster.replicas import supervisor


@pytest.fixture
def world(monkeypatch):
    monkeypatch.setattr(supervisor, "_FIRST_BACKOFF_SECONDS", 0.001)
    monkeypatch.setattr(supervisor, "_LONGEST_BACKOFF_SECONDS", 0.2)
    made = []
    yield lambda *sizes, **options: made.append(World(*sizes, **options)) or made[-1]
    for one in made:
        one.running.set()
        one.replicas.close()
        assert one.closes == one.starts
