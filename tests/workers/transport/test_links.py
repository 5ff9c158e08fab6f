"""Links keep order, never block a sender, and open only for the secret."""

import socket
import threading
from contextlib import closing
from dataclasses import replace
from queue import SimpleQueue

import pytest

from samplepool.workers.transport.links import Link, LinkListener


@pytest.fixture
def server():
    """Its address, an event that lets it read, and what it has read."""
    may_read = threading.Event()
    received = SimpleQueue()

    def serve(link):
        may_read.wait()
        while True:
            received.put(link.receive())

    with closing(LinkListener("127.0.0.1", serve)) as listener:
        yield listener.address, may_read, received
        may_read.set()


def test_all_that_is_sent_before_connecting_or_to_a_slow_reader_arrives_in_order(server):
    address, may_read, received = server
    messages = [bytes([number]) * (number % 7) ** 8 for number in range(100)]
    with closing(Link()) as link:
        link.send("early")
        link.connect(address)
        for message in messages[:50]:
            link.send(message)
        may_read.set()
        for message in messages[50:]:
            link.send(message)
        assert [received.get(timeout=30) for _ in range(101)] == ["early", *messages]


def test_a_reader_that_falls_too_far_behind_is_cut_off(server):
    link = Link(max_unsent=1 << 20)
    link.connect(server[0])
    for _ in range(64):
        link.send(bytes(1 << 20))
    with pytest.raises(ConnectionError):
        link.receive()


def test_silence_ends_a_link(server):
    link = Link()
    link.connect(server[0], silence=0.05)
    with pytest.raises(ConnectionError):
        link.receive()
    assert link.is_closed


def test_nothing_is_read_from_a_stranger_and_one_that_is_silent_holds_up_nobody(server):
    address, may_read, received = server
    may_read.set()
    with socket.create_connection((address.host, address.port)), closing(Link()) as friend:
        stranger = Link()
        stranger.connect(replace(address, secret=bytes(32)))
        stranger.send("let me in")
        with pytest.raises(ConnectionError):
            stranger.receive()
        friend.connect(address)
        friend.send("hello")
        assert received.get(timeout=3) == "hello"
    assert address.secret.hex() not in repr(address)
    assert repr(address.secret) not in repr(address)
