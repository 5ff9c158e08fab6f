"""Messages in both directions over TCP, between processes of one pool on any nodes.

A Ray call costs over a millisecond of CPU, and a link about a fiftieth of that. The secret that
opens one travels only by Ray, or over a link that is open already.
"""

import pickle
import secrets
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from samplepool.workers.transport.rpc import knows_secret

_HEADER = 8  # Each message starts with its length, in this many bytes.
_CONNECT_SECONDS = 10
_ACCEPT_RETRY_SECONDS = 1


@dataclass(frozen=True)
class LinkAddress:
    host: str
    port: int
    secret: bytes = field(repr=False)


class Link:
    """Any thread may `send`, which never blocks. One thread calls `receive`.

    What the other end has yet to read waits in memory. Past `max_unsent` bytes the link breaks.
    """

    def __init__(self, max_unsent: int | None = None) -> None:
        self.is_closed = False
        self._max_unsent = max_unsent
        self._socket: socket.socket | None = None
        self._lock = threading.Lock()
        self._unsent: deque[bytes] = deque()
        self._unsent_bytes = 0

    @property
    def own_host(self) -> str:
        """The address at which the other end reaches this machine."""
        assert self._socket
        return str(self._socket.getsockname()[0])

    def connect(self, address: LinkAddress, silence: float = 0) -> None:
        """Raises OSError. What has been sent so far goes out now. See `adopt`."""
        peer = socket.create_connection((address.host, address.port), _CONNECT_SECONDS)
        try:
            peer.sendall(address.secret)
        except OSError:
            peer.close()
            raise
        self.adopt(peer, silence)

    def adopt(self, peer: socket.socket, silence: float = 0) -> None:
        """See `allow_silence`."""
        peer.settimeout(None)  # With Python's own timeout, `send` would wait too.
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with self._lock:
            self._socket = peer
            if self._unsent:
                self._start_writer()
        self.allow_silence(silence)
        if self.is_closed:
            self.close()

    def allow_silence(self, seconds: float) -> None:
        """Unless it is 0, `receive` gives up after this long without a byte."""
        assert self._socket
        timeout = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeout)

    def send(self, message: object) -> None:
        """It raises only if the message cannot be pickled. A broken link shows in `receive`."""
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        data = len(body).to_bytes(_HEADER) + body
        with self._lock:
            if self.is_closed:
                return
            is_writable = self._socket and not self._unsent
            if is_writable and not (data := self._send_what_fits(data)):
                return
            self._unsent.append(data)
            self._unsent_bytes += len(data)
            if is_writable:
                self._start_writer()
        if self._max_unsent and self._unsent_bytes > self._max_unsent:
            self.close()

    def receive(self) -> Any:
        """The next message. Raises ConnectionError, and closes the link, once none can come."""
        try:
            body = self._read(int.from_bytes(self._read(_HEADER)))
        except OSError as error:
            self.close()
            raise ConnectionError from error
        return pickle.loads(body)

    def close(self) -> None:
        """It ends a `receive` that is waiting. The descriptor goes with the object."""
        self.is_closed = True
        if self._socket:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        # Closing it sooner could hand its number to a new socket while a thread still uses it.
        if self._socket:
            self._socket.close()

    def _read(self, size: int) -> bytearray:
        assert self._socket
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            count = self._socket.recv_into(rest)
            if not count:
                raise ConnectionError
            rest = rest[count:]
        return data

    def _send_what_fits(self, data: bytes) -> bytes:
        """Returns the rest."""
        assert self._socket
        try:
            return data[self._socket.send(data, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL) :]
        except BlockingIOError:
            return data
        except OSError:
            self.close()
            return b""

    def _start_writer(self) -> None:
        threading.Thread(target=self._write_unsent, name="samplepool-link", daemon=True).start()

    def _write_unsent(self) -> None:
        assert self._socket
        while True:
            data = self._unsent[0]  # It stays there meanwhile, so that `send` queues behind it.
            try:
                self._socket.sendall(data, socket.MSG_NOSIGNAL)
            except OSError:
                self.close()
                return
            with self._lock:
                self._unsent_bytes -= len(self._unsent.popleft())
                if not self._unsent:
                    return


class LinkListener:
    """Calls `serve` on a thread of its own for each peer that knows the secret, until `close`.

    The link is closed when `serve` returns or raises ConnectionError. See `Link.adopt`.
    """

    def __init__(self, host: str, serve: Callable[[Link], None], silence: float = 0) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        self.address = LinkAddress(host, self._listener.getsockname()[1], secrets.token_bytes(32))
        self._serve = serve
        self._silence = silence
        self._links: set[Link] = set()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._accept, name="samplepool-link", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        with self._listener, suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # This ends the thread's `accept`.
            self._thread.join()
        for link in list(self._links):
            link.close()

    def _accept(self) -> None:
        while not self._closing.is_set():
            try:
                peer, _ = self._listener.accept()
            except OSError:  # A busy server may be out of file descriptors for a while.
                self._closing.wait(_ACCEPT_RETRY_SECONDS)
                continue
            name = "samplepool-link"
            threading.Thread(target=self._greet, args=[peer], name=name, daemon=True).start()

    def _greet(self, peer: socket.socket) -> None:
        if not knows_secret(peer, self.address.secret):
            peer.close()
            return
        link = Link()
        self._links.add(link)
        try:
            link.adopt(peer, self._silence)
            if not self._closing.is_set():
                self._serve(link)
        except ConnectionError:
            pass
        finally:
            link.close()
            self._links.discard(link)
