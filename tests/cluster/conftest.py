import pytest
from fake_fleet import World

from samplepool.cluster.replicas import supervisor as keeper


@pytest.fixture
def world(monkeypatch):
    monkeypatch.setattr(keeper, "_FIRST_PAUSE", 0.001)
    monkeypatch.setattr(keeper, "_LONGEST_PAUSE", 0.2)
    made = []
    yield lambda *sizes, **options: made.append(World(*sizes, **options)) or made[-1]
    for one in made:
        one.running.set()
        one.fleet.close()
        assert one.closes == one.starts
