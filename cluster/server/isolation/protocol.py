"""uvicorn's HTTP protocol, with the limit on headers that it lacks."""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from samplepool.cluster.limits import MAX_HEADER_BYTES


class BoundedHeadersProtocol(HttpToolsProtocol):
    """Without it, a client that needs no key could fill the memory with one endless header."""

    _bytes_outside_body = 0  # Since the last byte of a body, or the end of the last request.

    def data_received(self, data: bytes) -> None:
        self._bytes_outside_body += len(data)
        super().data_received(data)
        if self._bytes_outside_body > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over {MAX_HEADER_BYTES} bytes.")

    def on_body(self, body: bytes) -> None:
        self._bytes_outside_body = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._bytes_outside_body = 0
        super().on_message_complete()
