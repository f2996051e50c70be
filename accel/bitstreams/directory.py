"""Bitstreams in a directory. A file's id is its name without the format's suffix."""

import functools
import hashlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from accel.bitstreams import directory_index, formats, signatures
from accel.bitstreams.rules import Rules
from accel.bitstreams.source import CHUNK_SIZE, ListedBitstream, one_per_interface
from accel.errors import Invalid, NotFound
from accel.model.hardware import Image
from accel.model.profiles import ImageQuery

SOURCE = "directory"


class Directory:
    """A bitstream source that is a local directory.

    A name is only ever compared with the directory's listing, so none can lead outside it.
    """

    def __init__(self, path: Path, rules: Rules | None = None) -> None:
        self._index = directory_index.Index(path)
        self._rules = rules or Rules()

    def find(self, query: ImageQuery, caller: object = None) -> tuple[Image, ...]:
        """Return the usable image for each interface that matches the query.

        Raise NotFound if nothing matches, and Invalid if what matches breaks the rules.
        """
        by_name = query.key.startswith("bitstream_")
        if by_name:
            paths = self._index.find("id", formats.without_suffix(query.value))
        else:
            paths = self._index.find(query.key, query.value)
        found: list[Image] = []
        refusals: list[str] = []
        for path in paths:
            try:
                found.append(self._verified_image(path))
            except Invalid as error:
                refusals.append(str(error))
        if refusals and (by_name or not found):
            raise Invalid(" ".join(refusals[:5]))
        if not found:
            unusable = [] if by_name else [path.name for path in self._index.unusable()]
            why = f"No bitstream in the bitstream directory has {query}."
            if unusable:
                why += f" These files there are unusable: {', '.join(unusable[:10])}."
            raise NotFound(why)
        return one_per_interface(query, found)

    def read(self, image: Image) -> Iterator[bytes]:
        """Yield the image's file in chunks. Raise NotFound if this host's directory lacks it."""
        named = [path for path in self._index.find("id", image.id) if path.stem == image.id]
        if not named:
            raise NotFound(f"Bitstream {image.id} is not in this host's bitstream directory.")
        # Files of two formats may share an id.
        path = next((path for path in named if path.stat().st_size == image.size), named[0])
        with path.open("rb") as file:
            yield from iter(lambda: file.read(CHUNK_SIZE), b"")

    def listing(self, after: str | None, caller: object = None) -> Iterator[ListedBitstream]:
        """Yield each file whose name sorts after `after`, with its image or why it is unusable."""
        for path in self.files():
            if path.name > (after or ""):
                item = ListedBitstream(SOURCE, path.name, path.stem, path.stem)
                try:
                    item = replace(item, image=self._verified_image(path))
                except Invalid as error:
                    item = replace(item, fault=str(error))
                yield item

    def files(self) -> list[Path]:
        """Return the paths of the bitstream files, sorted by name."""
        return list(self._index.files())

    def _verified_image(self, path: Path) -> Image:
        """Return a file's image, with digest and signature. Raise Invalid if it breaks a rule."""
        self._rules.check_size(path.stem, _describe(path).size)
        image = _describe(path, digest=True)
        text = signatures.read_signature_file(path)
        image = replace(image, signature=signatures.select_signature(text, image.id, image.digest))
        self._rules.check_signature(image)
        return image


def _describe(path: Path, *, digest: bool = False) -> Image:
    """Return the image that a file's header describes, and hash the file if `digest` is set."""
    try:
        return _describe_cached(path, directory_index.file_version(path.stat()), digest)
    except OSError as error:
        raise directory_index.unreadable_error(path, error) from error


@functools.lru_cache(maxsize=4096)
def _describe_cached(path: Path, _version: object, digest: bool) -> Image:
    """Do the work of `_describe`. `_version` is only there to be part of the cache's key."""
    with path.open("rb") as file:
        image = formats.read_header(file, path.stem, os.fstat(file.fileno()).st_size)
        if not digest:
            return image
        file.seek(0)
        return replace(image, digest=hashlib.file_digest(file, "sha256").hexdigest())
