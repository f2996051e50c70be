"""A download as a seekable file, so that a header costs only the bytes that it needs."""

import io
from collections.abc import Callable, Iterator
from typing import Any

import requests

from accel.errors import Unavailable

BLOCK = 1 << 16
RANGE_REFUSED = (400, 416, 501)

Download = Callable[[dict[str, str]], requests.Response]
"""Sends these headers. It gives a streaming reply: a success, or one of RANGE_REFUSED."""


class RangedFile(io.RawIOBase):
    """Some stores ignore a range, and some refuse it. Those are read from the start."""

    def __init__(self, download: Download, size: int, name: str) -> None:
        self._download = download
        self._size = size
        self._name = name
        self._position = 0
        self._ranges = True
        self._reply: requests.Response | None = None
        self._pieces: Iterator[bytes] = iter(())
        self._piece = b""
        self._start = self._end = 0  # Of the piece in hand, and of the reply.

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        if not self._start <= self._position < self._end:
            self._request(min(self._position + max(len(buffer), BLOCK), self._size))
        while self._position >= self._start + len(self._piece):
            self._start += len(self._piece)
            self._piece = next(self._pieces, b"")
            if not self._piece:
                raise Unavailable(f"Glance broke off image {self._name}.")
        data = self._piece[self._position - self._start :][: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._hang_up()
        super().close()

    def _request(self, end: int) -> None:
        self._hang_up()
        wanted = {"Range": f"bytes={self._position}-{end - 1}"} if self._ranges else {}
        self._reply = reply = self._download(wanted)
        if self._ranges and reply.status_code in RANGE_REFUSED:
            self._ranges = False
            self._request(end)
            return
        partial = reply.status_code == 206
        self._start, self._end = (self._position, end) if partial else (0, self._size)
        self._pieces, self._piece = iter_chunks(reply, self._name, BLOCK), b""

    def _hang_up(self) -> None:
        if self._reply is not None:
            self._reply.close()


def iter_chunks(reply: requests.Response, name: str, size: int) -> Iterator[bytes]:
    if reply.status_code not in (200, 206):
        raise Unavailable(f"Glance answered {reply.status_code} for the data of image {name}.")
    try:
        yield from reply.iter_content(size)
    except requests.RequestException as error:
        raise Unavailable(f"Glance broke off image {name}: {error}") from error
