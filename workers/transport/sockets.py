"""How the shards of a stage exchange data when they share no memory: over TCP."""

import selectors
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from samplepool.workers.transport.collective import ByteCollective
from samplepool.workers.transport.rpc import knows_secret

Address = tuple[str, int]


class PeerAddresses(NamedTuple):
    """Where each shard listens, by rank, and the secret that a shard sends when it connects."""

    addresses: Sequence[Address]
    secret: bytes


def listen_on(host: str) -> socket.socket:
    """A listening socket on a free port of this address, and of no other."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, 0), family=family)


@dataclass(slots=True)
class _Transfer:
    """What is left to receive from one peer, and to send to it, in one exchange."""

    rank: int
    incoming: memoryview
    outgoing: memoryview

    def events(self) -> int:
        """The selector events to wait for. There are none once it is complete."""
        events = 0
        if self.incoming:
            events |= selectors.EVENT_READ
        if self.outgoing:
            events |= selectors.EVENT_WRITE
        return events


class SocketCollective(ByteCollective):
    """Connects each of a stage's shards to every other. They must all construct it together.

    It takes this shard's `listener`, which it closes once all the peers have connected. An
    exchange raises ConnectionError if a peer has gone.
    """

    def __init__(self, listener: socket.socket, peers: PeerAddresses, rank: int) -> None:
        self.rank = rank
        self.size = len(peers.addresses)
        self.host = peers.addresses[rank][0]
        self._peers: dict[int, socket.socket] = {}  # By rank.
        self._waited = 0.0
        with listener:
            # A shard connects to those of lower rank, and accepts those of higher rank.
            for lower in range(rank):
                self._peers[lower] = socket.create_connection(peers.addresses[lower])
                self._peers[lower].sendall(peers.secret + rank.to_bytes(4))
            while len(self._peers) < self.size - 1:
                self._accept_peer(listener, peers.secret)
        for peer in self._peers.values():
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            peer.setblocking(False)

    def waited(self) -> float:
        return self._waited

    def _accept_peer(self, listener: socket.socket, secret: bytes) -> None:
        peer, _ = listener.accept()
        if knows_secret(peer, secret):
            rank = int.from_bytes(peer.recv(4, socket.MSG_WAITALL))
            self._peers[rank] = peer
        else:
            peer.close()

    def _exchange(self, own: NDArray[np.uint8], collected: NDArray[np.uint8]) -> None:
        started = time.perf_counter()
        # A slice of `collected` is empty for a rank that sends nothing.
        collected[self.rank : self.rank + 1] = own
        outgoing = own.data if self.rank < len(collected) else memoryview(b"")
        # Sending and receiving go together, since two large sends would wait for each other.
        with selectors.PollSelector() as selector:
            for rank, peer in self._peers.items():
                transfer = _Transfer(rank, collected[rank : rank + 1].reshape(-1).data, outgoing)
                if events := transfer.events():
                    selector.register(peer, events, transfer)
            while selector.get_map():
                for key, ready in selector.select():
                    transfer = key.data
                    self._advance(transfer, ready)
                    if events := transfer.events():
                        selector.modify(key.fileobj, events, transfer)
                    else:
                        selector.unregister(key.fileobj)
        self._waited += time.perf_counter() - started

    def _advance(self, transfer: _Transfer, ready: int) -> None:
        peer = self._peers[transfer.rank]
        with suppress(BlockingIOError):
            if ready & selectors.EVENT_WRITE and transfer.outgoing:
                sent = peer.send(transfer.outgoing)
                transfer.outgoing = transfer.outgoing[sent:]
        with suppress(BlockingIOError):
            if ready & selectors.EVENT_READ and transfer.incoming:
                received = peer.recv_into(transfer.incoming)
                if not received:
                    raise ConnectionError(f"its neighbour of rank {transfer.rank} has gone")
                transfer.incoming = transfer.incoming[received:]
