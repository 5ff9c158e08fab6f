import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from local_shards import connect

from samplepool.workers.cpu.shared_memory import SharedMemory
from samplepool.workers.transport.region import create_region


def share(shards):
    region = create_region()
    return [SharedMemory(region, rank, shards) for rank in range(shards)]


@pytest.mark.parametrize("make_collectives", [share, connect])
@pytest.mark.parametrize("shape", [(0, 3), (5,), (7, 3), (3000, 1001)])
def test_arrays_of_any_size_are_gathered_and_broadcast(make_collectives, shape):
    arrays = np.random.default_rng(0).normal(size=(3, *shape))

    def both(shards):
        return shards.all_gather(arrays[shards.rank]), shards.broadcast(arrays[shards.rank])

    with ThreadPoolExecutor(3) as threads:
        for gathered, first in threads.map(both, make_collectives(3)):
            np.testing.assert_array_equal(gathered, arrays)
            np.testing.assert_array_equal(first, arrays[0])


def test_shards_share_memory_on_a_python_that_lacks_memfd_create(monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    first, second = (shard.allocate(3) for shard in share(2))
    first[:] = 4, 5, 6
    assert second.tolist() == [4, 5, 6]


def test_a_connection_without_the_secret_is_dropped_and_a_lost_neighbour_is_an_error():
    def stranger(addresses):
        with socket.create_connection(addresses[0]) as connection:
            connection.sendall(b"GET / HTTP/1.1\r\n\r\n")

    first, second = connect(2, stranger)
    assert list(first._peers) == [1]
    second._peers[0].close()
    with pytest.raises(ConnectionError):
        first.all_gather(np.zeros(3))
