"""An address that cannot work is refused within seconds, by name. No Ray is started or joined."""

import socket

import pytest
import ray

from samplepool import InvalidParameterError, Pool, PoolError
from samplepool.cluster.runtime import ray_internals
from samplepool.cluster.runtime.local_head import refusing_port
from samplepool.cluster.sharing.overview import statuses

USES = {
    "pool": lambda model, address: Pool(model, address=address),
    "connect": lambda _, address: Pool.connect(address=address),
    "status": lambda _, address: list(statuses("no such pool", address)),
}


@pytest.fixture(params=USES)
def use(request, monkeypatch, tmp_path):
    from samplepool.testing import make_tiny_model

    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("it left the address to Ray"))
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    monkeypatch.setattr(ray_internals, "heads_on_this_machine", set)
    monkeypatch.setattr(
        "samplepool.cluster.model.description.load_tokenizer", lambda *_, **__: None
    )
    return lambda address: USES[request.param](make_tiny_model(tmp_path), address)


@pytest.fixture
def closed():
    with refusing_port() as port:
        yield f"127.0.0.1:{port.getsockname()[1]}"


def test_ray_clients_address_is_refused_with_what_to_do_instead(use, closed):
    with pytest.raises(InvalidParameterError, match=r"^address: 'ray://.*Ray Client.*job submit"):
        use(f"ray://{closed}")


@pytest.mark.parametrize("address", [None, "auto"])
@pytest.mark.parametrize(("scheme", "owner"), [("ray", "Ray Client"), ("http", "dashboard")])
def test_a_url_in_ray_address_is_named(use, monkeypatch, closed, address, scheme, owner):
    monkeypatch.setenv("RAY_ADDRESS", f"{scheme}://{closed}")
    with pytest.raises(InvalidParameterError, match=f"RAY_ADDRESS='{scheme}://.*{owner}"):
        use(address)


def test_a_process_that_is_a_ray_client_is_refused(use, monkeypatch, closed):
    monkeypatch.setattr(ray.util.client.ray, "is_connected", lambda: True)
    with pytest.raises(PoolError, match=r"connected by Ray Client.*job submit"):
        use(closed)


def test_a_port_on_which_nothing_listens_is_refused(use, closed):
    with pytest.raises(PoolError, match=f"nothing answers at {closed}"):
        use(closed)


def test_auto_is_refused_when_it_stands_for_a_cluster_that_is_gone(use, monkeypatch, closed):
    monkeypatch.setattr("samplepool.cluster.sharing.overview.local_pools", list)
    monkeypatch.setattr(ray_internals, "address_of_auto", lambda: closed)
    monkeypatch.setattr(ray_internals, "heads_on_this_machine", lambda: {closed})
    with pytest.raises(PoolError, match=f"at auto: nothing answers at {closed}"):
        use("auto")


def test_a_machine_that_is_no_node_of_the_cluster_is_told_so(use):
    with socket.create_server(("127.0.0.1", 0)) as head:
        address = f"127.0.0.1:{head.getsockname()[1]}"
        with pytest.raises(PoolError, match="no Ray node runs on this machine"):
            use(address)


@pytest.mark.parametrize("address", ["head", "127.0.0.1:", "127.0.0.1:port", "127.0.0.1:70000"])
def test_a_malformed_address_is_refused(use, address):
    with pytest.raises(PoolError, match="should be auto or HOST:PORT"):
        use(address)
