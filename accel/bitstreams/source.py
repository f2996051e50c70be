"""The interface of a bitstream source, such as a directory or Glance, and a chain of several."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

from accel.errors import Conflict, Invalid, NotFound
from accel.model.hardware import Image
from accel.model.profiles import ImageQuery

# The hash of a digest, by the number of its hex digits.
ALGORITHMS = {64: "sha256", 96: "sha384", 128: "sha512"}
CHUNK_SIZE = 1 << 20


@dataclass(frozen=True)
class ListedBitstream:
    """A stored file. It has either `image`, or a `fault` that says why it is unusable."""

    source: str
    key: str
    """Its sort key within its source."""
    id: str
    name: str | None
    image: Image | None = None
    fault: str | None = None

    @property
    def marker(self) -> str:
        """The pagination marker that continues a listing after it."""
        return f"{self.source}:{self.key}"


class Source(Protocol):
    """A place where bitstreams are stored."""

    def find(self, query: ImageQuery, caller: Mapping[str, str] | None = None) -> tuple[Image, ...]:
        """Return the matching image for each interface. Raise NotFound if there is none.

        `caller` holds the headers that identify whoever is asking.
        """

    def read(self, image: Image) -> Iterator[bytes]:
        """Yield the image's file in chunks. The caller checks the digest."""

    def listing(
        self, after: str | None, caller: Mapping[str, str] | None
    ) -> Iterator[ListedBitstream]:
        """Yield what the caller may use, in a stable order, from after the key `after`.

        Files are read only as the iterator is consumed.
        """


class Sources:
    """Several named sources, in order of precedence, used as one."""

    def __init__(self, sources: Mapping[str, Source]) -> None:
        self._sources = sources

    def find(self, query: ImageQuery, caller: Mapping[str, str] | None = None) -> tuple[Image, ...]:
        """Return the images of the first source that has a match. Raise NotFound if none has."""
        misses = []
        for source in self._sources.values():
            try:
                return source.find(query, caller)
            except NotFound as miss:
                misses.append(str(miss))
        raise NotFound(" ".join(misses))

    def read(self, image: Image) -> Iterator[bytes]:
        """Yield the image's file in chunks, from the source that the image names."""
        if image.source not in self._sources:
            raise NotFound(f"This host's configuration has no {image.source} to fetch it from.")
        return self._sources[image.source].read(image)

    def listing(
        self, after: str | None, caller: Mapping[str, str] | None
    ) -> Iterator[ListedBitstream]:
        """Yield the bitstreams of each source in turn, from after the marker `after`."""
        names = list(self._sources)
        first, _, key = (after or f"{names[0]}:").partition(":")
        if first not in names:
            raise Invalid(f"marker: {after} is not in this list.")
        for name in names[names.index(first) :]:
            yield from self._sources[name].listing(key if name == first else None, caller)


def normalize_id(name: str) -> str:
    """Return a UUID in lower case and without hyphens, and any other name unchanged."""
    bare = name.lower().replace("-", "")
    return bare if len(bare) == 32 and not bare.strip("0123456789abcdef") else name


def one_per_interface(query: ImageQuery, images: Iterable[Image]) -> tuple[Image, ...]:
    """Return one image for each interface. Raise Conflict if different files match for one.

    Copies of one file count once.
    """
    builds: dict[str, dict[str, Image]] = defaultdict(dict)
    for image in images:
        builds[image.interface].setdefault(image.digest, image)
    for interface, by_digest in builds.items():
        if len(by_digest) > 1:
            ids = ", ".join(image.id for image in by_digest.values())
            raise Conflict(
                f"{query} matches several bitstreams for interface {interface} ({ids}); "
                "name one with accel:bitstream_id."
            )
    return tuple(image for by_digest in builds.values() for image in by_digest.values())
