"""A pool on a private Ray is found by its own user, for exactly as long as it runs."""

import os
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from samplepool import Pool, PoolError
from samplepool.cluster.runtime.session import SESSION
from samplepool.cluster.sharing import overview, status_socket
from samplepool.cluster.sharing.status_socket import LocalReport, StatusSocket, local_pools

OWNER = """
import sys
from samplepool.cluster.sharing.status_socket import LocalReport, StatusSocket
StatusSocket(lambda: LocalReport(name=sys.argv[1], ray_address=None, status=None))
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def name(request):
    return f"{request.node.name} of {os.getpid()}"


def found(name):
    return [pool.status for pool in local_pools() if pool.name == name]


def test_a_pools_whole_status_arrives_until_it_closes(world, name):
    status = world(2).replicas.status()
    with closing(StatusSocket(lambda: LocalReport(name=name, ray_address="a:1", status=status))):
        assert found(name) == [status]
    assert found(name) == []


def test_a_pool_is_shown_while_it_starts_or_is_frozen_and_not_once_it_is_killed(name, monkeypatch):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", OWNER, name], **pipes) as owner:
        try:
            owner.stdout.readline()
            assert list(map(str, found(name))) == ["it is starting"]
            owner.send_signal(signal.SIGSTOP)
            os.waitpid(owner.pid, os.WUNTRACED)
            monkeypatch.setattr(status_socket, "_ANSWER_SECONDS", 0.2)
            [frozen] = found(f"process {owner.pid}")
            assert "does not answer" in str(frozen)
        finally:
            owner.kill()
    assert found(name) == found(f"process {owner.pid}") == []


def test_another_user_is_neither_told_nor_believed(name, monkeypatch):
    asked = []
    with closing(StatusSocket(lambda: asked.append(name))):
        monkeypatch.setattr(status_socket, "_peer_of", lambda _: (1, os.geteuid() + 1))
        assert list(local_pools()) == []
    assert asked == []


@pytest.fixture
def joins(monkeypatch):
    """The addresses that this process tries to join. None of them answers."""
    addresses = []

    def joined(address):
        addresses.append(address)
        raise PoolError(f"cannot join {address}")

    monkeypatch.setattr(SESSION, "joined", joined)
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    return addresses


def test_connect_joins_the_private_ray_of_the_pool_that_has_the_name(name, joins):
    with (
        closing(StatusSocket(lambda: LocalReport(name="other", ray_address="a:1", status=None))),
        closing(StatusSocket(lambda: LocalReport(name=name, ray_address="b:2", status=None))),
    ):
        for asked in (name, f"not {name}"):
            with pytest.raises(PoolError, match="cannot join"):
                Pool.connect(asked)
    assert joins == ["b:2", None]


def test_status_also_asks_the_machines_clusters_and_outlives_one_that_refuses(
    name, joins, monkeypatch, caplog
):
    monkeypatch.setattr(overview, "heads_on_this_machine", lambda: {"private:1", "cluster:2"})
    report = LocalReport(name=name, ray_address="private:1", status=None)
    with closing(StatusSocket(lambda: report)):
        assert [shown for shown, _ in overview.statuses(name, None)] == [name]
    assert joins == ["cluster:2"]
    assert "cannot join cluster:2" in caplog.text
