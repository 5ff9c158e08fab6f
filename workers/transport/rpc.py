"""Calls between two of a pool's processes on one node.

A Ray call takes more than a millisecond of CPU, which is a fifth of a small model's step. So steps
go over a Unix socket, whose name and secret a Ray call has handed over.
"""

import hmac
import pickle
import secrets
import select
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

_HEADER = 8
_READ_BYTES = 1 << 16
_GREETING_SECONDS = 5


class Endpoint(NamedTuple):
    address: str
    secret: bytes


class Raised(NamedTuple):
    error: Exception


def serve_calls(function: Callable[..., object]) -> Endpoint:
    """Run the calls of one caller, in order, on a thread of their own."""
    # A name that starts with NUL has no file to leave behind.
    endpoint = Endpoint(f"\0samplepool-{secrets.token_hex(16)}", secrets.token_bytes(32))
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(endpoint.address)
    listener.listen()
    arguments = listener, endpoint.secret, function
    threading.Thread(target=_answer, args=arguments, name="samplepool-wire", daemon=True).start()
    return endpoint


def knows_secret(peer: socket.socket, secret: bytes) -> bool:
    """Nothing else is read from a stranger."""
    with suppress(OSError):
        peer.settimeout(_GREETING_SECONDS)
        greeting = b""
        while len(greeting) < len(secret) and (part := peer.recv(len(secret) - len(greeting))):
            greeting += part
        peer.settimeout(None)
        return hmac.compare_digest(greeting, secret)
    return False


def _answer(listener: socket.socket, secret: bytes, function: Callable[..., object]) -> None:
    with listener:
        while not knows_secret(peer := listener.accept()[0], secret):
            peer.close()
    with suppress(ConnectionError), peer, peer.makefile("rb") as incoming:
        while header := incoming.read(_HEADER):
            try:
                reply = pickle.dumps(function(*pickle.loads(incoming.read(int.from_bytes(header)))))
            except Exception as error:
                reply = pickle.dumps(Raised(_portable(error)))
            peer.sendall(_frame(reply))


def _portable(error: Exception) -> Exception:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:  # Unpickling may raise anything.
        return RuntimeError(repr(error))
    return error


def _frame(body: bytes) -> bytes:
    return len(body).to_bytes(_HEADER) + body


class RpcClient:
    """The caller's end. It never blocks, since the other end may be writing too, or be frozen."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.replies: deque[Any] = deque()
        self._outgoing, self._incoming = bytearray(endpoint.secret), bytearray()
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.setblocking(False)
        self.broken = bool(self._socket.connect_ex(endpoint.address))
        self._transfer(select.POLLOUT)

    def call(self, pickled_arguments: bytes) -> None:
        self._outgoing += _frame(pickled_arguments)
        self._transfer(select.POLLOUT)

    def close(self) -> None:
        self._socket.close()

    def _transfer(self, ready: int) -> None:
        try:
            if ready == select.POLLOUT:
                del self._outgoing[: self._socket.send(self._outgoing, socket.MSG_NOSIGNAL)]
            elif part := self._socket.recv(_READ_BYTES):
                self._take(part)
            else:
                self.broken = True
        except BlockingIOError:
            pass
        except OSError:
            self.broken = True

    def _take(self, part: bytes) -> None:
        buffer = self._incoming
        buffer += part
        while len(buffer) >= (end := _HEADER + int.from_bytes(buffer[:_HEADER])):
            self.replies.append(pickle.loads(buffer[_HEADER:end]))
            del buffer[:end]


def transfer(wires: Iterable[RpcClient], seconds: float) -> bool:
    """Wait until some bytes can move, and move them. Returns False if none could in time."""
    poll, by_descriptor = select.poll(), {wire._socket.fileno(): wire for wire in wires}
    for descriptor, wire in by_descriptor.items():
        poll.register(descriptor, select.POLLIN | select.POLLOUT * bool(wire._outgoing))
    events = poll.poll(seconds * 1000)
    for descriptor, ready in events:
        by_descriptor[descriptor]._transfer(ready)
    return bool(events)
