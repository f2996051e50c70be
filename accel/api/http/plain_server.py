"""Tornado's HTTP server, which here refuses a TLS handshake at once.

Tornado would wait for the end of the "headers", and the client for its timeout.
"""

from typing import Any

from tornado import httpserver, iostream

TLS_HANDSHAKE = 0x16
"""The first byte that a TLS client sends. No HTTP method begins with it."""
REFUSAL = b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"


class PlainServer(httpserver.HTTPServer):
    """A server without TLS. Its reply to a handshake lets the client's library name the cause."""

    def handle_stream(self, stream: iostream.IOStream, address: tuple[Any, ...]) -> None:
        checked = _PlainStream(stream.socket, max_buffer_size=stream.max_buffer_size)
        super().handle_stream(checked, address)


class _PlainStream(iostream.IOStream):
    _has_read = False

    def read_from_fd(self, buf: bytearray | memoryview) -> int | None:
        count = super().read_from_fd(buf)
        if count and not self._has_read:
            self._has_read = True
            if buf[0] == TLS_HANDSHAKE:
                self.write(REFUSAL)
                return 0  # As if the client had closed the connection.
        return count
