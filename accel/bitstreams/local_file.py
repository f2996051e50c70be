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
"""Passes the pieces on. It is also told what is being done, and to how many bytes."""


@dataclass(frozen=True)
class LocalFile:
    path: Path
    file: IO[bytes]
    size: int
    progress: Progress

    def header(self, image_id: str) -> Image:
        self.file.seek(0)
        return formats.read_header(self.file, image_id, self.size)

    def read_chunks(self, doing: str) -> Iterator[bytes]:
        return self.progress(self._pieces(), doing, self.size)

    def digests(self, algorithms: Iterable[str] = ALGORITHMS.values()) -> dict[str, str]:
        running = {name: hashlib.new(name) for name in algorithms}
        for piece in self.read_chunks("Reading"):
            for each in running.values():
                each.update(piece)
        return {name: each.hexdigest() for name, each in running.items()}

    def _pieces(self) -> Iterator[bytes]:
        self.file.seek(0)
        for offset in range(0, self.size, CHUNK_SIZE):
            wanted = min(CHUNK_SIZE, self.size - offset)
            if len(piece := self.file.read(wanted)) < wanted:
                raise Invalid(f"{self.path} changed while it was being read.")
            yield piece


@dataclass(frozen=True)
class CheckedFile:
    """A file that is fit to be stored."""

    local: LocalFile
    image: Image
    digests: dict[str, str]
    signature: str | None

    def read_chunks(self, doing: str) -> Iterator[bytes]:
        """The last piece comes only if the file is still the one that was checked."""
        digest, left = hashlib.sha256(), self.image.size
        for piece in self.local.read_chunks(doing):
            digest.update(piece)
            left -= len(piece)
            if not left and digest.hexdigest() != self.image.digest:
                raise Invalid(f"{self.local.path} changed while it was being read.")
            yield piece


@contextmanager
def open_file(path: Path, progress: Progress) -> Iterator[LocalFile]:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise Invalid(f"{path} is not a regular file.")
        file = path.open("rb")
    except OSError as error:
        raise Invalid(f"{path} cannot be read: {error.strerror}.") from error
    with file:
        yield LocalFile(path, file, os.fstat(file.fileno()).st_size, progress)


def check_file(local: LocalFile, name: str | None, rules: Rules) -> CheckedFile:
    """Apply the checks of a bind, cheapest first. Who signed is judged only with a trust store."""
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
