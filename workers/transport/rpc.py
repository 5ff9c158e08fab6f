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
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

_HEADER = 8  # Each message starts with its length, in this many bytes.
_READ_BYTES = 1 << 16
_GREETING_SECONDS = 5


class Endpoint(NamedTuple):
    """Where a server listens, and the secret that a client has to send first."""

    address: str
    secret: bytes


class Raised(NamedTuple):
    """The reply to a call that raised an exception."""

    error: Exception
    traceback: str  # As text, since pickling drops an error's own.


class Calls:
    """The server's end of a connection. Its methods raise ConnectionError once the caller goes."""

    def __init__(self, peer: socket.socket) -> None:
        self._peer = peer

    def take(self) -> tuple[Any, ...]:
        """Wait for the next call, and return its arguments."""
        arguments: tuple[Any, ...] = pickle.loads(self._read(int.from_bytes(self._read(_HEADER))))
        return arguments

    def arrives_within(self, seconds: float) -> bool:
        poll = select.poll()
        poll.register(self._peer, select.POLLIN)
        if poll.poll(0):
            return True
        time.sleep(seconds)  # poll itself cannot wait for less than a millisecond.
        return bool(poll.poll(0))

    def _read(self, size: int) -> bytes:
        """It reads no further, so that the next call's bytes stay where poll sees them."""
        data = b""
        while len(data) < size:
            part = self._peer.recv(size - len(data), socket.MSG_WAITALL)
            if not part:
                raise _CallerGoneError
            data += part
        return data


class _CallerGoneError(ConnectionError):
    """Unlike a ConnectionError from inside a call, it is not for the caller to hear of."""


def serve_calls(function: Callable[..., object]) -> Endpoint:
    """Run the calls of one caller, in order, on a thread of their own."""

    def replies(calls: Calls) -> Iterator[object]:
        while True:
            yield function(*calls.take())

    return serve_replies(replies)


def serve_replies(replies: Callable[[Calls], Iterator[object]]) -> Endpoint:
    """As `serve_calls`, for a server that may take a call before it has answered the last one.

    `replies` yields one reply for each call, in order. If it raises, the error is the next reply,
    and it is started again.
    """
    # A name that starts with NUL has no file to leave behind.
    endpoint = Endpoint(f"\0samplepool-{secrets.token_hex(16)}", secrets.token_bytes(32))
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(endpoint.address)
    listener.listen()
    arguments = listener, endpoint.secret, replies
    threading.Thread(target=_answer, args=arguments, name="samplepool-rpc", daemon=True).start()
    return endpoint


def knows_secret(peer: socket.socket, secret: bytes) -> bool:
    """Whether the peer begins by sending `secret`. Nothing may be unpickled from it before that."""
    with suppress(OSError):
        peer.settimeout(_GREETING_SECONDS)
        greeting = b""
        while len(greeting) < len(secret) and (part := peer.recv(len(secret) - len(greeting))):
            greeting += part
        peer.settimeout(None)
        return hmac.compare_digest(greeting, secret)
    return False


def _answer(
    listener: socket.socket, secret: bytes, replies: Callable[[Calls], Iterator[object]]
) -> None:
    """Accept the first peer that knows the secret, and serve it until it disconnects."""
    with listener:
        while not knows_secret(peer := listener.accept()[0], secret):
            peer.close()
    with suppress(ConnectionError), peer:
        while True:
            try:
                for reply in replies(Calls(peer)):
                    peer.sendall(_frame(pickle.dumps(reply)))
            except _CallerGoneError:
                return
            except Exception as error:
                raised = Raised(_portable(error), traceback.format_exc())
                peer.sendall(_frame(pickle.dumps(raised)))


def _portable(error: Exception) -> Exception:
    """The error itself if it survives pickling, and otherwise one with its text."""
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:  # Unpickling may raise anything.
        return RuntimeError(repr(error))
    return error


def _frame(body: bytes) -> bytes:
    return len(body).to_bytes(_HEADER) + body


class RpcClient:
    """The caller's end of `serve_calls`.

    `call` queues a call, `transfer` moves the bytes, and results arrive in order in `replies`. It
    never blocks, since the other end may be writing too, or be frozen. If the connection fails, it
    sets `broken` and raises nothing.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self.replies: deque[Any] = deque()
        self._outgoing = bytearray(endpoint.secret)
        self._incoming = bytearray()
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
                self._receive(part)
            else:
                self.broken = True
        except BlockingIOError:
            pass
        except OSError:
            self.broken = True

    def _receive(self, part: bytes) -> None:
        """Add the bytes to those that are waiting, and unpickle each reply that is complete."""
        buffer = self._incoming
        buffer += part
        while len(buffer) >= (end := _HEADER + int.from_bytes(buffer[:_HEADER])):
            self.replies.append(pickle.loads(buffer[_HEADER:end]))
            del buffer[:end]


def transfer(clients: Iterable[RpcClient], seconds: float) -> bool:
    """Wait until some bytes can move, and move them. Returns False if none could in time."""
    poll = select.poll()
    by_descriptor = {client._socket.fileno(): client for client in clients}
    for descriptor, client in by_descriptor.items():
        wanted = select.POLLIN | select.POLLOUT if client._outgoing else select.POLLIN
        poll.register(descriptor, wanted)
    events = poll.poll(seconds * 1000)
    for descriptor, ready in events:
        by_descriptor[descriptor]._transfer(ready)
    return bool(events)
