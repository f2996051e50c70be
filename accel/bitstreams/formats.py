"""The container formats, told apart by their first bytes and never by a name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import IO

from accel.bitstreams import gbs, xclbin
from accel.errors import Invalid
from accel.model.hardware import Image


@dataclass(frozen=True)
class Format:
    name: str
    magic: bytes
    read_header: Callable[[IO[bytes], str, int, str], Image]
    """From a seekable file, its id, its size and its digest. It reads no more than it must."""


FORMATS = (
    Format("gbs", gbs.GUID, gbs.read_header),
    Format("xclbin", xclbin.MAGIC, xclbin.read_header),
)
SUFFIXES = tuple(f".{each.name}" for each in FORMATS)


def read_header(file: IO[bytes], image_id: str, size: int, digest: str = "") -> Image:
    start = file.read(max(len(each.magic) for each in FORMATS))
    file.seek(0)
    for each in FORMATS:
        if start.startswith(each.magic):
            return each.read_header(file, image_id, size, digest)
    known = " or ".join(each.name for each in FORMATS)
    raise Invalid(f"Bitstream {image_id!r} does not start as a {known} file does.")
