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
    """Reads an image with HTTP range requests.

    Some stores ignore a range, and some refuse it. Those are read from the start.
    """

    def __init__(self, download: Download, size: int, name: str) -> None:
        self._download = download
        self._size = size
        self._name = name
        self._position = 0
        self._use_ranges = True
        self._reply: requests.Response | None = None
        self._chunks: Iterator[bytes] = iter(())
        self._chunk = b""
        self._start = self._end = 0  # Where the current chunk starts, and the reply ends.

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
        while self._position >= self._start + len(self._chunk):
            self._start += len(self._chunk)
            self._chunk = next(self._chunks, b"")
            if not self._chunk:
                raise Unavailable(f"Glance broke off image {self._name}.")
        data = self._chunk[self._position - self._start :][: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._close_reply()
        super().close()

    def _request(self, end: int) -> None:
        """Start a download from the current position up to `end`."""
        self._close_reply()
        wanted = {"Range": f"bytes={self._position}-{end - 1}"} if self._use_ranges else {}
        self._reply = reply = self._download(wanted)
        if self._use_ranges and reply.status_code in RANGE_REFUSED:
            self._use_ranges = False
            self._request(end)
            return
        partial = reply.status_code == 206
        self._start, self._end = (self._position, end) if partial else (0, self._size)
        self._chunks, self._chunk = iter_chunks(reply, self._name, BLOCK), b""

    def _close_reply(self) -> None:
        if self._reply is not None:
            self._reply.close()


def iter_chunks(reply: requests.Response, name: str, size: int) -> Iterator[bytes]:
    """Yield a download's data in chunks of `size`. Raise Unavailable if it fails or breaks off."""
    if reply.status_code not in (200, 206):
        raise Unavailable(f"Glance answered {reply.status_code} for the data of image {name}.")
    try:
        yield from reply.iter_content(size)
    except requests.RequestException as error:
        raise Unavailable(f"Glance broke off image {name}: {error}") from error
