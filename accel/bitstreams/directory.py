"""Bitstreams in a directory. A file's id is its name without the format's suffix."""

import functools
import hashlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from accel.bitstreams import formats, signatures
from accel.bitstreams.rules import Rules
from accel.bitstreams.source import PIECE, Listed, one_per_interface, plain_id
from accel.errors import Invalid, NotFound, Unavailable
from accel.model.hardware import Image
from accel.model.profiles import ImageQuery

SOURCE = "directory"


class Directory:
    """A name is only ever compared with the listing, so none can lead outside."""

    def __init__(self, path: Path, rules: Rules | None = None) -> None:
        self._path = path
        self._rules = rules or Rules()

    def find(self, query: ImageQuery, caller: object = None) -> tuple[Image, ...]:
        by_name = query.key.startswith("bitstream_")
        wanted = plain_id(formats.without_suffix(query.value) if by_name else query.value)
        found: list[Image] = []
        refusals: list[str] = []
        unusable: list[str] = []
        for path in self.files():
            try:
                name = path.stem if by_name else getattr(_describe(path), query.key)
            except Invalid:
                unusable.append(path.name)
                continue
            if plain_id(name) == wanted:
                try:
                    found.append(self._checked(path))
                except Invalid as error:
                    refusals.append(str(error))
        if refusals and (by_name or not found):
            raise Invalid(" ".join(refusals[:5]))
        if not found:
            note = f" These files there are unusable: {', '.join(unusable[:10])}." * bool(unusable)
            raise NotFound(f"No bitstream in the bitstream directory has {query}.{note}")
        return one_per_interface(query, found)

    def read(self, image: Image) -> Iterator[bytes]:
        named = [path for path in self.files() if path.stem == image.id]
        if not named:
            raise NotFound(f"Bitstream {image.id} is not in this host's bitstream directory.")
        # Files of two formats may share an id.
        path = next((path for path in named if path.stat().st_size == image.size), named[0])
        with path.open("rb") as file:
            yield from iter(lambda: file.read(PIECE), b"")

    def listing(self, after: str | None, caller: object = None) -> Iterator[Listed]:
        for path in self.files():
            if path.name > (after or ""):
                item = Listed(SOURCE, path.name, path.stem, path.stem)
                try:
                    item = replace(item, image=self._checked(path))
                except Invalid as error:
                    item = replace(item, fault=str(error))
                yield item

    def files(self) -> list[Path]:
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
            and os.path.isfile(path)  # Unlike Path.is_file, it never raises.
        ]

    def _checked(self, path: Path) -> Image:
        self._rules.check_size(path.stem, _describe(path).size)
        image = _describe(path, digest=True)
        signature = signatures.select(signatures.beside(path), image.id, image.digest)
        image = replace(image, signature=signature)
        self._rules.check_signature(image)
        return image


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
