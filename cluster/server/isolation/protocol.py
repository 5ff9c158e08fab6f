"""uvicorn's HTTP protocol, with limits that it lacks: on headers, and on the pace of uploads."""

import asyncio
import time

from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from samplepool.cluster.limits import LARGE_BODY_BYTES, MAX_HEADER_BYTES, UPLOAD_BYTES_A_SECOND


class _HoldableFlow(FlowControl):
    """uvicorn pauses reading until the app has taken what has come. A hold may outlast that."""

    _is_held = False

    def hold(self, seconds: float) -> None:
        self._is_held = True
        self._transport.pause_reading()
        asyncio.get_running_loop().call_later(seconds, self._release)

    def resume_reading(self) -> None:
        if self._is_held:
            self.read_paused = False
        else:
            super().resume_reading()

    def _release(self) -> None:
        self._is_held = False
        if not (self.read_paused or self._transport.is_closing()):
            self._transport.resume_reading()


class BoundedProtocol(HttpToolsProtocol):
    """One connection. Its limits hold before any key is checked, and for refused bodies too."""

    flow: _HoldableFlow
    _bytes_outside_body = 0  # Since the last byte of a body, or the end of the last request.
    _body_bytes = 0
    _next_turn = 0.0  # When a huge body may next be read. All connections share it.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _HoldableFlow(transport)

    def data_received(self, data: bytes) -> None:
        self._bytes_outside_body += len(data)
        super().data_received(data)
        if self.transport.is_closing():
            return
        if self._bytes_outside_body > MAX_HEADER_BYTES:
            self.send_400_response(f"The headers are over {MAX_HEADER_BYTES} bytes.")
        elif self._body_bytes > LARGE_BODY_BYTES:
            self._pause_after(len(data))

    def on_body(self, body: bytes) -> None:
        self._bytes_outside_body = 0
        self._body_bytes += len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._bytes_outside_body = 0
        self._body_bytes = 0
        super().on_message_complete()

    def _pause_after(self, size: int) -> None:
        """Reading as fast as a network can deliver would take all of the event loop's time."""
        now = time.monotonic()
        turn = max(BoundedProtocol._next_turn, now) + size / UPLOAD_BYTES_A_SECOND
        BoundedProtocol._next_turn = turn
        self.flow.hold(turn - now)
