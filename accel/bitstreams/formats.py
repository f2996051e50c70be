"""The container formats, told apart by their first bytes and never by a name."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

from accel.bitstreams import gbs, xclbin
from accel.errors import Invalid
from accel.model.hardware import Image


@dataclass(frozen=True)
class Format:
    """A container format: its name, which is also its suffix, its first bytes, and its readers."""

    name: str
    magic: bytes
    read_header: Callable[[IO[bytes], str, int, str], Image]
    """From a seekable file, its id, its size and its digest. It reads no more than it must."""
    describe: Callable[[IO[bytes], int], dict[str, Any]]
    """The container's own fields, from a seekable file and its size."""


FORMATS = (
    Format("gbs", gbs.GUID, gbs.read_header, gbs.describe),
    Format("xclbin", xclbin.MAGIC, xclbin.read_header, xclbin.describe),
)
SUFFIXES = tuple(f".{each.name}" for each in FORMATS)


def read_header(file: IO[bytes], image_id: str, size: int, digest: str = "") -> Image:
    """Return the image that a file describes. Raise Invalid if no card could load it."""
    return _detect_format(file, image_id).read_header(file, image_id, size, digest)


def describe(file: IO[bytes], image_id: str, size: int) -> dict[str, Any]:
    """Return the container's own header fields, for display."""
    return _detect_format(file, image_id).describe(file, size)


def without_suffix(name: str) -> str:
    """Return a file name without its `.gbs` or `.xclbin`."""
    stem, suffix = os.path.splitext(name)
    return stem if suffix.lower() in SUFFIXES else name


def _detect_format(file: IO[bytes], image_id: str) -> Format:
    """Return the format that the file's first bytes show, and rewind it. Raise Invalid if none."""
    start = file.read(max(len(each.magic) for each in FORMATS))
    file.seek(0)
    for each in FORMATS:
        if start.startswith(each.magic):
            return each
    known = " or ".join(each.name for each in FORMATS)
    raise Invalid(f"Bitstream {image_id!r} does not start as a {known} file does.")
