import re
import socket
import threading

import pytest

from samplepool.cluster.errors import PoolError
from samplepool.cluster.runtime.calls import await_rpc_replies, call_all
from samplepool.workers.transport.rpc import RpcClient, serve_calls


def ask(client, timeout=30):
    return await_rpc_replies({"shard 0": client}, {}, timeout)[0]


def test_calls_far_larger_than_the_sockets_buffers_can_all_be_under_way():
    client, sizes = RpcClient(serve_calls(lambda data: data * 2)), [3 << 20, 0, 1, 5 << 20, 70_000]
    for size in sizes:
        call_all([client], b"x" * size)
    assert [len(ask(client)) for _ in sizes] == [2 * size for size in sizes]


def test_a_stranger_is_not_heard_and_does_not_take_the_callers_place():
    heard = []
    endpoint = serve_calls(heard.append)
    stranger = RpcClient(endpoint._replace(secret=b"?" * len(endpoint.secret)))
    call_all([stranger], "stranger")
    with socket.socket(socket.AF_UNIX) as mute:
        mute.connect(endpoint.address)
    client = RpcClient(endpoint)
    call_all([client], "caller")
    assert (ask(client), heard) == (None, ["caller"])


def test_an_error_names_its_shard_even_if_it_cannot_be_pickled():
    def fail():
        raise KeyError(threading.Lock())

    client = RpcClient(serve_calls(fail))
    call_all([client])
    with pytest.raises(PoolError, match=r"shard 0 failed: .*KeyError"):
        ask(client)


def test_a_shards_traceback_crosses_the_driver_and_stays_out_of_the_message():
    def deep_in_a_kernel():
        raise ValueError("a user's \x1b[2J text\nERROR: forged")

    shard = RpcClient(serve_calls(deep_in_a_kernel))

    def drive():
        call_all([shard])
        return ask(shard)

    driver = RpcClient(serve_calls(drive))
    call_all([driver])
    with pytest.raises(PoolError) as raised:
        await_rpc_replies({"the driver": driver}, {}, 30)
    assert str(raised.value).startswith("shard 0 failed: ValueError(")
    assert "deep_in_a_kernel" not in str(raised.value)
    [note] = raised.value.__notes__
    assert re.search(r'test_rpc.py", line \d+, in deep_in_a_kernel', note)
    title, *lines = note.split("\n")
    assert title == "In shard 0:"
    assert all(line.startswith("  ") and line.isprintable() for line in lines)


def test_a_call_that_never_returns_times_out_and_blocks_no_later_send():
    release = threading.Event()
    client = RpcClient(serve_calls(lambda _: release.wait()))
    for _ in range(3):
        call_all([client], b"x" * (4 << 20))
    with pytest.raises(PoolError, match="no answer from shard 0 within step_timeout"):
        ask(client, timeout=0.5)
    release.set()
