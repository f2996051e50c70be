"""An agent's own verified copies of bitstreams, named by digest.

Programming from a copy means that nobody can change the file after it was checked,
and that a region can be restored after a reboot while the source is out of reach.
"""

import hashlib
import os
import re
import time
from collections.abc import Collection
from pathlib import Path

from accel import files
from accel.bitstreams import formats
from accel.bitstreams.rules import Rules
from accel.bitstreams.source import ALGORITHMS, Source
from accel.errors import Invalid
from accel.model.hardware import Image

HEADER_FIELDS = ("format", "size", "interface", "function_id", "contexts", "payload_offset")
"""The fields of an image that must agree with its file's header."""


class Cache:
    """The directory of copies, with a cap on its size."""

    def __init__(
        self, directory: Path, source: Source, max_bytes: int, rules: Rules | None = None
    ) -> None:
        self._directory = directory
        self._source = source
        self._max_bytes = max_bytes
        self._rules = rules or Rules()
        files.remove_partial(directory)

    def get(self, image: Image) -> Path | None:
        """Return the path of a verified copy, or None if one must be fetched.

        It reads the whole file, and raises Invalid if the image breaks the rules or differs from
        the file's header. Nothing in `image` is trusted, and no result is remembered: since the
        last load a key may have been withdrawn, or the copy damaged.
        """
        path = self._path(image)
        self._rules.check_size(image.id, image.size)
        self._rules.check_signature(image)
        try:
            os.utime(path)
            file = path.open("rb")
        except FileNotFoundError:
            return None
        with file:
            if hashlib.file_digest(file, ALGORITHMS[len(image.digest)]).hexdigest() != image.digest:
                return None
            file.seek(0)
            actual = formats.read_header(file, image.id, os.fstat(file.fileno()).st_size)
        wrong = [name for name in HEADER_FIELDS if getattr(actual, name) != getattr(image, name)]
        if wrong:
            raise Invalid(f"Bitstream {image.id} differs from the request in {', '.join(wrong)}.")
        return path

    def fetch(self, image: Image) -> None:
        """Copy a bitstream from its source. Raise Invalid if its size or digest is wrong."""
        path, size = self._path(image), 0
        digest = hashlib.new(ALGORITHMS[len(image.digest)])
        with files.atomic_write(path) as copy:
            for chunk in self._source.read(image):
                size += len(chunk)
                if size > image.size:
                    break
                digest.update(chunk)
                copy.write(chunk)
            if size != image.size or digest.hexdigest() != image.digest:
                raise Invalid(f"Bitstream {image.id} differs here from what its checksum says.")

    def trim(self, keep: Collection[str]) -> None:
        """Drop the least recently used copies beyond the cap, except those with these digests."""
        copies = {path: path.stat() for path in self._directory.glob("[0-9a-f]*")}
        excess = sum(stat.st_size for stat in copies.values()) - self._max_bytes
        # A copy dated in the future was last used before the clock was set back.
        now = time.time()
        for path in sorted(copies, key=lambda p: (copies[p].st_mtime <= now, copies[p].st_mtime)):
            if excess > 0 and path.name not in keep:
                path.unlink()
                excess -= copies[path].st_size

    def _path(self, image: Image) -> Path:
        """Return where an image's copy is kept. Raise Invalid unless its digest is a SHA-2."""
        if len(image.digest) not in ALGORITHMS or not re.fullmatch(r"[0-9a-f]+", image.digest):
            raise Invalid(f"Bitstream {image.id} has no SHA-2 digest.")
        return self._directory / image.digest
