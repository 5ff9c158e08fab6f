"""How the shards of a stage exchange data when they share no memory: over TCP."""

import selectors
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from samplepool.workers.transport.collective import ByteCollective
from samplepool.workers.transport.rpc import knows_secret

Address = tuple[str, int]


class PeerAddresses(NamedTuple):
    """Where each shard listens, and what a neighbour has to know to be let in."""

    addresses: Sequence[Address]
    secret: bytes


def listen_on(host: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, 0), family=family)


class SocketCollective(ByteCollective):
    def __init__(self, listener: socket.socket, mesh: PeerAddresses, rank: int) -> None:
        self.rank, self.size = rank, len(mesh.addresses)
        self.host = mesh.addresses[rank][0]
        self._peers: dict[int, socket.socket] = {}
        self._waited = 0.0
        with listener:
            for lower in range(rank):
                self._peers[lower] = socket.create_connection(mesh.addresses[lower])
                self._peers[lower].sendall(mesh.secret + rank.to_bytes(4))
            while len(self._peers) < self.size - 1:
                self._let_in(listener.accept()[0], mesh.secret)
        for peer in self._peers.values():
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            peer.setblocking(False)

    def waited(self) -> float:
        return self._waited

    def _let_in(self, peer: socket.socket, secret: bytes) -> None:
        if knows_secret(peer, secret):
            self._peers[int.from_bytes(peer.recv(4, socket.MSG_WAITALL))] = peer
        else:
            peer.close()

    def _exchange(self, own: NDArray[np.uint8], collected: NDArray[np.uint8]) -> None:
        started = time.perf_counter()
        collected[self.rank : self.rank + 1] = own
        outgoing = own.data[: len(own) * (self.rank < len(collected))]
        # Sending and receiving go together, since two large sends would wait for each other.
        with selectors.PollSelector() as selector:
            for rank, peer in self._peers.items():
                rest = [collected[rank : rank + 1].reshape(-1).data, outgoing]
                if events := _events(rest):
                    selector.register(peer, events, (rank, rest))
            while selector.get_map():
                for key, ready in selector.select():
                    rank, rest = key.data
                    self._transfer(rank, rest, ready)
                    if events := _events(rest):
                        selector.modify(key.fileobj, events, key.data)
                    else:
                        selector.unregister(key.fileobj)
        self._waited += time.perf_counter() - started

    def _transfer(self, rank: int, rest: list[memoryview], ready: int) -> None:
        with suppress(BlockingIOError):
            if ready & selectors.EVENT_WRITE and rest[1]:
                rest[1] = rest[1][self._peers[rank].send(rest[1]) :]
        with suppress(BlockingIOError):
            if ready & selectors.EVENT_READ and rest[0]:
                if not (count := self._peers[rank].recv_into(rest[0])):
                    raise ConnectionError(f"its neighbour of rank {rank} has gone")
                rest[0] = rest[0][count:]


def _events(rest: list[memoryview]) -> int:
    """`rest` is what is left to receive, and to send."""
    return selectors.EVENT_READ * bool(rest[0]) | selectors.EVENT_WRITE * bool(rest[1])
