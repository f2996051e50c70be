"""Bitstreams in a directory. A file's id is its name without the format's suffix."""

import functools
import hashlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from accel.bitstreams import formats
from accel.bitstreams.source import one_per_interface, plain_id
from accel.errors import Invalid, NotFound, Unavailable
from accel.model.hardware import Image
from accel.model.profiles import ImageQuery

SOURCE = "directory"


class Directory:
    """A name is only ever compared with the listing, so none can lead outside."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def find(self, query: ImageQuery, caller: object = None) -> tuple[Image, ...]:
        by_name = query.key.startswith("bitstream_")
        stem, suffix = os.path.splitext(query.value)
        wanted = plain_id(stem if by_name and suffix.lower() in formats.SUFFIXES else query.value)
        found: list[Image] = []
        unusable: list[str] = []
        for path in self._files():
            if by_name and plain_id(path.stem) != wanted:
                continue
            try:
                if by_name or plain_id(getattr(_describe(path), query.key)) == wanted:
                    found.append(_describe(path, digest=True))
            except Invalid:
                if by_name:
                    raise
                unusable.append(path.name)
        if not found:
            note = f" These files there are unusable: {', '.join(unusable[:10])}." * bool(unusable)
            raise NotFound(f"No bitstream in the bitstream directory has {query}.{note}")
        return one_per_interface(query, found)

    def read(self, image: Image) -> Iterator[bytes]:
        path = next((path for path in self._files() if path.stem == image.id), None)
        if path is None:
            raise NotFound(f"Bitstream {image.id} is not in this host's bitstream directory.")
        with path.open("rb") as file:
            yield from iter(lambda: file.read(1 << 20), b"")

    def _files(self) -> list[Path]:
        try:
            paths = sorted(self._path.iterdir())
        except FileNotFoundError:
            return []
        except OSError as error:
            raise Unavailable(
                f"The bitstream directory cannot be read: {error.strerror}."
            ) from error
        return [
            path
            for path in paths
            if path.suffix.lower() in formats.SUFFIXES
            and path.name.isprintable()
            and path.is_file()
        ]


def _describe(path: Path, *, digest: bool = False) -> Image:
    try:
        stat = path.stat()
        return _read(path, (stat.st_ino, stat.st_size, stat.st_ctime_ns), digest)
    except OSError as error:
        raise Invalid(f"Bitstream {path.stem!r} cannot be read: {error.strerror}.") from error


@functools.lru_cache(maxsize=4096)
def _read(path: Path, _version: object, digest: bool) -> Image:
    with path.open("rb") as file:
        image = formats.read_header(file, path.stem, os.fstat(file.fileno()).st_size)
        if not digest:
            return image
        file.seek(0)
        return replace(image, digest=hashlib.file_digest(file, "sha256").hexdigest())
