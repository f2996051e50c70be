"""A bitstream file that someone names on the command line."""

import hashlib
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from accel.bitstreams import formats, signatures
from accel.bitstreams.rules import Rules
from accel.bitstreams.source import ALGORITHMS, CHUNK_SIZE
from accel.errors import Invalid
from accel.model.hardware import Image

NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.+-]{0,199}")

Progress = Callable[[Iterator[bytes], str, int], Iterator[bytes]]
"""Wraps the chunks, to show progress. It also gets the activity's name and the total size."""


@dataclass(frozen=True)
class LocalFile:
    """An open bitstream file, whose reads show their progress."""

    path: Path
    file: IO[bytes]
    size: int
    progress: Progress

    def header(self, image_id: str) -> Image:
        """Return the image that the file's header describes, under this id and with no digest."""
        self.file.seek(0)
        return formats.read_header(self.file, image_id, self.size)

    def read_chunks(self, doing: str) -> Iterator[bytes]:
        """Yield the whole file in chunks, showing progress under the label `doing`."""
        return self.progress(self._chunks(), doing, self.size)

    def digests(self, algorithms: Iterable[str] = ALGORITHMS.values()) -> dict[str, str]:
        """Read the file once, and return its hex digest by algorithm."""
        running = {name: hashlib.new(name) for name in algorithms}
        for chunk in self.read_chunks("Reading"):
            for each in running.values():
                each.update(chunk)
        return {name: each.hexdigest() for name, each in running.items()}

    def _chunks(self) -> Iterator[bytes]:
        self.file.seek(0)
        for offset in range(0, self.size, CHUNK_SIZE):
            wanted = min(CHUNK_SIZE, self.size - offset)
            if len(chunk := self.file.read(wanted)) < wanted:
                raise Invalid(f"{self.path} changed while it was being read.")
            yield chunk


@dataclass(frozen=True)
class CheckedFile:
    """A local file that has passed the checks of a bind, and so may be stored."""

    local: LocalFile
    image: Image
    digests: dict[str, str]
    signature: str | None

    def read_chunks(self, doing: str) -> Iterator[bytes]:
        """Yield the file in chunks. Raise before the last if it has changed since its check."""
        digest, left = hashlib.sha256(), self.image.size
        for chunk in self.local.read_chunks(doing):
            digest.update(chunk)
            left -= len(chunk)
            if not left and digest.hexdigest() != self.image.digest:
                raise Invalid(f"{self.local.path} changed while it was being read.")
            yield chunk


@contextmanager
def open_file(path: Path, progress: Progress) -> Iterator[LocalFile]:
    """Open a regular file for reading. Raise Invalid if that cannot be done."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise Invalid(f"{path} is not a regular file.")
        file = path.open("rb")
    except OSError as error:
        raise Invalid(f"{path} cannot be read: {error.strerror}.") from error
    with file:
        yield LocalFile(path, file, os.fstat(file.fileno()).st_size, progress)


def check_file(local: LocalFile, name: str | None, rules: Rules) -> CheckedFile:
    """Apply a bind's checks to a file, cheapest first, and raise Invalid if one fails.

    Who signed it is checked only if there is a trust store.
    """
    name = local.path.stem if name is None else formats.without_suffix(name)
    if not NAME.fullmatch(name) or name != formats.without_suffix(name):
        raise Invalid(
            f"{name!r} cannot name a bitstream. Give a --name of up to 200 letters, digits "
            "and _.+- that starts with a letter or a digit."
        )
    rules.check_size(name, local.size)
    image, text = local.header(name), signatures.read_signature_file(local.path)
    if text is None:
        rules.check_signature(image)
    digests = local.digests()
    digest = digests["sha256"]
    image = replace(image, digest=digest, signature=signatures.select_signature(text, name, digest))
    if rules.trust_store:
        rules.check_signature(image)
    return CheckedFile(local, image, digests, text)
